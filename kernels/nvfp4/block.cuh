// A block of NVFP4: 16 E2M1 codes, and their unsigned E4M3 scale.
#pragma once
#include "formats/e4m3.cuh"

namespace metrale::nvfp4 {

constexpr int BLOCK = 16;  // values that share a scale

// The E2M1 magnitude nearest to size >= 0.
DEVICE float nearest_e2m1(float size) {
  size = fminf(size, 6.f);
  const float rounder = fmaxf(__uint_as_float(__float_as_uint(size) & INFINITY_BITS), 1.f) * 0x1p22f;
  return (size + rounder) - rounder;
}

// Two codes in a register, each placed so that it reads as a BF16 number 2^126 times too small:
// the sign at bit 15 and the magnitude at bits 8 to 6 of its half.
using CodePair = u32;
constexpr u32 PAIR_BITS = 0x81C081C0, PAIR_SIGNS = 0x80008000;

// Saturates at 6. Ties go to the even code, or with TIES_DOWN toward zero.
template <bool TIES_DOWN> DEVICE CodePair encode_pair(float first, float second) {
  // A code is a concave function of the magnitude, so it is the least of three rounded lines.
  // The bits of a subnormal result are an integer, rounded to even.
  constexpr float UNIT = 0x1p-149f;
  u32 lines[3] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float size = fminf(fabsf(half ? second : first), 6.f);
    if (TIES_DOWN && (size == .75f || size == 1.75f || size == 3.5f)) size -= .125f;
    lines[0] += __float_as_uint(size * (2 * UNIT)) << 16 * half;
    lines[1] += __float_as_uint(fmaf(size, UNIT, 2 * UNIT)) << 16 * half;
    lines[2] += __float_as_uint(fmaf(size * .5f, UNIT, 4 * UNIT)) << 16 * half;
  }
  const u32 signs = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  return and_or(signs, PAIR_SIGNS, __vimin3_u16x2(lines[0], lines[1], lines[2]) << 6);
}

DEVICE CodePair pair_from_byte(u32 byte) { return ((byte | byte << 12) & 0x000F000F) * 0x1040 & PAIR_BITS; }

DEVICE u32 byte_from_pair(CodePair pair) {
  const u32 nibbles = (pair >> 12 | pair >> 6) & 0x000F000F;
  return (nibbles | nibbles >> 12) & 0xFF;
}

DEVICE float code_value(CodePair pair, bool second) {
  return __uint_as_float(second ? pair & 0xFFFF0000 : pair << 16) * 0x1p126f;
}

// Sixteen neighbouring values of a row.
struct Block {
  CodePair pairs[BLOCK / 2];
  u32 scale;  // an E4M3 byte
};

// Each code times unit_of(the block's scale), rounded to Float.
template <class Float, class UnitOf> DEVICE Floats<Float, BLOCK> decode_block(const Block& block, UnitOf unit_of) {
  const float unit = unit_of(block.scale == E4M3_NAN ? __uint_as_float(~0u) : decode_e4m3(block.scale));
  Floats<Float, BLOCK> values;
#pragma unroll
  for (int i = 0; i < BLOCK / 2; i++)
    values.set_pair(i, code_value(block.pairs[i], 0) * unit, code_value(block.pairs[i], 1) * unit);
  return values;
}

}  // namespace metrale::nvfp4
