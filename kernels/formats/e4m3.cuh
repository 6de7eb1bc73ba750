// E4M3, the 8-bit float.
#pragma once
#include "common/types.cuh"

namespace metrale {

constexpr u32 E4M3_LARGEST = 0x7E, E4M3_NAN = 0x7F;

// Adding this to a small float rounds it to an integer (ties to even) held in the low bits.
constexpr float ROUNDER = 0x1p23f;

// For value >= 0. Ties go to even, and anything above 448 saturates.
DEVICE u32 encode_e4m3(float value) {
  if (value < 0x1p-6f) return __float_as_uint(fmaf(value, 0x1p9f, ROUNDER)) & 0xF;
  const u32 bits = __float_as_uint(fminf(value, 448.f));
  return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
}

// Two values of any sign as codes, the first in the low byte. NaN stays NaN.
DEVICE u16 narrow_to_e4m3(float first, float second) {
#if HOPPER
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(first), "f"(second));
  return codes;
#else
  const auto code = [](float x) { return x != x ? E4M3_NAN : encode_e4m3(fabsf(x)) | __float_as_uint(x) >> 31 << 7; };
  return code(first) | code(second) << 8;
#endif
}

// Not for the NaN byte. The multiply moves the exponent's bias, and normalises subnormals.
DEVICE float decode_e4m3(u32 byte) { return __uint_as_float(byte << 20) * 0x1p120f; }

// Two codes as an FP16 pair, which holds them exactly.
DEVICE u32 widen_e4m3(u16 codes) {
#if HOPPER
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
#else
  // Moved into place, a code reads 256 times too small. Only NaN carries into the top exponent bit.
  const u32 spread = __byte_perm(codes, 0, 0x1404);
  const u32 sizes = spread >> 1 & 0x3F803F80;
  const u32 nans = (sizes + 0x00800080) & 0x40004000;
  return multiply_pairs<F16>((spread & 0x80008000) | sizes | nans, 0x5C005C00);
#endif
}

// Code i of two.
DEVICE float e4m3_to_float(u16 codes, int i) { return to_float(F16{half_of(widen_e4m3(codes), i)}); }

// Two floats that BF16 holds exactly, as codes are.
DEVICE u32 exact_bf16_pair(float first, float second) {
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

}  // namespace metrale
