// How decode attention's warps share steps, the runs of tokens that a KV format's Reader loads at once.
#pragma once
#include "ptx/barrier.cuh"

namespace metrale::attention {

struct Steps { int first, end, stride; };

// A worker is the C::KV_WARPS warps of a block that do one work item together. This warp has that rank among them.
template <class C> struct Worker {
  int index, rank;

  DEVICE void sync() const {
    C::KV_WARPS == 1 ? __syncwarp() : named_barrier_sync(C::WORKERS == 1 ? 1 : 1 + index, C::KV_WARPS * WARP);
  }
  DEVICE Steps share_of(Steps all) const { return {all.first + rank * all.stride, all.end, C::KV_WARPS * all.stride}; }
};

// The tensor core's column for each of a lane's queries, of which it has two in each set of eight.
DEVICE int column_of(int query, int lane = lane_id()) { return query / 2 * 8 + lane % 4 * 2 + query % 2; }

}  // namespace metrale::attention
