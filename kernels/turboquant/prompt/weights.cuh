// The online softmax of one row, in the fewest instructions, since each of them holds up the tensor cores.
//
// A score is counted downwards from a ceiling, in units of RANGE octaves. One saturating FMA then scales it, shifts it
// and keeps it in the exponential's range. The ceiling lies SLACK octaves above the score that last raised it, and a
// weight is 2^HIGHEST there. FP16 needs all of its range; BF16 must leave room for the sums of large values.
#pragma once
#include "attention/merge.cuh"
#include "attention/output.cuh"

constexpr float SLACK = 4.f, HIGHEST = is_same<ELEMENT, F16> ? 15.f : SLACK, RANGE = 127.f + HIGHEST;

// 2^(HIGHEST - RANGE * depth), within 3e-6, for a depth from 0 to 1. The lowest octave is only tiny, and 1 gives zero.
DEVICE float weight_at(float depth) {
  constexpr float ROUNDER = 0x1.8p23f + HIGHEST;
  const float shifted = fmaf(depth, -RANGE, ROUNDER), fraction = fmaf(depth, -RANGE, ROUNDER - shifted);
  float power = 0x1.3a02ccp-7f;
  power = fmaf(power, fraction, 0x1.c9fc46p-5f);
  power = fmaf(power, fraction, 0x1.ec0378p-3f);
  power = fmaf(power, fraction, 0x1.62e12cp-1f);
  return __uint_as_float(__float_as_uint(fmaf(power, fraction, 1.f)) + (__float_as_uint(shifted) << 23));
}

// The four lanes of a quad share a row, and each counts its own weights.
struct RowSoftmax {
  float ceiling = EMPTY_MAX, total = 0.f;

  // Turns the products of the upper or the lower row into weights. Returns the factor by which the sums must shrink.
  template <int TILES> DEVICE float weigh(float (&products)[TILES][4], int half, float gain) {
    float peaks[2] = {products[0][2 * half], products[0][2 * half + 1]};
#pragma unroll
    for (int i = 2; i < 2 * TILES; ++i) peaks[i % 2] = max_or_nan(peaks[i % 2], products[i / 2][2 * half + i % 2]);
    float peak = max_or_nan(peaks[0], peaks[1]);
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) peak = max_or_nan(peak, __shfl_xor_sync(ALL_LANES, peak, bit));
    peak = __fmul_rd(peak, gain);  // rounded up, a huge score could lie a whole range below itself
    const float higher = peak <= ceiling ? ceiling : peak + SLACK / RANGE;
    const float shrink = exp2_of_negative((ceiling - higher) * RANGE);
    ceiling = higher, total *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& product = products[i / 2][2 * half + i % 2];
      total += product = weight_at(__saturatef(fmaf(product, -gain, ceiling)));
    }
    return shrink;
  }

  // The total is NaN if the top or `spoiler` is not finite.
  DEVICE SoftmaxState state(float spoiler) const {
    const float top = max_or_nan(fmaf(ceiling, RANGE, -HIGHEST), EMPTY_MAX);
    return {top, sum_across<1, 2>(fmaf(top, 0.f, total) + spoiler)};
  }
};
