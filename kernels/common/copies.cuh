// Asynchronous copies from global to shared memory.
#pragma once
#include "common/pipeline.cuh"

// Matrices move in chunks of 64 columns: 128 bytes of a row of 16-bit values. The copy engine's
// swizzle permutes a chunk's 16-byte pieces, so that eight rows share no bank.
constexpr int CHUNK_BYTES = 128;
DEVICE u32 swizzled_offset(int row, int piece) { return row * CHUNK_BYTES + (piece ^ row % 8) * 16; }

// Describes a matrix in global memory to Hopper's copy engine, and the box that one copy takes.
// The dimensions are (column, row, plane). What lies outside the matrix arrives as zeros.
struct alignas(64) TensorMap { u8 opaque[128]; };

#if HOPPER
#define COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS \
  "r"(destination), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&landed))

// Data that is read once should leave the L2 cache first, rather than push out what is reused.
// Any cache hint slows copies that many blocks make of the same data, so those carry none.
DEVICE void copy_box(u32 destination, const TensorMap& map, int3 corner, Barrier& landed, bool read_once = false) {
  if (read_once) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::BOX_OPERANDS, "l"(policy) : "memory");
  } else {
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3, %4}], [%5];" ::BOX_OPERANDS : "memory");
  }
}

// The same, to that place and barrier in each block of the cluster whose bit is set.
DEVICE void multicast_box(u32 destination, const TensorMap& map, int3 corner, Barrier& landed, u16 blocks) {
  asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::BOX_OPERANDS, "h"(blocks) : "memory");
}

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Into the L2 cache, which is safe even while another kernel writes the data.
DEVICE void prefetch_box(const TensorMap& map, int3 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z) : "memory");
}
#endif

// Draws a range into the L2 cache. Only Hopper has an instruction that makes this worth while.
DEVICE void prefetch_range(const void* start, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(u64(start) & ~15ull), "r"(bytes) : "memory");
#endif
}

// Bytes that a later kernel will read, and that many warps draw into the L2 cache.
struct Upcoming {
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

// Writes zeros, and reads nothing, where `inside` is false. WHOLE_LINE draws the neighbouring bytes into L2 too.
template <bool WHOLE_LINE = true>
DEVICE void copy_16_bytes(u32 destination, const u8* source, int offset, bool inside) {
#define COPY(hint)                                                  \
  asm volatile("cp.async.cg.shared.global" hint " [%0], [%1], 16, %2;" \
               ::"r"(destination), "l"(source + (inside ? offset : 0)), "r"(inside ? 16 : 0) : "memory")
  if constexpr (WHOLE_LINE) COPY(".L2::128B");
  else COPY("");
#undef COPY
}

DEVICE void copy_4_bytes(u32 destination, const u8* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

// Arrives once this thread's earlier copies have landed.
DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A thread's copies in groups. The wait returns once all but the LEFT latest groups have landed.
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}
