// Asynchronous copies from global to shared memory, a thread at a time.
#pragma once
#include "ptx/barrier.cuh"

namespace metrale {

// Writes zeros, and reads nothing, where `inside` is false. WHOLE_LINE draws the neighbouring bytes into L2 too.
template <bool WHOLE_LINE = true>
DEVICE void cp_async_16(u32 destination, const u8* source, int offset, bool inside) {
#define COPY(hint)                                                  \
  asm volatile("cp.async.cg.shared.global" hint " [%0], [%1], 16, %2;" \
               ::"r"(destination), "l"(source + (inside ? offset : 0)), "r"(inside ? 16 : 0) : "memory")
  if constexpr (WHOLE_LINE) COPY(".L2::128B");
  else COPY("");
#undef COPY
}

// Of 4, 8 or 16 bytes, or as many zeros.
template <int BYTES> DEVICE void cp_async(u32 destination, const u8* source, bool inside = true) {
  if constexpr (BYTES == 16) cp_async_16(destination, source, 0, inside);
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(destination), "l"(source), "n"(BYTES), "r"(BYTES * inside) : "memory");
}

// Arrives once this thread's earlier copies have landed.
DEVICE void cp_async_mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A thread's copies in groups. The wait returns once all but the LEFT latest groups have landed.
DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}

}  // namespace metrale
