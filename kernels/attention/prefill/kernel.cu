// Prefill attention for many queries [token][head][WIDTH] of each request, with wgmma (Hopper only). 128 queries share
// each tile in shared memory. It gives the bytes of decode attention.
//
// Traits: Format, CHAINS, GQA_RATIO, HAS_CAP, the SLOTS for keys and values, the Output type and its HEAD_DIM, and
//   SHARED_BYTES. If it SPLITS some requests, in units of UNIT_ROWS, merge_partials.cu follows; see
//   attention/stream_k.cuh.
// Grid: any number of blocks, which take the work items (scheduler.cuh) in waves.
// Warps: a producer warpgroup (producer.cuh), and two consumer warpgroups (consumer.cuh).
// Barriers: a pipeline of work and one of slots, and each producer warp's own for what it reads itself. Through the
//   named barriers 1 and 2 the consumers ping-pong at the tensor cores: one adds a tile's values and multiplies by the
//   next one's keys, while the other does its softmax. Barrier 3 serves a consumer that works alone.
//
// On an H100 the consumers' instructions limit it, and not their order: adding half of the values during the softmax
// gains nothing. A tile that the producer expands takes about 3 us.
#pragma once
#include "attention/prefill/consumer.cuh"
#include "attention/prefill/producer.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention::prefill {

#if HOPPER
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS;

template <class Traits>
__global__ void __launch_bounds__(THREADS, 1) prefill_attention(const __grid_constant__ PrefillParams params) {
  using C = Config<Traits>;
  // An expander wants more. FP8's long prompts are expanded beforehand, and gain more from the consumers' registers.
  constexpr int PRODUCER_REGISTERS = C::Format::Expander::EXPANDS && (C::SPLITS || C::Format::HAS_RING) ? 56 : 40;
  static_assert(sizeof(Shared<C>) <= C::SHARED_BYTES, "the launch gives too little shared memory");
  Shared<C>& shared = dynamic_shared<Shared<C>>();
  const int warp = warp_id();
  // Every thread arrives for itself, since racecheck does not accept one lane for its warp.
  shared.pipeline.init(C::SLOTS, THREADS, WARPGROUP_THREADS, CONSUMERS * WARPGROUP_THREADS);
  shared.work_pipeline.init(WORK_STAGES, THREADS, 1, THREADS);
  if (warp < 2 * WARPGROUP_WARPS && elect_one()) shared.landed[warp / 2][warp % 2].init(1);
  shared.tables.fill(threadIdx.x, THREADS);
  fence_mbarrier_init();
  __syncthreads();
  pdl_wait();
  if (C::SPLITS) pdl_launch_dependents();  // a GEMM, unlike the merge, would crowd onto the SMs that end first
  if (warp < WARPGROUP_WARPS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    Producer<C>(params, shared, warp).run(blockIdx.x, gridDim.x);
    if (!C::SPLITS)
      zero_padding<C>(params, blockIdx.x * WARPGROUP_WARPS + warp, gridDim.x * WARPGROUP_WARPS);
  } else {
    setmaxnreg_inc<252 - PRODUCER_REGISTERS / 2>();
    Consumer<C>(params, shared, warp - WARPGROUP_WARPS).run();
  }
}
#endif

}  // namespace metrale::attention::prefill
