// The numbers in a row of the FP8 cache: E4M3 codes, and the scales that multiply them.
#pragma once
#include "formats/e4m3.cuh"

namespace metrale::fp8kv {

constexpr int PIECE = 8;   // neighbouring dimensions that a lane moves at once
constexpr int SLICE = 64;  // neighbouring dimensions that share a UE8M0 scale

// A row has CODE_DIMS codes and then ROPE_DIMS BF16 values. With IS_UE8M0 each 64 codes share a power of two, and
// otherwise the row shares one float. With IS_ALIGNED both parts are contiguous and made of whole, aligned 16 bytes;
// otherwise rows move a byte at a time.
template <int CODES, int ROPE, bool UE8M0, bool ALIGNED> struct RowFormat {
  static constexpr int CODE_DIMS = CODES, ROPE_DIMS = ROPE, HEAD_DIMS = CODES + ROPE;
  static constexpr int CODE_PIECES = ceil_div(CODES, PIECE), ROPE_PIECES = ceil_div(ROPE, PIECE);
  static constexpr int CODE_SLICES = ceil_div(CODES, SLICE), ROPE_SLICES = ceil_div(ROPE, SLICE);
  static constexpr bool IS_UE8M0 = UE8M0, IS_ALIGNED = ALIGNED;
};

struct alignas(8) CodePiece { u32 words[PIECE / 4]; };
using HalfPiece = Floats<BF16, PIECE>;

// Byte 0 is the subnormal 2^-127. Byte 255 is NaN, which the FMA makes of infinity.
template <class Format> DEVICE float decode_scale(u32 stored) {
  if (!Format::IS_UE8M0) return __uint_as_float(stored);
  const float power = __uint_as_float(max(stored << 23, 1u << 22));
  return fmaf(power, 0.f, power);
}

// Two codes times their scale in float32, rounded to a BF16 pair.
template <class Format> DEVICE u32 decode_codes(u16 codes, float scale) {
  const float low = e4m3_to_float(codes, 0), high = e4m3_to_float(codes, 1);
  if (!Format::IS_UE8M0) return round_to_pair<BF16>(low * scale, high * scale);
  // BF16 holds a code and a power of two exactly, which saves an instruction.
  return multiply_pairs<BF16>(exact_bf16_pair(low, high), exact_bf16_pair(scale, scale));
}

template <class Format> DEVICE HalfPiece decode_piece(const CodePiece& codes, float scale) {
  HalfPiece values;
#pragma unroll
  for (int i = 0; i < PIECE / 2; i++)
    values.words[i] = decode_codes<Format>(half_of(codes.words[i / 2], i % 2), scale);
  return values;
}

}  // namespace metrale::fp8kv
