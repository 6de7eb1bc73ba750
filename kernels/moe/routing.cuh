// How the kernels learn which rows belong to which expert. A slot is one of a token's top-k choices.
#pragma once
#include "common/index_array.cuh"

namespace metrale::moe {

DEVICE u32 lower_lanes() { return (1u << lane_id()) - 1; }

template <class Int> struct ExpertIds {
  IndexArray<const Int> ids;  // [token][top_k]
  int slots, first_id, experts;

  DEVICE int top_k() const { return ids.columns; }

  // The local expert of a slot, or -1 if it has none here.
  DEVICE int expert_of(int slot) const {
    const int expert = ids.within(min(slot, slots - 1), first_id, experts);
    return slot < slots ? expert : -1;
  }
};

// Neighbouring sorted rows of one expert, as many as a block takes at once.
// A list of groups ends with groups of no rows.
struct alignas(16) Group { int expert, first_row, rows; };

}  // namespace metrale::moe
