// y = x * w^T for few tokens, on mma.sync. The time goes into reading w, so everything here
// serves to keep that stream running, from one kernel into the next.
//
// A block takes a few strips of w, a few tokens, and one of SPLITS ranges of K. One warp copies
// weights into a ring of shared memory, and another copies x. Each other warp multiplies one strip
// by every WAYS-th chunk. The partial sums are added in the order (split, way); the splits of a
// strip are one cluster, and exchange them through shared memory.
#include "gemm/endings.cuh"
#include "gemm/few_rows/consumers.cuh"
#include "gemm/few_rows/producers.cuh"
#include "gemm/output.cuh"

template <int TOKENS>
using Planned = Layout<ELEMENT, WEIGHTS, TOKENS, PLAN_STRIPS, PLAN_WAYS, PLAN_SPLITS, SHARED_BYTES>;

// In y's shape, if the ENDING is ADDED.
struct Residual {
  const ELEMENT* values;
  float factor;
};

template <class L> DEVICE Work work_of_block(const Sources& from) {
  const u32 stages = ceil_div(u32(from.columns), L::WAYS * CHUNK), split = blockIdx.x % L::SPLITS;
  const int first_strip = blockIdx.x / L::SPLITS * L::STRIPS, first_token = blockIdx.y * L::TOKENS;
  return {int(split),
          first_strip, min(L::STRIPS, int(ceil_div(u32(from.rows), STRIP_ROWS)) - first_strip),
          first_token, min(L::TOKENS, from.tokens - first_token),
          int(stages * split / L::SPLITS), int(stages * (split + 1) / L::SPLITS),
          gridDim.y == 1};
}

template <class L> DEVICE void few_rows(const Sources& from, const Output<ELEMENT>& output, const Residual& residual) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& memory = *reinterpret_cast<typename L::Memory*>(shared_bytes);
  const Work work = work_of_block<L>(from);
  const u32 warp = warp_id(), consumers = work.strips * L::WAYS;

#if HOPPER
  if (warp == L::CONSUMERS && is_elected()) prefetch(from.weight_map);
#endif
  memory.ring.init(L::STAGES, L::THREADS, 2 * Producer<L>::COPY_ARRIVALS, consumers * Consumer<L>::ARRIVALS);
#if HOPPER
  if (L::SPLITS > 1 && warp == L::CONSUMERS + 1 && is_elected()) memory.sums_landed.init(1);
  publish_barriers();
  if (L::SPLITS > 1) arrive_in_cluster();
#endif
  __syncthreads();

  Producer<L> producer = {from, memory, work};
  if (warp == L::CONSUMERS) producer.copy_weights();
  if (warp == L::CONSUMERS + 1) producer.copy_x();
#if HOPPER
  if (L::SPLITS > 1) wait_for_cluster();
  if (L::SPLITS > 1 && threadIdx.x == 0) {
    const int strips_of_sums = Consumer<L>::own_tokens(work) * consumers * L::SPLITS;
    memory.sums_landed.arrive_expecting(strips_of_sums * STRIP_ROWS * sizeof(float));
  }
#endif
  if (warp >= consumers) return HOPPER ? void() : wait_for_own_copies();

  const Consumer<L> consumer = {work, memory, int(warp / L::WAYS), int(warp % L::WAYS)};
  const auto addresses = consumer.addresses();
  const int row = (work.first_strip + consumer.strip) * STRIP_ROWS + lane_id();
  wait_for_earlier_kernels();
  const auto loaded = output.load(min(row, from.rows - 1));
  auto place_of = [&](i64 token) { return (work.first_token + token) * from.rows + row; };
  ELEMENT residuals[Consumer<L>::TURNS];
  if (ENDING == ADDED && row < from.rows)
    consumer.for_own_tokens([&](int turn, i64 token) { residuals[turn] = residual.values[place_of(token)]; });
  typename Consumer<L>::Sums sums = {};
  RingPosition at;
  consumer.multiply(sums, addresses, at);
  consumer.send(sums);
  const RowTerms terms = output.terms(loaded, L::Weights::SHRINK);
  if (L::SPLITS == 1) sync_threads(1, consumers * WARP);
  else memory.sums_landed.wait(0);
  if (row >= from.rows) return;
  consumer.finish(terms, [&](int turn, i64 token, ELEMENT result) {
    if constexpr (ENDING == GATED) {  // every strip is whole: 16 gates, and then their ups
      const ELEMENT up = {u16(__shfl_down_sync(ALL_LANES, result.bits, WARP / 2))};
      if (lane_id() < WARP / 2) output.y[(place_of(token) + lane_id()) / 2] = gated(result, up);
    } else {
      output.y[place_of(token)] = ENDING == ADDED ? added(result, residual.factor, residuals[turn]) : result;
    }
  });
}

#define ENTRY(tokens)                                                                                                 \
  extern "C" __global__ void __launch_bounds__(Planned<tokens>::THREADS, 1 + HOPPER)                                  \
      few_rows_##tokens(const __grid_constant__ Sources from, const Output<ELEMENT> output, const Residual residual) { \
    few_rows<Planned<tokens>>(from, output, residual);                                                                \
  }

// Token counts that share a plan share a compile.
#if PLAN_IS_WIDE
ENTRY(24)
ENTRY(32)
#else
ENTRY(1)
ENTRY(8)
ENTRY(16)
#endif
