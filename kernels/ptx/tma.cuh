// Hopper's tensor memory accelerator (TMA), which loads tiles from global to shared memory.
#pragma once
#include "ptx/barrier.cuh"

namespace metrale {

// Matrices move in chunks of 64 columns: 128 bytes of a row of 16-bit values. The TMA's 128-byte
// swizzle permutes a chunk's 16-byte pieces, so that eight rows share no bank.
constexpr int CHUNK_BYTES = 128;
DEVICE u32 swizzled_offset(int row, int piece) { return row * CHUNK_BYTES + (piece ^ row % 8) * 16; }

// CUDA's CUtensorMap: a matrix in global memory, and the tile that one load takes.
// The dimensions are (column, row, plane). What lies outside the matrix arrives as zeros.
struct alignas(64) TmaDescriptor { u8 opaque[128]; };

#if HOPPER
#define TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TMA_OPERANDS \
  "r"(destination), "l"(&descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&full))

// Data that is read once should leave the L2 cache first, rather than push out what is reused.
// Any cache hint slows loads that many blocks make of the same data, so those carry none.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void tma_load(u32 destination, const TmaDescriptor& descriptor, int3 at, Mbarrier& full,
                     bool read_once = false) {
  if (read_once)
    asm volatile(TMA_LOAD(3) ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::TMA_OPERANDS, "l"(evict_first()) : "memory");
  else asm volatile(TMA_LOAD(3) " [%0], [%1, {%2, %3, %4}], [%5];" ::TMA_OPERANDS : "memory");
}

// From an array with a fourth dimension.
DEVICE void tma_load(u32 destination, const TmaDescriptor& descriptor, int4 at, Mbarrier& full, bool read_once) {
  if (read_once)
    asm volatile(TMA_LOAD(4) ".L2::cache_hint [%0], [%1, {%2, %3, %4, %6}], [%5], %7;"
                 ::TMA_OPERANDS, "r"(at.w), "l"(evict_first()) : "memory");
  else asm volatile(TMA_LOAD(4) " [%0], [%1, {%2, %3, %4, %6}], [%5];" ::TMA_OPERANDS, "r"(at.w) : "memory");
}

// Neighbouring bytes, in whole and aligned pieces of 16.
DEVICE void bulk_load(u32 destination, const void* source, u32 bytes, Mbarrier& full, bool read_once) {
#define BULK_LOAD "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BULK_OPERANDS "r"(destination), "l"(source), "r"(bytes), "r"(shared_address(&full))
  if (read_once)
    asm volatile(BULK_LOAD ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::BULK_OPERANDS, "l"(evict_first()) : "memory");
  else asm volatile(BULK_LOAD " [%0], [%1], %2, [%3];" ::BULK_OPERANDS : "memory");
}

// A load to that place and barrier in each block of the cluster whose bit is set.
DEVICE void tma_load_multicast(u32 destination, const TmaDescriptor& descriptor, int3 at, Mbarrier& full, u16 blocks) {
  asm volatile(TMA_LOAD(3) ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::TMA_OPERANDS, "h"(blocks) : "memory");
}

DEVICE void tma_prefetch_descriptor(const TmaDescriptor& descriptor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&descriptor) : "memory");
}

// Into the L2 cache, which is safe even while another kernel writes the data.
DEVICE void tma_prefetch(const TmaDescriptor& descriptor, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&descriptor), "r"(at.x), "r"(at.y), "r"(at.z) : "memory");
}

DEVICE void tma_prefetch(const TmaDescriptor& descriptor, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w) : "memory");
}
#endif

}  // namespace metrale
