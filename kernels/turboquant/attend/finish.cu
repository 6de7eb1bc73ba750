// Joins each query's parts, with JOIN_LANES lanes for every four columns. It is idle while `attend` runs, so it also
// prefetches for the kernel after it.
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "turboquant/attend/plan.cuh"

extern "C" __global__ void __maxnreg__(64) finish(const Request* requests, int heads, int exact_splits,
                                                  const Queries queries, const Plan plan, const Partials parts,
                                                  const Output results, const L2Prefetch upcoming) {
  pdl_launch_dependents();
  if (threadIdx.x < WARP) upcoming.prefetch(blockIdx.x, gridDim.x);
  const MergeTask<JOIN_LANES> share(results.columns);
  const u32 token = share.query / heads, request = token / queries.tokens;
  if (request >= queries.requests) return;
  // The lengths are final, since `attend` has waited. The L1 cache may hold older ones.
  const int2 stored = __ldcg(reinterpret_cast<const int2*>(&requests[request].span));
  const Span span = {stored.x, stored.y};
  const bool exists = token % queries.tokens < queries.tokens_of(span);
  const int count = exists ? exact_splits + plan.busy_splits(steps_at(span.length)) : 0;
  const Partial whole = merge_stored_partials(share, count, parts, WIDTH);
  if (lane_id() % JOIN_LANES == 0) results.write(share.query, share.column, whole);
}
