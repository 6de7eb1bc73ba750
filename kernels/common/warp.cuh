// Reductions and scans across a warp.
#pragma once
#include "common/types.cuh"

namespace metrale {

// Over the lanes whose numbers differ only in the bits from FIRST to LAST, lowest bit first.
template <int FIRST, int LAST, class Number> DEVICE Number sum_across(Number value) {
#pragma unroll
  for (int bit = FIRST; bit <= LAST; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// Ignores NaN.
template <int FIRST, int LAST> DEVICE float max_across(float value) {
#pragma unroll
  for (int bit = FIRST; bit <= LAST; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// The Hadamard transform, unnormalised, of each run of LANES lanes.
template <int LANES> DEVICE float hadamard_across(float value) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2)
    value = __shfl_xor_sync(ALL_LANES, value, bit) + (lane_id() & bit ? -value : value);
  return value;
}

// The sum over the lanes up to and with this one.
template <class Int> DEVICE Int inclusive_scan(Int value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const Int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

}  // namespace metrale
