// How the kernels learn which rows belong to which expert. A slot is one of a token's top-k choices.
#pragma once
#include "common/types.cuh"

DEVICE u32 lower_lanes() { return (1u << lane_id()) - 1; }

// An array of int32 or int64. What is read from it is never trusted.
struct Indices {
  const void* data;
  int is_64_bit;

  DEVICE i64 operator[](i64 i) const {
    return is_64_bit ? static_cast<const i64*>(data)[i] : static_cast<const int*>(data)[i];
  }

  // The entry less `first`, or -1 unless that is below `count`. Without a branch, many loads overlap.
  DEVICE int within(u32 i, u32 first, u32 count) const {
    const u32* words = static_cast<const u32*>(data) + (u64(i) << is_64_bit);
    const u32 offset = words[0] - first, high = words[is_64_bit] * is_64_bit;
    return offset < count && !high ? offset : -1;
  }
};

struct ExpertIds {
  Indices ids;  // [token][top_k]
  int slots, top_k, first_id, experts;

  // The local expert of a slot, or -1 if it has none here.
  DEVICE int expert_of(int slot) const {
    const int expert = ids.within(min(slot, slots - 1), first_id, experts);
    return slot < slots ? expert : -1;
  }
};

// Neighbouring sorted rows of one expert, as many as a block takes at once.
// A list of groups ends with groups of no rows.
struct alignas(16) Group { int expert, first_row, rows; };
