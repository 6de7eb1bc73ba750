// How the kernels learn which rows belong to which expert. A slot is one of a token's top-k choices.
#pragma once
#include "common/types.cuh"

// An array of int32 or int64. What is read from it is never trusted.
struct Indices {
  const void* data;
  int is_64_bit;

  DEVICE i64 operator[](i64 i) const {
    return is_64_bit ? static_cast<const i64*>(data)[i] : static_cast<const int*>(data)[i];
  }

  // The entry less `first`, or -1 unless that is below `count`.
  DEVICE int within(i64 i, int first, int count) const {
    const u64 offset = u64((*this)[i]) - u64(i64(first));
    return offset < u64(count) ? int(offset) : -1;
  }
};

struct ExpertIds {
  Indices ids;  // [token][top_k]
  int slots, top_k, first_id, experts;

  // The local expert of a slot, or -1 if it has none here.
  DEVICE int expert_of(int slot) const { return slot < slots ? ids.within(slot, first_id, experts) : -1; }
};

// Neighbouring sorted rows of one expert, as many as a block takes at once.
// A list of groups ends with groups of no rows.
struct alignas(16) Group { int expert, first_row, rows; };
