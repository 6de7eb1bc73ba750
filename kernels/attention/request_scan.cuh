// A prefix sum of the costs of a batch's requests. It lays them end to end, and finds the one at a point of that line.
#pragma once
#include "common/warp.cuh"
#include "kv/batch.cuh"

namespace metrale::attention {

// A whole warp uses it. load(number) gives a request, which costs nothing if it is past the last.
struct RequestScan {
  kv::Request own;  // lane i has request `first_own` + i
  int first_own;
  u64 at;  // where the request that was found starts

  // Lane i gets the cost of the i-th range of 32^level requests. Every block reads the same few cache lines, so
  // neighbouring lanes must load neighbouring requests.
  template <int AHEAD, class CostAt> static DEVICE u64 cost_of_range(int first, int end, int level, CostAt cost_at) {
    u64 cost = 0;
#pragma unroll 1
    for (int run = 0; first + run * WARP < end; run += AHEAD) {
      u64 costs[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) costs[i] = cost_at(first + (run + i) * WARP + lane_id());
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        if (const u64 sum = warp_sum(costs[i]); lane_id() == run + i >> 5 * (level - 1)) cost += sum;
    }
    return cost;
  }

  // Narrows the requests down, 32 ranges at a time, to the one at point_of(the line's length). Returns its number, or
  // that of the requests if the point is past the end. AHEAD loads are in flight at once.
  template <int AHEAD, class Load, class CostOf, class PointOf>
  DEVICE int find(int requests, Load load, CostOf cost_of, PointOf point_of) {
    const auto cost_at = [&](int number) { return u64(cost_of(load(number))); };
    u64 point = ~0ull;
    at = 0;
#pragma unroll 1
    for (int first = 0, level = (31 - __clz(requests - 1 | 1)) / 5;; --level) {
      const int end = min(first + (WARP << 5 * level), requests);
      const u64 cost = level ? cost_of_range<AHEAD>(first, end, level, cost_at)
                             : cost_of(own = load((first_own = first) + lane_id()));
      const u64 through = at + inclusive_scan(cost);
      if (point == ~0ull) point = point_of(__shfl_sync(ALL_LANES, through, WARP - 1));
      const int lane = __popc(__ballot_sync(ALL_LANES, through <= point));
      if (lane == WARP) return requests;
      at = __shfl_sync(ALL_LANES, through - cost, lane), first += lane << 5 * level;
      if (!level) return first;
    }
  }

  // The one that was found, or any later one in turn.
  template <class Load> DEVICE kv::Request request(int number, Load load) {
    if (number - first_own >= WARP) own = load((first_own = number) + lane_id());
    return own.of_lane(number - first_own);
  }
};

}  // namespace metrale::attention
