// The decode kernel's scheduler warp finds the block's work items, a few ahead of the other warps. On Hopper it first
// guesses one before pdl_wait, so that they can start on it.
#pragma once
#include "attention/decode/shared.cuh"
#include "attention/split_kv.cuh"
#include "attention/stream_k.cuh"

namespace metrale::attention::decode {

template <class C> class SchedulerWarp {
  using F = typename C::Format;
  using Scheduler = Conditional<C::IS_SPLIT_KV, SplitKv<C>, StreamK<C>>;
  const DecodeParams& params;
  Shared<C>& shared;

  DEVICE void prefetch_slot(const Work<C>& work) const {
    if constexpr (F::HAS_RING)
      if (work.rows) kv::Slot<F>{work.sequence(params.inputs)}.prefetch_state();
  }

  DEVICE void publish(const Work<C>& work, u32 number) {
    constexpr int PIECES = F::WIDTH / 8;
    const Inputs& in = params.inputs;
    auto& staged = shared.staged[number % WORK_STAGES];
    shared.work_pipeline.producer_acquire(number);
    if (elect_one()) shared.works[number % WORK_STAGES] = work, shared.work_pipeline.producer_commit(number);
    if (work.rows && staged.come_with(number)) {
#pragma unroll 4
      for (int i = lane_id(); i < C::ROWS * PIECES; i += WARP)
        cp_async<16>(shared_address(staged.rows) + 16 * i,
                     reinterpret_cast<const u8*>(work.template query<F>(in, i / PIECES) + i % PIECES * 8));
      if constexpr (F::HAS_RING)
        if (const int first = 16 * lane_id(); first < F::WIDTH)
          cp_async<16>(shared_address(staged.gains + first), kv::Slot<F>{work.sequence(in)}.gains() + first);
    }
    cp_async_mbarrier_arrive(shared.staged_full[number % WORK_STAGES]);
  }

  // The merge's blocks would crowd onto the few SMs that are empty when they start, which costs 2 us. So a block with
  // no work stays until then.
  static DEVICE void linger() {
    constexpr int CYCLES = 2200;
    for (const i64 start = clock64(); HOPPER && clock64() - start < CYCLES;) {}
  }

 public:
  DEVICE SchedulerWarp(const DecodeParams& params, Shared<C>& shared) : params(params), shared(shared) {}

  // After a wrong guess the same code runs again, and finds itself in the instruction cache.
  template <class Wait> DEVICE void run(u32 block, u32 blocks, Wait wait) {
    Scheduler started, scheduler;  // the first is as it was before any work
    Change change = Change::COSTS;
    bool is_guess = HOPPER;
    if (!is_guess) wait();
#pragma unroll 1
    for (u32 number = 0;; ++number, change = Change::NOTHING) {
      Work<C> work;
#pragma unroll 1
      while (true) {
        if (change == Change::COSTS) started.start(params.inputs, params.partials, block, blocks);
        if (change != Change::NOTHING) scheduler = started;
        work = scheduler.next(params.inputs);
        prefetch_slot(work);
        if (!is_guess) break;
        if (elect_one()) shared.guess = work;
        wait();
        is_guess = false, change = started.refresh(params.inputs);
        if (elect_one()) shared.is_guess_right = change == Change::NOTHING;
        __syncwarp();
        if (change == Change::NOTHING) break;
      }
      const bool is_done = !uniform(work.rows);
      if (is_done && !number) linger();
      publish(work, number);
      if (is_done) return;
    }
  }
};

}  // namespace metrale::attention::decode
