// The state of an online softmax for one query. Scores are in units of log 2, and a weight is 2^(score - max).
#pragma once
#include "common/exponential.cuh"
#include "common/warp.cuh"

namespace metrale::attention {

// The max of no scores. It is finite, so that a masked score of minus infinity can be subtracted from it.
constexpr float EMPTY_MAX = -0x1.fffffep127f;
#define MASKED (-__uint_as_float(metrale::INFINITY_BITS))

DEVICE float weight_of(float score, float max) { return exp2_of_negative(score - max); }

struct alignas(8) SoftmaxState {
  float max, sum;

  static DEVICE SoftmaxState empty() { return {EMPTY_MAX, 0.f}; }

  // Returns the factor by which the accumulators must be rescaled.
  DEVICE float raise_max(float higher) {
    const float rescale = weight_of(max, higher);
    max = higher, sum *= rescale;
    return rescale;
  }

  // Returns the score's weight.
  DEVICE float add(float score) {
    const float weight = weight_of(score, max);
    sum += weight;
    return weight;
  }

  // A step for a query that is shared by the lanes that differ in the bits FIRST to LAST. Each adds its own scores,
  // which become weights. Returns the factor by which the accumulators must be rescaled.
  template <int FIRST, int LAST, int COUNT> DEVICE float update(float (&scores)[COUNT]) {
    constexpr float SLACK = 8.f;  // by which a score may exceed the max, so that a rescale is seldom needed
    float largest = max;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, score);
    largest = max_across<FIRST, LAST>(largest);
    const float rescale = raise_max(largest > max + SLACK ? largest : max);
#pragma unroll
    for (float& score : scores) score = add(score);
    return rescale;
  }

  DEVICE float inverse_sum() const { return sum == 0.f ? 0.f : 1.f / sum; }
};

// For accumulators with a row for each query, as the tensor core leaves them.
template <int TILES> DEVICE void rescale_rows(float (&sums)[TILES][4], const float (&rescales)[2]) {
  if (__all_sync(ALL_LANES, rescales[0] == 1.f && rescales[1] == 1.f)) return;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) sums[i / 4][i % 4] *= rescales[i % 4 / 2];
}

// A partial is attention over some of the tokens: its state, and the weighted sums of their values. A thread holds
// four neighbouring columns of one.
struct Partial {
  static constexpr int COLUMNS = 4;
  using Sums = Vector<float, COLUMNS>;
  SoftmaxState state = {EMPTY_MAX, 0.f};
  Sums sums = {};
};

}  // namespace metrale::attention
