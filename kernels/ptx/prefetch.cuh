// Prefetches into the L2 cache. They are safe even while another kernel writes the data.
#pragma once
#include "common/types.cuh"

namespace metrale {

// Only Hopper has an instruction that makes this worth while.
DEVICE void prefetch_range(const void* start, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(u64(start) & ~15ull), "r"(bytes) : "memory");
#endif
}

// Bytes that a later kernel will read, and that many warps prefetch together.
struct L2Prefetch {
  const u8* start;
  u32 bytes;

  DEVICE void prefetch(u32 warp, u32 warps) const {
    constexpr u32 PIECE = 4096;
#pragma unroll 1
    for (u64 piece = u64(lane_id()) * warps + warp; piece < bytes / PIECE; piece += u64(WARP) * warps)
      prefetch_range(start + piece * PIECE, PIECE);
  }
};

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace metrale
