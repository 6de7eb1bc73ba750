// Brings the slots of each expert together, and takes their results apart again.
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "moe/quads.cuh"
#include "moe/routing.cuh"

constexpr int AT_ONCE = 8;  // loads that a thread starts together

struct BlockSums { int before, total; };

// Of the values of all threads before this one, and of all threads.
DEVICE BlockSums sum_over_block(int value) {
  __shared__ int of_warp[WARP];
  int through_lane = value;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, through_lane, distance);
    if (lane_id() >= distance) through_lane += earlier;
  }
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
DEVICE void group_slots(const ExpertIds& ids, const GroupList& list) {
  extern __shared__ int counts[];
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

// A stable sort by expert. Block e counts the slots of lower experts and then places its own, so
// no block waits for another. One more places the slots that have no expert and, if there is a list,
// a last one fills it.
extern "C" __global__ void __launch_bounds__(1024, 1)
    sort_slots(const ExpertIds ids, int* offsets, int* token_ids, int* rows, const GroupList list) {
  const u32 expert = blockIdx.x, warps = blockDim.x / WARP;
  const int span = ceil_div(ids.slots, warps * WARP) * WARP;
  const int first = warp_id() * span + lane_id(), end = min(first - lane_id() + span, ids.slots);
  const auto key_of = [&](int slot) { return min(u32(ids.expert_of(slot)), ids.experts) | -u32(slot >= end); };
  pdl_wait();
  pdl_launch_dependents();
  if (expert > ids.experts) return group_slots(ids, list);

  int lower = 0, own = 0;
  for (int step = 0; step < span; step += AT_ONCE * WARP)
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const u32 key = key_of(first + step + i * WARP);
      lower += key < expert, own += key == expert;
    }
  const int offset = sum_over_block(lower).total;
  if (threadIdx.x == 0) offsets[expert] = offset;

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
      if (is_own[i]) token_ids[place] = slot / ids.top_k, rows[slot] = place;
      row += __popc(lanes);
    }
  }
}

// One block lists the groups. If the offsets decrease or leave [0, rows], it lists none and fills the results,
// which have `quads` quads each, with NaN.
extern "C" __global__ void make_groups(const Indices offsets, const GroupList list, int experts, int rows,
                                       uint2* gates, uint2* ups, i64 quads) {
  const auto offset = [&](int expert) { return offsets[min(expert, experts)]; };
  pdl_wait();
  pdl_launch_dependents();
  bool is_bad = offset(0) < 0 || offset(experts) > rows;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) is_bad |= offset(expert + 1) < offset(expert);
  is_bad = __syncthreads_or(is_bad);
  list.fill(is_bad ? 0 : experts, [&](int expert) {
    return int2{int(offset(expert)), int(offset(expert + 1) - offset(expert))};
  });
  for (i64 quad = threadIdx.x; is_bad && quad < quads; quad += blockDim.x) gates[quad] = ups[quad] = {~0u, ~0u};
}

// y[token] = the sum over its slots of weight * result, in order. A thread takes one quad of one token.
// A slot's result lies at its sorted row or, without `rows`, at the slot itself.
// The kernel before must have waited for the routing.
extern "C" __global__ void weighted_sum(const float4* results, uint2* y, const ExpertIds ids, const float* weights,
                                        const int* rows, int quads) {
  const int quad = blockIdx.y * blockDim.x + threadIdx.x, first_slot = blockIdx.x * ids.top_k;
  if (quad >= quads) return;

  Quad total = {};
  for (int first = 0; first < ids.top_k; first += AT_ONCE) {
    int row[AT_ONCE];
    float weight[AT_ONCE];
    Quad result[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int slot = first_slot + min(first + i, ids.top_k - 1), place = rows ? rows[slot] : slot;
      row[i] = (ids.expert_of(slot) >= 0) & (first + i < ids.top_k) ? place : -1;
      weight[i] = weights[slot];
    }
    pdl_wait();
    pdl_launch_dependents();  // only now, when the down projection has left the SMs to it
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (row[i] >= 0) reinterpret_cast<float4&>(result[i]) = __ldcs(results + i64(row[i]) * quads + quad);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (row[i] >= 0) total.at[j] = fmaf(weight[i], result[i].at[j], total.at[j]);
  }
  y[i64(blockIdx.x) * quads + quad] = round_quad<ELEMENT>(total);
}
