// A pipeline of shared-memory stages. Producers wait until a stage is empty, and consumers until it is full.
#pragma once
#include "ptx/barrier.cuh"

namespace metrale {

// The stage that a producer or a consumer has reached, and the phase of that stage's barriers.
struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

struct Pipeline {
  static constexpr int MAX_STAGES = 16;
  Mbarrier full[MAX_STAGES], empty[MAX_STAGES];

  // One warp's lanes would initialise barriers one after another, so the stages are spread over the warps.
  DEVICE void init(int stages, int threads, int producer_arrivals, int consumer_arrivals) {
    const int warp = warp_id();
    if (!elect_one()) return;
#pragma unroll 1
    for (int stage = warp; stage < stages; stage += threads / WARP) {
      full[stage].init(producer_arrivals);
      empty[stage].init(consumer_arrivals);
    }
  }

  DEVICE void wait_empty(PipelineState at) { empty[at.stage].wait(at.phase ^ 1); }
  DEVICE void wait_full(PipelineState at) { full[at.stage].wait(at.phase); }
};

// The state follows from a tile's number, so no register has to keep it.
template <int STAGES> struct FixedPipeline : Pipeline {
  DEVICE void producer_acquire(u32 tile) { wait_empty({int(tile % STAGES), tile / STAGES % 2}); }
  DEVICE void producer_commit(u32 tile) { full[tile % STAGES].arrive(); }
  DEVICE void consumer_wait(u32 tile) { wait_full({int(tile % STAGES), tile / STAGES % 2}); }
  DEVICE void consumer_release(u32 tile) { empty[tile % STAGES].arrive(); }
};

}  // namespace metrale
