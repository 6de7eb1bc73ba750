// Decode attention for few queries of each request, straight from the stored bytes of any KV format. For queries
// [token][head][WIDTH] it leaves partials (attention/partials.cuh), which merge_partials.cu merges.
//
// Traits: Format, CHAINS, GQA_RATIO, HAS_CAP, the ROWS of a query tile, STAGES of STAGE_BYTES, BUFFERS of scores,
//   PRODUCERS, REGISTERS and SHARED_BYTES; the EARLY_STAGES to prefetch, and the PARTIAL_TILES that a partial costs.
// Grid: the blocks share the work by attention/split_kv.cuh if IS_SPLIT_KV, or else by attention/stream_k.cuh.
// Warps: QK's, the softmax's and PV's, which are at three different tiles, and share each by token, by query and by
//   dimension, which changes no sum. Then the producers, and the scheduler.
// Barriers: a pipeline of work and one of stages, mbarriers for each buffer of scores and each work's staged queries,
//   and named barriers once all is set up, and among the QK warps.
#pragma once
#include "attention/decode/producer.cuh"
#include "attention/decode/pv.cuh"
#include "attention/decode/qk.cuh"
#include "attention/decode/scheduler.cuh"
#include "attention/decode/softmax.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention::decode {

template <class C> DEVICE void set_up(Shared<C>& shared) {
  using Reader = typename C::Format::Reader;
  constexpr int THREADS = C::CONSUMER_WARPS * WARP;
  shared.pipeline.init(C::STAGES, THREADS, 1 + Reader::USES_CP_ASYNC * WARP, TILE_WARPS * WARP);
  shared.work_pipeline.init(WORK_STAGES, THREADS, 1, THREADS + C::PRODUCERS * WARP);
  if (threadIdx.x < WORK_STAGES) shared.staged_full[threadIdx.x].init(WARP);
  if (const int state = threadIdx.x / WARP - 1; u32(state) < BUFFER_STATES && lane_id() < C::BUFFERS)
    shared.buffer_barriers[state][lane_id()].init((state == HAS_PRODUCTS ? C::QK_WARPS : TILE_WARPS) * WARP);
  shared.tables.fill(threadIdx.x, THREADS);
  // Rows that are not loaded would otherwise look like NaN at times, which only costs time.
  for (int i = threadIdx.x; Reader::HAS_RAW_VALUES && i < sizeof(shared.stages) / 16; i += THREADS)
    reinterpret_cast<uint4*>(shared.stages)[i] = {};
#if HOPPER
  fence_mbarrier_init(), fence_proxy_async();
#endif
}

template <class Traits>
__global__ void __maxnreg__(Traits::REGISTERS) decode_attention(const __grid_constant__ DecodeParams params) {
  using C = Config<Traits>;
  static_assert(sizeof(Shared<C>) <= C::SHARED_BYTES, "the launch gives too little shared memory");
  Shared<C>& shared = dynamic_shared<Shared<C>>();
  const int warp = warp_id();
  constexpr int SCHEDULER = C::CONSUMER_WARPS + C::PRODUCERS;
  const auto ready = [] { named_barrier_sync_unaligned(READY, (SCHEDULER + 1) * WARP); };

  if (warp == SCHEDULER)
    return SchedulerWarp<C>(params, shared).run(blockIdx.x, gridDim.x, [&] {
      ready();
      pdl_wait();
      pdl_launch_dependents();  // in this order, because merge_partials reads the batch before its own wait
    });
  if (warp >= C::CONSUMER_WARPS) {
#if HOPPER
    if (!C::Format::Reader::USES_CP_ASYNC && lane_id() < 2)
      tma_prefetch_descriptor(params.descriptors.sides[lane_id()]);
#endif
    ready();
    return ProducerWarp<C>(params, shared, warp - C::CONSUMER_WARPS).run();
  }

  set_up(shared);
  ready();
  pdl_wait();
  if (warp < TILE_WARPS) {
    PvWarp<C> role(params, shared, warp);
    consume(role);
  } else if (warp < 2 * TILE_WARPS) {
    SoftmaxWarp<C> role(params, shared, warp - TILE_WARPS);
    consume(role);
  } else {
    QkWarp<C> role(params, shared, warp - 2 * TILE_WARPS);
    consume(role);
  }
}

}  // namespace metrale::attention::decode
