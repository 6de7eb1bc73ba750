// Merges the partials that the other kernels left, and writes the output. Tokens that belong to no request give zeros.
//
// Traits: Format, a block's THREADS, and the partials that it loads AHEAD.
// Grid: (token, share of the heads). A block takes one head at a time, and its threads the columns in turn.
// Barriers: __syncthreads, to rotate a row back and to find sums that are not finite.
// It is resident and idle while the decode kernel runs, so each block's first warp prefetches for the next kernel.
#pragma once
#include "attention/inputs.cuh"
#include "attention/output.cuh"
#include "attention/partials.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::attention {

struct MergePartialsParams {
  Inputs inputs;
  Partials partials;
  Output output;
  L2Prefetch upcoming;
  int gqa_ratio;
};

template <class Traits> struct BlockMerge {
  using F = typename Traits::Format;
  static constexpr int WIDTH = F::WIDTH, THREADS = Traits::THREADS, OWN = ceil_div(WIDTH, THREADS),
                       AHEAD = Traits::AHEAD;
  using Whole = Partial<OWN>;
  const Partials& partials;

  // Spare threads repeat the last column.
  static DEVICE bool has(int i) { return WIDTH % THREADS == 0 || i * THREADS + threadIdx.x < WIDTH; }
  static DEVICE int column_of(int i) { return has(i) ? i * THREADS + threadIdx.x : WIDTH - 1; }

  DEVICE Whole load(u32 number) const {
    const auto& stored = partials.at<WIDTH>(number);
    Whole partial = {stored.header.state};
#pragma unroll
    for (int i = 0; i < OWN; ++i) partial.sums[i] = stored.sums[column_of(i)];
    return partial;
  }

  // The shares depend on the maxima alone, so lane i finds those of the i-th partial.
  DEVICE void merge_some(Whole& whole, const StoredPartial<WIDTH>* stored, int count) const {
    const SoftmaxState own = lane_id() < min(count, AHEAD) ? stored[lane_id()].header.state : SoftmaxState::empty();
    float sums[AHEAD][OWN];
#pragma unroll
    for (int i = 0; i < AHEAD * OWN; ++i)
      sums[i / OWN][i % OWN] = i / OWN < count ? stored[i / OWN].sums[column_of(i % OWN)] : 0.f;
    float through = fmaxf(own.max, whole.state.max);
#pragma unroll
    for (int distance = 1; distance < AHEAD; distance *= 2)
      through = fmaxf(through, __shfl_up_sync(ALL_LANES, through, distance));
    const float before = __shfl_up_sync(ALL_LANES, through, 1);
    const Shares found = SoftmaxState{lane_id() ? before : whole.state.max}.merge(own);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const auto of_lane = [&](float value) { return __shfl_sync(ALL_LANES, value, i); };
      const Shares shares = {of_lane(found.own), of_lane(found.other)};
      whole.state.sum = shares.merged(whole.state.sum, of_lane(own.sum));
#pragma unroll
      for (int j = 0; j < OWN; ++j) whole.sums[j] = shares.merged(whole.sums[j], sums[i][j]);
    }
    whole.state.max = __shfl_sync(ALL_LANES, through, AHEAD - 1);
  }

  static DEVICE void rotate_back(Whole& whole, const kv::View& view) {
    __shared__ float row[WIDTH];
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      if (has(i)) row[column_of(i)] = whole.sums[i];
    __syncthreads();
    if (THREADS == WARP || warp_id() == 0) turboquant::rotate_back<F>(row, view.sign_bits[0]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN; ++i) whole.sums[i] = row[column_of(i)];
  }

  // Returns false if the prefill kernel has written the result itself.
  DEVICE bool find(Whole& whole, u32 query, const kv::View& view, bool may_be_written) const {
    const PartialHeader& stored = partials.at<WIDTH>(query).header;
    if (may_be_written && uniform(stored.count) == PartialHeader::WRITTEN) return false;
    const PartialHeader header = stored;
    const Whole exact = F::HAS_RING ? load(partials.of_exact(query)) : Whole{};
    whole = load(query);
#pragma unroll 1
    for (int count = uniform(header.count), first = 0; first < count; first += AHEAD)
      merge_some(whole, &partials.at<WIDTH>(header.next + first), count - first);
    if constexpr (F::IS_ROTATED) rotate_back(whole, view);
    if constexpr (F::HAS_RING) whole.merge(exact);
    return true;
  }
};

template <class Traits>
__global__ void __maxnreg__(64) merge_partials(const __grid_constant__ MergePartialsParams params) {
  using Merge = BlockMerge<Traits>;
  const Inputs& in = params.inputs;
  pdl_launch_dependents();
  if (threadIdx.x < WARP) params.upcoming.prefetch(blockIdx.x * gridDim.y + blockIdx.y, gridDim.x * gridDim.y);
  // The batch is final, since the kernel before has waited.
  const int token = blockIdx.x, heads = in.view.heads * params.gqa_ratio;
  const kv::Request request = in.batch.request_of(token, in.mask.is_causal);
  const bool exists = uniform(request.has(token));
  const Route route = Route(uniform(u32(in.route_of(request, params.gqa_ratio))));
  pdl_wait();
  if (exists && route == Route::WHOLE) return;

#pragma unroll 1
  for (int head = blockIdx.y; head < heads; head += gridDim.y) {
    const u32 query = token * heads + head;
    const SoftmaxState sink = in.sinks ? SoftmaxState::of_sink(in.sinks[head]) : SoftmaxState::empty();
    typename Merge::Whole whole;
    if (exists && !Merge{params.partials}.find(whole, query, in.view, route == Route::SPLIT)) continue;
    if (exists && in.sinks) whole.merge({sink});
    float zero = 0.f;  // or NaN, if a sum is not finite
#pragma unroll
    for (const float sum : whole.sums) zero = fmaf(sum, 0.f, zero);
    if (__syncthreads_or(zero != 0.f)) whole.state.sum = NOT_A_NUMBER;
    const float inverse = whole.state.inverse_sum();
#pragma unroll
    for (int i = 0; i < Merge::OWN; ++i)
      if (Merge::has(i)) params.output.write(query, Merge::column_of(i), normalized(whole.sums[i], inverse));
    if (threadIdx.x == 0) params.output.write_lse(query, whole.state);
  }
}

}  // namespace metrale::attention
