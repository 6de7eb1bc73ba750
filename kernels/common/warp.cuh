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

// Over all lanes, in pieces whose sums fit the hardware's 32-bit reduction.
DEVICE u64 warp_sum(u64 value) {
  const auto piece = [&](int bit) { return u64(__reduce_add_sync(ALL_LANES, u32(value >> bit) % (1 << 22))) << bit; };
  return piece(0) + piece(22) + piece(44);
}

// Of values that are not NaN.
template <int FIRST, int LAST> DEVICE float max_across(float value) {
  if constexpr (FIRST == 1 && LAST == WARP / 2) {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };  // as integers are; its own inverse
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(value)))));
  }
#pragma unroll
  for (int bit = FIRST; bit <= LAST; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// The Hadamard transform, unnormalised, of each run of LANES lanes.
template <int LANES> DEVICE float hadamard_across(float value) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2)
    value = fmaf(value, lane_id() & bit ? -1.f : 1.f, __shfl_xor_sync(ALL_LANES, value, bit));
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
