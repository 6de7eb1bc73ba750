// The online softmax and the merge, for every attention kernel. reference/attention/softmax.py is the twin.
// Scores are in units of log 2, and a weight is 2^(score - max).
#pragma once
#include "common/exponential.cuh"
#include "common/warp.cuh"

namespace metrale::attention {

// The max of no scores. It is finite, so that a masked score of minus infinity can be subtracted from it.
constexpr float EMPTY_MAX = -0x1.fffffep127f;
#define MASKED (-__uint_as_float(metrale::INFINITY_BITS))

// Neighbours first.
template <int COUNT, class At> DEVICE float pairwise_sum(At at, int first = 0) {
  if constexpr (COUNT == 1) return at(first);
  else return pairwise_sum<COUNT / 2>(at, first) + pairwise_sum<COUNT / 2>(at, first + COUNT / 2);
}

// The factors of two weighted sums that are merged.
struct MergeFactors {
  float own, other;

  DEVICE float merged(float own_sum, float other_sum) const { return fmaf(other_sum, other, own_sum * own); }
};

// Of one query.
struct alignas(8) SoftmaxState {
  float max, sum;

  static DEVICE SoftmaxState empty() { return {EMPTY_MAX, 0.f}; }
  static DEVICE SoftmaxState of_sink(float sink) { return {min_or_nan(sink * LOG2_E, -EMPTY_MAX), 1.f}; }

  // Turns a tile's scores into weights, and returns the factor by which the weighted sums must be rescaled.
  // LANES lanes have COUNT scores each, as score(i). Lane 4j + t has the j-th run of the tokens 8n + 2t and
  // 8n + 2t + 1, as a tensor core's quad does. Until `gathered`, `sum` holds only the tokens of this lane's t.
  //
  // Weights that will be rounded to FP16 go up to 2^15, since it would lose those far below one.
  template <int LANES, int COUNT, class Weight = BF16, class Score> DEVICE float update(Score score) {
    constexpr bool IS_F16 = is_same<Weight, F16>;
    float peaks[2] = {IS_F16 ? MASKED : max, IS_F16 ? MASKED : max};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], score(i));
    const float peak = max_across<1, LANES / 2>(fmaxf(peaks[0], peaks[1]));
    const float higher = IS_F16 ? fmaxf(max, __fadd_ru(peak, -15.f)) : peak, rescale = ex2(max - higher);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) score(i) = ex2(score(i) - higher);
    max = higher, sum = fmaf(sum, rescale, sum_across<4, LANES / 2>(pairwise_sum<COUNT>(score)));
    return rescale;
  }

  DEVICE SoftmaxState gathered() const { return {max, sum_across<1, 2>(sum)}; }

  DEVICE MergeFactors merge(SoftmaxState other) {
    const float higher = fmaxf(max, other.max);
    const MergeFactors factors = {ex2(max - higher), ex2(other.max - higher)};
    max = higher, sum = factors.merged(sum, other.sum);
    return factors;
  }

  // The factor that turns weighted sums into the output.
  DEVICE float inverse_sum() const { return sum == 0.f ? 0.f : 1.f / sum; }
};

// No kernel keeps the sign of a sum that is zero, so this drops it.
DEVICE float normalized(float sum, float factor) { return fmaf(sum, factor, 0.f); }

// For accumulators with a row for each query, as the tensor core leaves them.
template <int TILES> DEVICE void rescale_rows(float (&sums)[TILES][4], const float (&rescales)[2]) {
  if (__all_sync(ALL_LANES, rescales[0] == 1.f && rescales[1] == 1.f)) return;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) sums[i / 4][i % 4] *= rescales[i % 4 / 2];
}

// Neighbouring columns.
constexpr int VECTOR_COLUMNS = 4;
using Columns = Vector<float, VECTOR_COLUMNS>;

// A partial is attention over some of the tokens: its state, and the weighted sums of their values. A thread holds
// COUNT of its columns.
template <int COUNT> struct Partial {
  SoftmaxState state = {EMPTY_MAX, 0.f};
  float sums[COUNT] = {};

  DEVICE void merge(Partial other) {
    const MergeFactors factors = state.merge(other.state);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = factors.merged(sums[i], other.sums[i]);
  }
};

}  // namespace metrale::attention
