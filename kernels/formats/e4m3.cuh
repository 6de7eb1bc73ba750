// The magnitudes of E4M3, the 8-bit float.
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

// Not for the NaN byte. The multiply moves the exponent's bias, and normalises subnormals.
DEVICE float decode_e4m3(u32 byte) { return __uint_as_float(byte << 20) * 0x1p120f; }

}  // namespace metrale
