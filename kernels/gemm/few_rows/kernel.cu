// y = x * w^T for few tokens, on mma.sync. The time goes into reading w, so everything here
// serves to keep that stream running, from one kernel into the next.
//
// A block takes a few strips of w, a few tokens, and one of SPLITS ranges of K. One warp copies
// weights into a ring of shared memory, and another copies x. Each other warp multiplies one strip
// by every WAYS-th chunk. The partial sums are added in the order (split, way); the splits of a
// strip are one cluster, and exchange them through shared memory.
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "decode/appending.cuh"
#include "decode/elementwise.cuh"
#include "gemm/few_rows/consumers.cuh"
#include "gemm/few_rows/held.cuh"
#include "gemm/few_rows/producers.cuh"
#include "gemm/output.cuh"

template <int TOKENS>
using Planned = Layout<ELEMENT, WEIGHTS, TOKENS, PLAN_STRIPS, PLAN_WAYS, PLAN_SPLITS, SHARED_BYTES, HELD_COLUMNS>;

// The operands of the stages before and after the product. If there are HELD_COLUMNS, x is first quantised by a RECIPE,
// if one is defined, or else normed.
struct Fused {
  const float* gains;       // of the norm of x; no kernel writes them
  const ELEMENT* residual;  // in y's shape, if the ENDING is ADDED
  float eps, factor;
  Appending<ELEMENT> appending;  // if it is APPENDED, which needs the norm too; only the queries then go to y
  ScaleSource x_scale;           // for the RECIPE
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

template <class L> DEVICE void few_rows(const Sources& from, const Output<ELEMENT>& output, const Fused& fused) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& memory = *reinterpret_cast<typename L::Memory*>(shared_bytes);
  const Work work = work_of_block<L>(from);
  const u32 warp = warp_id(), consumers = work.strips * L::WAYS;

#if HOPPER
  if (TAKES_ALL_REGISTERS && from.tokens < 0) setmaxnreg_inc<REGISTERS>();  // never runs, but the compiler allots them
  if (warp == L::CONSUMERS && elect_one()) tma_prefetch_descriptor(from.weight_map);
#endif
  memory.ring.init(L::STAGES, BLOCK_WARPS * WARP, 2 * Producer<L>::COPY_ARRIVALS, consumers * Consumer<L>::ARRIVALS);
#if HOPPER
  if (L::SPLITS > 1 && warp == L::CONSUMERS + 1 && elect_one()) memory.sums_landed.init(1);
  fence_mbarrier_init();
  if (L::SPLITS > 1) cluster_arrive();
#endif
  __syncthreads();
#if HOPPER
  if (L::SPLITS > 1) cluster_wait();  // racecheck hangs unless the producers wait here too
  if (L::SPLITS > 1 && threadIdx.x == 0) {
    const int strips_of_sums = Consumer<L>::own_tokens(work) * consumers * L::SPLITS;
    memory.sums_landed.arrive_expect_tx(strips_of_sums * STRIP_ROWS * sizeof(float));
  }
#endif

  if (from.timing.is_brief) pdl_launch_dependents();
  Producer<L> producer = {from, memory, work};
  if (warp == L::CONSUMERS) producer.copy_weights();
  const int row = (work.first_strip + warp / L::WAYS) * STRIP_ROWS + lane_id();
  const bool appends = ENDING == APPENDED && warp < consumers && warp % L::WAYS == 0 && work.split == 0;
  Appender<ELEMENT> appender(fused.appending, output.y, row, from.rows);
  const bool holds_x = warp < L::CONSUMERS || warp == L::CONSUMERS + 1;
#ifdef RECIPE
  const float x_scale = holds_x ? hold_rounded<L, RECIPE>(memory, from, fused.x_scale) : 0.f;
#elif HELD_COLUMNS
  if (holds_x) hold_norm<L>(memory, from, fused.gains, fused.eps, [&] { if (appends) appender.read_length(); });
#endif
  if (warp == L::CONSUMERS + 1) producer.copy_x();
  if (warp >= consumers) return HOPPER ? void() : cp_async_wait_all();

  const Consumer<L> consumer = {work, memory, int(warp / L::WAYS), int(warp % L::WAYS)};
  const auto addresses = consumer.addresses();
  pdl_wait();
  auto loaded = output.load(min(row, from.rows - 1));
#ifdef RECIPE
  loaded.x_scale = x_scale;
#endif
  auto place_of = [&](i64 token) { return (work.first_token + token) * from.rows + row; };
  ELEMENT residuals[Consumer<L>::TURNS];
  if (ENDING == ADDED && row < from.rows)
    consumer.for_own_tokens([&](int turn, i64 token) { residuals[turn] = fused.residual[place_of(token)]; });
  if (appends) appender.find_place();
  typename Consumer<L>::Sums sums = {};
  PipelineState at;
  consumer.multiply(sums, addresses, at);
  consumer.send(sums);
  const RowTerms terms = output.terms(loaded, L::Weights::SHRINK);
  if (L::SPLITS == 1) named_barrier_sync(1, consumers * WARP);
  else memory.sums_landed.wait(0);
  if (row >= from.rows) return;
  consumer.finish(terms, [&](int turn, i64 token, ELEMENT result) {
    if constexpr (ENDING == GATED) {  // every strip is whole: 16 gates, and then their ups
      const ELEMENT up = {u16(__shfl_down_sync(ALL_LANES, result.bits, WARP / 2))};
      if (lane_id() < WARP / 2) output.y[(place_of(token) + lane_id()) / 2] = swiglu(result, up);
    } else if constexpr (ENDING == APPENDED) {
      appender.store(result);
    } else {
      output.y[place_of(token)] = ENDING == ADDED ? add_residual(result, fused.factor, residuals[turn]) : result;
    }
  });
}

#define ENTRY(tokens)                                                                                                 \
  extern "C" __global__ void __maxnreg__(REGISTERS)                                                                   \
      few_rows_##tokens(const __grid_constant__ Sources from, const Output<ELEMENT> output, const Fused fused) {       \
    few_rows<Planned<tokens>>(from, output, fused);                                                                   \
  }

// Token counts that share a plan share a compile.
#if HELD_COLUMNS
ENTRY(1)
#elif PLAN_IS_WIDE
ENTRY(24)
ENTRY(32)
#else
ENTRY(1)
ENTRY(8)
ENTRY(16)
#endif
