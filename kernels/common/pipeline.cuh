// What a producer and its consumers need: barriers and dependent launch.
// HOPPER is 1 where sm_90a's features may be used; otherwise the code needs only sm_80.
#pragma once
#include "common/types.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class Value> DEVICE Value& in_shared(u32 address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// True in one lane of the warp. On Hopper the compiler then knows that only one thread runs.
DEVICE bool is_elected() {
#if HOPPER
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
#else
  return lane_id() == 0;
#endif
}

// With dependent launch a kernel starts while earlier ones still run. Until this returns it
// must write no global memory, and trust none that they may write.
DEVICE void wait_for_earlier_kernels() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Like __syncthreads, among `threads` threads that name the same id (1 to 15).
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// The same, for warps that come from different places in the code.
DEVICE void meet(int id, int threads) { asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Counts among the threads that meet, but does not wait for the others.
DEVICE void pass_by(int id, int threads) { asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("{.reg .b64 unused; mbarrier.arrive.shared.b64 unused, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

#if HOPPER
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
#define POLL_BARRIER "mbarrier.try_wait"
#else
#define POLL_BARRIER "mbarrier.test_wait"
#endif

  // Returns once the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred done; again: " POLL_BARRIER ".parity.shared.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Makes new barriers visible to the copy engine and, after the next cluster barrier, to peers.
DEVICE void publish_barriers() {
#if HOPPER
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// A place in a ring of stages: the slot, and the parity of the lap.
struct RingPosition {
  int slot = 0;
  u32 lap = 0;

  DEVICE void advance(int stages) {
    if (++slot == stages) slot = 0, lap ^= 1;
  }
};

// The barriers of a ring of shared-memory stages that producers fill and consumers drain.
struct Ring {
  static constexpr int MAX_STAGES = 16;
  Barrier filled[MAX_STAGES], drained[MAX_STAGES];

  // A warp's lanes would take turns at this, so the slots are spread over the warps instead.
  DEVICE void init(int stages, int threads, int producer_arrivals, int consumer_arrivals) {
    const int warp = warp_id();
    if (!is_elected()) return;
#pragma unroll 1
    for (int slot = warp; slot < stages; slot += threads / WARP) {
      filled[slot].init(producer_arrivals);
      drained[slot].init(consumer_arrivals);
    }
  }

  DEVICE void wait_until_free(RingPosition at) { drained[at.slot].wait(at.lap ^ 1); }
  DEVICE void wait_until_filled(RingPosition at) { filled[at.slot].wait(at.lap); }
};

// A ring of COUNT buffers, which numbered tiles use in turn.
template <int COUNT> struct Turns : Ring {
  DEVICE void wait_for_room(u32 tile) { wait_until_free({int(tile % COUNT), tile / COUNT % 2}); }
  DEVICE void wait_for(u32 tile) { wait_until_filled({int(tile % COUNT), tile / COUNT % 2}); }
  DEVICE void publish(u32 tile) { filled[tile % COUNT].arrive(); }
  DEVICE void release(u32 tile) { drained[tile % COUNT].arrive(); }
};
