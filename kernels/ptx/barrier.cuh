// Shared-memory addresses, named barriers and mbarriers.
#pragma once
#include "common/types.cuh"

namespace metrale {

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The memory that the launch gives a block.
template <class Shared> DEVICE Shared& dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return *reinterpret_cast<Shared*>(dynamic_shared_bytes);
}

template <class Value> DEVICE Value& in_shared(u32 address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// True in one lane of the warp. On Hopper the compiler then knows that only one thread runs.
DEVICE bool elect_one() {
#if HOPPER
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
#else
  return lane_id() == 0;
#endif
}

// Like __syncthreads, among `threads` threads that name the same id (1 to 15).
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, for warps that come from different places in the code.
DEVICE void named_barrier_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards that barrier, but does not wait for the others.
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Mbarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("{.reg .b64 unused; mbarrier.arrive.shared.b64 unused, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

#if HOPPER
  DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  DEVICE void expect_tx(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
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

// Makes new barriers visible to the TMA and, after the next cluster barrier, to peers.
DEVICE void fence_mbarrier_init() {
#if HOPPER
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

}  // namespace metrale
