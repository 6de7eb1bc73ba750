// Brings the slots (the tokens' top-k choices) of each expert together, and takes their results apart again.
// Traits::Index is the type of the caller's ids or offsets. A fragment is four neighbouring results.
// Each kernel states its shapes and grid; the only barriers are those of a whole block.
#pragma once
#include "common/warp.cuh"
#include "moe/epilogue.cuh"
#include "moe/routing.cuh"
#include "ptx/pdl.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::moe {

constexpr int AT_ONCE = 8;  // loads that a thread starts together

struct BlockSums { int before, total; };

// Of the values of all threads before this one, and of all threads.
DEVICE BlockSums sum_over_block(int value) {
  __shared__ int of_warp[WARP];
  const int through_lane = inclusive_scan(value);
  __syncthreads();
  if (lane_id() == WARP - 1) of_warp[threadIdx.x / WARP] = through_lane;
  __syncthreads();
  const int other = lane_id() < blockDim.x / WARP ? of_warp[lane_id()] : 0;
  return {through_lane - value + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / WARP ? other : 0),
          __reduce_add_sync(ALL_LANES, other)};
}

// Cuts each expert's rows into even groups of at most `most` rows, in multiples of `granule` that wgmma has.
// Large groups come first, so that blocks which take them in turn end together.
struct GroupList {
  Group* groups;
  int capacity, most, granule;

  // All threads call rows_of(expert) together, for rising experts. It gives the first row and the count.
  template <class RowsOf> DEVICE void fill(int experts, RowsOf rows_of) const {
    int made = 0;
    for (int first_expert = 0; first_expert < experts; first_expert += blockDim.x) {
      const int expert = first_expert + threadIdx.x;
      const auto [first, count] = rows_of(expert);
      int size = count ? ceil_div(ceil_div(count, ceil_div(count, most)), granule) * granule : 1;
      if (count && size < most && !is_wgmma_width(size)) size += granule;
      for (int listed_size = most; listed_size > 0; listed_size -= granule) {
        const int own = size == listed_size ? count : 0;
        const BlockSums sums = sum_over_block(ceil_div(own, size));
        for (int done = 0, index = made + sums.before; done < own && u32(index) < capacity; done += size, index++)
          groups[index] = {expert, first + done, min(size, own - done)};
        made = min(u32(made + sums.total), capacity);
      }
    }
    for (int index = made + threadIdx.x; index < capacity; index += blockDim.x) groups[index] = {};
  }
};

// The groups of the sorted slots, which need only each expert's count.
template <class Int> DEVICE void group_slots(const ExpertIds<Int>& ids, const GroupList& list, int* counts) {
  for (int expert = threadIdx.x; expert < ids.experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  for (int first = threadIdx.x; first < ids.slots; first += AT_ONCE * blockDim.x) {
    int experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) experts[i] = ids.expert_of(first + i * blockDim.x);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (experts[i] >= 0) atomicAdd(&counts[experts[i]], 1);
  }
  __syncthreads();
  int placed = 0;
  list.fill(ids.experts, [&](int expert) {
    const int count = expert < ids.experts ? counts[expert] : 0;
    const BlockSums sums = sum_over_block(count);
    placed += sums.total;
    return int2{placed - sums.total + sums.before, count};
  });
}

template <class Int> struct SortParams {
  ExpertIds<Int> ids;
  int *offsets, *token_ids, *rows;  // [experts + 1], each sorted row's token, and each slot's sorted row
  GroupList list;
};

// A stable sort by expert. Block e counts the slots of lower experts and then places its own, so no block waits for
// another. One more places the slots that have no expert and, if there is a list, a last one fills it.
template <class Traits>
__global__ void __launch_bounds__(1024, 1) sort_slots(const SortParams<typename Traits::Index> params) {
  extern __shared__ int counts[];  // [experts]
  const auto& ids = params.ids;
  const u32 expert = blockIdx.x, warps = blockDim.x / WARP;
  const int span = ceil_div(ids.slots, warps * WARP) * WARP;
  const int first = warp_id() * span + lane_id(), end = min(first - lane_id() + span, ids.slots);
  const auto key_of = [&](int slot) { return min(u32(ids.expert_of(slot)), ids.experts) | -u32(slot >= end); };
  pdl_wait();
  pdl_launch_dependents();
  if (expert > ids.experts) return group_slots(ids, params.list, counts);

  int lower = 0, own = 0;
  for (int step = 0; step < span; step += AT_ONCE * WARP)
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 key = key_of(first + step + i * WARP);
      lower += key < expert, own += key == expert;
    }
  const int offset = sum_over_block(lower).total;
  if (threadIdx.x == 0) params.offsets[expert] = offset;

  int row = offset + uniform(sum_over_block(own).before);
  if (!__any_sync(ALL_LANES, own)) return;
  for (int step = 0; step < span; step += AT_ONCE * WARP) {
    bool is_own[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) is_own[i] = key_of(first + step + i * WARP) == expert;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 lanes = __ballot_sync(ALL_LANES, is_own[i]), slot = first + step + i * WARP;
      const int place = row + __popc(lanes & lower_lanes());
      if (is_own[i]) params.token_ids[place] = slot / ids.top_k(), params.rows[slot] = place;
      row += __popc(lanes);
    }
  }
}

template <class Int> struct GroupParams {
  IndexArray<const Int> offsets;  // [experts + 1]
  GroupList list;
  int experts, rows;
  uint2 *gates, *ups;  // the results, each [fragments]
  i64 fragments;
};

// One block lists the groups. If the offsets decrease or leave [0, rows], it lists none and fills the results with NaN.
template <class Traits> __global__ void list_groups(const GroupParams<typename Traits::Index> params) {
  const int experts = params.experts;
  const auto offset = [&](int expert) { return i64(params.offsets[min(expert, experts)]); };
  pdl_wait();
  pdl_launch_dependents();
  bool is_bad = offset(0) < 0 || offset(experts) > params.rows;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) is_bad |= offset(expert + 1) < offset(expert);
  is_bad = __syncthreads_or(is_bad);
  params.list.fill(is_bad ? 0 : experts, [&](int expert) {
    return int2{int(offset(expert)), int(offset(expert + 1) - offset(expert))};
  });
  for (i64 fragment = threadIdx.x; is_bad && fragment < params.fragments; fragment += blockDim.x)
    params.gates[fragment] = params.ups[fragment] = {~0u, ~0u};
}

template <class Int> struct SumParams {
  const float4* results;  // [slots][fragments]
  uint2* y;               // [tokens][fragments], of Traits::Element
  ExpertIds<Int> ids;
  const float* weights;  // [slots]
  const int* rows;       // where each slot's result lies; if null, at the slot itself
  int fragments;
};

// y[token] = the sum over its slots of weight * result, in order. Adding them within a cluster of the down projection
// takes as long, so this serves every number of tokens. The kernel before must have waited for the routing.
// Grid: (token, 128 fragments), with a thread for each.
template <class Traits>
__global__ void __launch_bounds__(128) sum_slots(const SumParams<typename Traits::Index> params) {
  const auto& ids = params.ids;
  const int fragments = params.fragments;
  const int fragment = blockIdx.y * blockDim.x + threadIdx.x, first_slot = blockIdx.x * ids.top_k();
  if (fragment >= fragments) return;

  Fragment total = {};
  for (int first = 0; first < ids.top_k(); first += AT_ONCE) {
    int row[AT_ONCE];
    float weight[AT_ONCE];
    Fragment result[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int slot = first_slot + min(first + i, ids.top_k() - 1), place = params.rows ? params.rows[slot] : slot;
      row[i] = (ids.expert_of(slot) >= 0) & (first + i < ids.top_k()) ? place : -1;
      weight[i] = params.weights[slot];
    }
    pdl_wait();
    pdl_launch_dependents();  // only now, when the down projection has left the SMs to it
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (row[i] >= 0)
        reinterpret_cast<float4&>(result[i]) = __ldcs(params.results + i64(row[i]) * fragments + fragment);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (row[i] >= 0) total.at[j] = fmaf(weight[i], result[i].at[j], total.at[j]);
  }
  params.y[i64(blockIdx.x) * fragments + fragment] = round_fragment<typename Traits::Element>(total);
}

}  // namespace metrale::moe
