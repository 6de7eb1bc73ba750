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

  // Narrows the requests down, 32 ranges at a time, to the one at point_of(the line's length). Returns its number, or
  // that of the requests if the point is past the end.
  template <class Load, class CostOf, class PointOf>
  DEVICE int find(int requests, Load load, CostOf cost_of, PointOf point_of) {
    u64 point = ~0ull;
    at = 0;
#pragma unroll 1
    for (int first = 0, stride = ceil_div(requests, WARP);; stride = ceil_div(stride, WARP)) {
      u64 cost = 0;
      first_own = first;
#pragma unroll 4
      for (int i = 0; i < stride; ++i) cost += cost_of(own = load(first + lane_id() * stride + i));
      const u64 through = at + inclusive_scan(cost);
      if (point == ~0ull) point = point_of(__shfl_sync(ALL_LANES, through, WARP - 1));
      const int lane = __popc(__ballot_sync(ALL_LANES, through <= point));
      if (lane == WARP) return requests;
      at = __shfl_sync(ALL_LANES, through - cost, lane), first += lane * stride;
      if (stride == 1) return first;
    }
  }

  // The one that was found, or any later one in turn.
  template <class Load> DEVICE kv::Request request(int number, Load load) {
    if (number - first_own >= WARP) own = load((first_own = number) + lane_id());
    return own.of_lane(number - first_own);
  }
};

}  // namespace metrale::attention
