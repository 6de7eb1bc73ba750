// Merges the partials that the decode or the prefill kernel left, [query][split][WIDTH], and writes the output.
//
// Traits: that kernel's Splits and CARVEOUT, WIDTH, and the LANES that share each four columns of a query.
// Grid: whole warps for each query. No barriers. It is resident and idle while that kernel runs, with registers that
// were left for it, so each block's first warp prefetches for the kernel that follows.
#pragma once
#include "attention/inputs.cuh"
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "attention/split_kv.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::attention {

template <class Splits> struct MergeSplitsParams {
  Batch batch;
  Mask mask;
  SplitPlan<Splits> plan;
  int heads, exact_splits;
  Partials partials;
  Output output;
  L2Prefetch upcoming;
};

template <class Traits>
__global__ void __maxnreg__(64) merge_splits(const MergeSplitsParams<typename Traits::Splits> params) {
  const Batch& batch = params.batch;
  pdl_launch_dependents();
  if (threadIdx.x < WARP) params.upcoming.prefetch(blockIdx.x, gridDim.x);
  const MergeTask<Traits::LANES> task(thread_in_grid(), params.output.columns);
  const u32 token = task.query / params.heads, request = token / batch.tokens;
  if (request >= batch.requests) return;
  // The lengths are final, since the kernel before has waited. The L1 cache may hold older ones.
  const int2 stored = __ldcg(reinterpret_cast<const int2*>(&batch.lengths[request].span));
  const kv::Span span = {stored.x, stored.y};
  const bool exists = token % batch.tokens < params.mask.queries_of(span, batch.tokens);
  const int count = exists ? params.exact_splits + params.plan.busy_splits_at(span.length) : 0;
  const Partial whole = merge_stored_partials(task, count, params.partials, Traits::WIDTH);
  if (lane_id() % Traits::LANES == 0) params.output.write(task.query, task.column, whole);
}

}  // namespace metrale::attention
