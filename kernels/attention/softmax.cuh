// The online softmax, for each of the two ways that a tensor core can hold queries. Both end in a SoftmaxState.
#pragma once
#include "attention/softmax_state.cuh"
#include "ptx/mma.cuh"

namespace metrale::attention {

// Decode's, for one warp whose scores and sums have a column for each query. As mma.sync leaves them, lane 4g + t holds
// rows g and g + 8 of the queries 2t and 2t + 1 in each set of eight. A row is a token in a tile of scores, and a
// dimension in a tile of sums. If FOLDED there are only four queries, and the last four columns hold further tokens.
template <int SETS, int SUM_TILES, bool FOLDED> struct ColumnSoftmax {
  static constexpr int FIRST_SHARER = FOLDED ? 2 : 4;
  SoftmaxState states[SETS][2];  // until `finalize`, a state's sum holds only this lane's tokens
  float sums[SUM_TILES][SETS][4] = {};

  DEVICE ColumnSoftmax() {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) states[query / 2][query % 2] = SoftmaxState::empty();
  }

  // Turns scores into weights, and counts them.
  template <int TILES> DEVICE void update(float (&scores)[TILES][SETS][4]) {
    float maxes[SETS][2];
    bool rises = false;
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      float& max = maxes[set][odd] = states[set][odd].max;
#pragma unroll
      for (auto& tile : scores) max = fmaxf(max, fmaxf(tile[set][odd], tile[set][2 + odd]));
      rises |= max > states[set][odd].max;
    }
    if (__any_sync(ALL_LANES, rises)) raise_max(maxes);
#pragma unroll
    for (auto& tile : scores)
#pragma unroll
      for (int i = 0; i < 4 * SETS; ++i) tile[i / 4][i % 4] = states[i / 4][i % 2].add(tile[i / 4][i % 4]);
  }

  // Completes the sums of weights. One becomes NaN if any of its query's weighted sums is not finite.
  DEVICE void finalize() {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      float &sum = states[set][odd].sum, zeros[2] = {};
#pragma unroll
      for (auto& tile : sums)
        zeros[0] = fmaf(tile[set][odd], 0.f, zeros[0]), zeros[1] = fmaf(tile[set][2 + odd], 0.f, zeros[1]);
      if (!FOLDED || lane_t() < 2) sum += zeros[0] + zeros[1];
      sum = sum_across<FIRST_SHARER, 16>(sum);
    }
  }

  // To the largest of these maxes among the lanes that share a query.
  DEVICE void raise_max(const float (&maxes)[SETS][2]) {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      const float rescale = states[set][odd].raise_max(max_across<FIRST_SHARER, 16>(maxes[set][odd]));
#pragma unroll
      for (auto& tile : sums) tile[set][odd] *= rescale, tile[set][2 + odd] *= rescale;
    }
  }
};

// Prefill's, for one row, which the four lanes of a quad share. Other instructions hardly overlap with wgmma: each one
// for each score adds about 10 us to 4,096 tokens on an H100. The exponential, which is a polynomial for the twin's
// sake, is the limit, so this softmax has a cheaper one of its own, and takes 11.5 instructions a score.
//
// A score is counted downwards from a ceiling, in units of RANGE octaves. One saturating FMA then scales it, shifts it
// and keeps it in the exponential's range. The ceiling lies SLACK octaves above the score that last raised it, and a
// weight is 2^HIGHEST there. FP16 needs all of its range; BF16 must leave room for the sums of large values.
template <class Half> struct RowSoftmax {
  static constexpr float SLACK = 4.f, HIGHEST = is_same<Half, F16> ? 15.f : SLACK, RANGE = 127.f + HIGHEST;
  float ceiling = EMPTY_MAX, sum = 0.f;  // of this lane's weights

  // 2^(HIGHEST - RANGE * depth), within 3e-6, for a depth from 0 to 1. The lowest octave is only tiny; 1 gives zero.
  static DEVICE float weight_at(float depth) {
    constexpr float ROUNDER = 0x1.8p23f + HIGHEST;
    const float shifted = fmaf(depth, -RANGE, ROUNDER), fraction = fmaf(depth, -RANGE, ROUNDER - shifted);
    float power = 0x1.3a02ccp-7f;
    power = fmaf(power, fraction, 0x1.c9fc46p-5f);
    power = fmaf(power, fraction, 0x1.ec0378p-3f);
    power = fmaf(power, fraction, 0x1.62e12cp-1f);
    return __uint_as_float(__float_as_uint(fmaf(power, fraction, 1.f)) + (__float_as_uint(shifted) << 23));
  }

  // Turns the products of the upper or the lower row into weights. Returns the factor by which the sums are rescaled.
  template <int TILES> DEVICE float update(float (&products)[TILES][4], int half, float gain) {
    float peaks[2] = {products[0][2 * half], products[0][2 * half + 1]};
#pragma unroll
    for (int i = 2; i < 2 * TILES; ++i) peaks[i % 2] = max_or_nan(peaks[i % 2], products[i / 2][2 * half + i % 2]);
    float peak = max_or_nan(peaks[0], peaks[1]);
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) peak = max_or_nan(peak, __shfl_xor_sync(ALL_LANES, peak, bit));
    peak = __fmul_rd(peak, gain);  // rounded up, a huge score could lie a whole range below itself
    const float higher = peak <= ceiling ? ceiling : peak + SLACK / RANGE;
    const float rescale = exp2_of_negative((ceiling - higher) * RANGE);
    ceiling = higher, sum *= rescale;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& product = products[i / 2][2 * half + i % 2];
      sum += product = weight_at(__saturatef(fmaf(product, -gain, ceiling)));
    }
    return rescale;
  }

  // The sum is NaN if the max or `poison` is not finite.
  DEVICE SoftmaxState state(float poison) const {
    const float max = max_or_nan(fmaf(ceiling, RANGE, -HIGHEST), EMPTY_MAX);
    return {max, sum_across<1, 2>(fmaf(max, 0.f, sum) + poison)};
  }
};

}  // namespace metrale::attention
