// Merges the partials that the other kernels left, and writes the output. Tokens that belong to no request give zeros.
//
// Traits: Format, the THREADS of a query, the QUERIES that a block takes at once, and the partials that it loads AHEAD.
//   If there are several queries, each has one warp.
// Grid: (token, share of the heads), which is one head if there is one query. A thread has neighbouring columns.
// Barriers: __syncthreads once the request is known, and among a query's threads, to rotate a row back and
//   to find sums that are not finite.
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

template <class Traits> struct QueryMerge {
  using F = typename Traits::Format;
  static constexpr int WIDTH = F::WIDTH, THREADS = Traits::THREADS, QUERIES = Traits::QUERIES, AHEAD = Traits::AHEAD;
  static constexpr int OWN = ceil_div(WIDTH, THREADS);
  static_assert(THREADS == WARP || QUERIES == 1);
  using Whole = Partial<OWN>;
  const Partials& partials;

  static DEVICE int query_in_block() { return threadIdx.x / THREADS; }
  static DEVICE int thread() { return threadIdx.x % THREADS; }
  // Spare threads repeat the last column.
  static DEVICE bool has(int i) { return WIDTH % THREADS == 0 || OWN * thread() + i < WIDTH; }
  static DEVICE int column_of(int i) { return has(i) ? OWN * thread() + i : WIDTH - 1; }

  static DEVICE bool any(bool is_true) {
    if constexpr (THREADS > WARP) return __syncthreads_or(is_true);
    __syncwarp();
    return __any_sync(ALL_LANES, is_true);
  }
  static DEVICE void sync() { THREADS > WARP ? __syncthreads() : __syncwarp(); }

  static DEVICE void load_sums(float (&sums)[OWN], const StoredPartial<WIDTH>& stored) {
    if constexpr (WIDTH % THREADS == 0 && (OWN & OWN - 1) == 0) {
      const auto bytes = kv::Bytes<4 * OWN>::load(stored.sums + column_of(0));
#pragma unroll
      for (int i = 0; i < OWN; ++i) sums[i] = __uint_as_float(bytes.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < OWN; ++i) sums[i] = stored.sums[column_of(i)];
    }
  }

  DEVICE Whole load(u32 number) const {
    Whole partial = {partials.at<WIDTH>(number).header.state};
    load_sums(partial.sums, partials.at<WIDTH>(number));
    return partial;
  }

  // The factors depend on the maxima alone, so lane i finds those of the i-th partial.
  DEVICE void merge_some(Whole& whole, const StoredPartial<WIDTH>* stored, int count) const {
    struct alignas(16) Step { MergeFactors factors; float sum; };
    __shared__ Step steps_of_warps[QUERIES * THREADS / WARP][AHEAD];
    Step* const steps = steps_of_warps[threadIdx.x / WARP];
    const SoftmaxState own = lane_id() < min(count, AHEAD) ? stored[lane_id()].header.state : SoftmaxState::empty();
    float sums[AHEAD][OWN] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (i < count) load_sums(sums[i], stored[i]);
    float through = fmaxf(own.max, whole.state.max);
#pragma unroll
    for (int distance = 1; distance < AHEAD; distance *= 2)
      through = fmaxf(through, __shfl_up_sync(ALL_LANES, through, distance));
    const float before = __shfl_up_sync(ALL_LANES, through, 1);
    if (lane_id() < AHEAD) steps[lane_id()] = {SoftmaxState{lane_id() ? before : whole.state.max}.merge(own), own.sum};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < AHEAD && (i % 8 || i < count); ++i) {
      const Step step = steps[i];
      whole.state.sum = step.factors.merged(whole.state.sum, step.sum);
#pragma unroll
      for (int j = 0; j < OWN; ++j) whole.sums[j] = step.factors.merged(whole.sums[j], sums[i][j]);
    }
    __syncwarp();
    whole.state.max = __shfl_sync(ALL_LANES, through, AHEAD - 1);
  }

  static DEVICE void rotate_back(Whole& whole, const kv::View& view) {
    __shared__ alignas(16) float rows[QUERIES][WIDTH];
    float* const row = rows[query_in_block()];
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      if (has(i)) row[column_of(i)] = whole.sums[i];
    sync();
    if (THREADS == WARP || warp_id() == 0) turboquant::rotate_back<F>(row, view.sign_bits[0]);
    sync();
#pragma unroll
    for (int i = 0; i < OWN; ++i) whole.sums[i] = row[column_of(i)];
  }

  DEVICE Whole merged(u32 query, u32 next, int count, const kv::View& view) const {
    const Whole exact = F::HAS_RING ? load(partials.of_exact(query)) : Whole{};
    Whole whole = load(query);
#pragma unroll 1
    for (int first = 0, all = uniform(count); first < all; first += AHEAD)
      merge_some(whole, &partials.at<WIDTH>(next + first), all - first);
    if constexpr (F::IS_ROTATED) rotate_back(whole, view);
    if constexpr (F::HAS_RING) whole.merge(exact);
    return whole;
  }
};

template <class Traits>
__global__ void __maxnreg__(64) merge_partials(const __grid_constant__ MergePartialsParams params) {
  using Merge = QueryMerge<Traits>;
  using F = typename Traits::Format;
  const Inputs& in = params.inputs;
  const Partials& partials = params.partials;
  pdl_launch_dependents();
  const int token = blockIdx.x, heads = in.view.heads * params.gqa_ratio;
  // The batch is final, since the kernel before has waited. One warp reads it, as all blocks want the same cache lines.
  __shared__ kv::Request found;
  if (warp_id() == 0) {
    params.upcoming.prefetch(blockIdx.x * gridDim.y + blockIdx.y, gridDim.x * gridDim.y);
    const kv::Request own = in.batch.request_of(token, in.mask.is_causal);
    if (lane_id() == 0) found = own;
  }
  __syncthreads();
  const kv::Request request = found;
  const bool exists = uniform(request.has(token));
  const Route route = Route(uniform(u32(in.route_of(request, params.gqa_ratio))));
  // In split-KV, a single step's length says which partials it has, so their loads need not wait for a header.
  const bool has_known_partials = uniform(partials.splits.value && request.count == 1);
  const int chains = min(Tiles<1>::of(F::stored(in.mask.visible_to(request, 0))).count(), partials.area_size);
  u32 merged_chains = chains_of_split(partials.splits, chains), later_chains = max(chains - int(merged_chains), 0);
  pin(merged_chains), pin(later_chains);
  pdl_wait();
  if (exists && route == Route::WHOLE) return;

  const auto finish = [&](int head) {
    const u32 query = token * heads + head;
    const SoftmaxState sink = in.sinks ? SoftmaxState::of_sink(in.sinks[head]) : SoftmaxState::empty();
    typename Merge::Whole whole;
    if (exists) {
      const PartialHeader& header = partials.at<F::WIDTH>(query).header;
      if (route == Route::SPLIT && uniform(header.count) == PartialHeader::WRITTEN) return;
      const u32 count = has_known_partials ? later_chains : header.count;
      const u32 next = has_known_partials ? partials.of_chain(query, merged_chains) : header.next;
      whole = Merge{partials}.merged(query, next, count, in.view);
      if (in.sinks) whole.merge({sink});
    }
    float zero = 0.f;  // or NaN, if a sum is not finite
#pragma unroll
    for (const float sum : whole.sums) zero = fmaf(sum, 0.f, zero);
    if (Merge::any(zero != 0.f)) whole.state.sum = NOT_A_NUMBER;
    const float inverse = whole.state.inverse_sum();
#pragma unroll
    for (int i = 0; i < Merge::OWN; ++i)
      if (Merge::has(i)) params.output.write(query, Merge::column_of(i), normalized(whole.sums[i], inverse));
    if (Merge::thread() == 0) params.output.write_lse(query, whole.state);
  };
  if constexpr (Merge::QUERIES == 1) finish(blockIdx.y);
  else
#pragma unroll 1
    for (int head = blockIdx.y * Merge::QUERIES + warp_id(); head < heads; head += gridDim.y * Merge::QUERIES)
      finish(head);
}

}  // namespace metrale::attention
