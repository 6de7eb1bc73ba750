// The partials that the attention kernels leave in global memory, for merge_partials.cu.
#pragma once
#include "attention/softmax.cuh"
#include "common/divisor.cuh"

namespace metrale::attention {

// In a query's first partial, `count` more follow from number `next` on.
struct alignas(16) PartialHeader {
  static constexpr u32 WRITTEN = ~0u;  // as the count: the output is written already
  SoftmaxState state;
  u32 next, count;
};

template <int WIDTH> struct StoredPartial {
  PartialHeader header;
  float sums[WIDTH];
};

// Each query has one for its first chains and, in a format with a ring, one for its exact tokens. If other blocks took
// some of its chains, these are in an area with room for `area_size`. Each query has an area of its own, or, if that
// would take more memory, each block has one for every row of a query tile.
struct Partials {
  void* stored;
  u32 queries, first_area, area_size, areas_are_by_query;
  FastDivisor splits;  // of each unit in split-KV, or zeros

  template <int WIDTH> DEVICE auto& at(u32 number) const { return static_cast<StoredPartial<WIDTH>*>(stored)[number]; }
  DEVICE u32 of_exact(u32 query) const { return queries + query; }
  DEVICE u32 of_chain(u32 area, int chain) const { return first_area + area * area_size + chain; }
};

DEVICE int chains_of_split(FastDivisor splits, int chains) {
  return splits.quotient(max(chains, 1) + splits.value - 1);
}

}  // namespace metrale::attention
