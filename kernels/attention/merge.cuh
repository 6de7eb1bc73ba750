// Merges partials, as split-KV attention leaves them, into attention over all their tokens.
#pragma once
#include "attention/softmax_state.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention {

// Each run of LANES lanes merges partial_of(0 .. count - 1). The lanes take the partials in turn.
template <int LANES, class PartialOf> DEVICE Partial merge_partials(int count, PartialOf partial_of) {
  constexpr int AHEAD = 4;  // loads in flight
  Partial whole;
#pragma unroll 1
  for (int first = 0; first < count; first += LANES * AHEAD) {
    Partial loaded[AHEAD];
    float max = whole.state.max;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (const int split = first + i * LANES + lane_id() % LANES; split < count) loaded[i] = partial_of(split);
#pragma unroll
    for (const Partial& partial : loaded) max = fmaxf(max, partial.state.max);
    max = max_across<1, LANES / 2>(max);
    const float rescale = whole.state.raise_max(max);
#pragma unroll
    for (float& sum : whole.sums.at) sum *= rescale;
#pragma unroll
    for (const Partial& partial : loaded) {
      const float weight = weight_of(partial.state.max, max);
      whole.state.sum = fmaf(weight, partial.state.sum, whole.state.sum);
#pragma unroll
      for (int i = 0; i < Partial::COLUMNS; ++i) whole.sums.at[i] = fmaf(weight, partial.sums.at[i], whole.sums.at[i]);
    }
  }
  whole.state.sum = sum_across<1, LANES / 2>(whole.state.sum);
#pragma unroll
  for (float& sum : whole.sums.at) sum = sum_across<1, LANES / 2>(sum);
  return whole;
}

// Where one partial of one query is kept.
struct PartialSlot {
  SoftmaxState& state;
  float* sums;
};

// Partials in global memory: states[query][split] and sums[query][split][width].
struct Partials {
  SoftmaxState* states;
  float* sums;
  int max_splits;

  DEVICE PartialSlot slot(i64 query, int split, int width) const {
    return {states[query * max_splits + split], sums + (query * max_splits + split) * width};
  }
};

// In a kernel where each run of LANES lanes merges four columns of one query: which ones.
template <int LANES> struct MergeTask {
  u32 query;
  int column;

  DEVICE MergeTask(i64 thread, int columns) {
    const u32 warps = ceil_div(columns * LANES, Partial::COLUMNS * WARP), warp = thread / WARP;
    query = warp / warps, column = (warp % warps * WARP + lane_id()) / LANES * Partial::COLUMNS;
  }
};

// Waits for earlier kernels, and merges a query's first `count` partials.
template <int LANES>
DEVICE Partial merge_stored_partials(MergeTask<LANES> task, int count, const Partials& partials, int width) {
  const PartialSlot first = partials.slot(task.query, 0, width);
  const float* sums = first.sums + min(task.column, width - Partial::COLUMNS);
  count = uniform(count);  // also makes sure that it is known before the wait
  pdl_wait();
  return merge_partials<LANES>(count, [&](int split) {
    return Partial{(&first.state)[split], *reinterpret_cast<const Partial::Sums*>(sums + split * width)};
  });
}

}  // namespace metrale::attention
