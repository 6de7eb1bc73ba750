// Rotates queries [count][WIDTH] of Traits::Format, in float32: as QJL's codes are, then as its signs are. It also sums
// the second result. Grid: a warp for each query. No barriers.
#pragma once
#include "formats/kv/qjl.cuh"

namespace metrale::turboquant {

template <class F> struct RotateParams {
  const typename F::Element* queries;
  i64 count;
  float *rotated, *twice, *sums;
  u32 sign_bits[2][8];
};

template <class Traits>
__global__ void __launch_bounds__(4 * WARP)
    rotate_qjl_queries(const __grid_constant__ RotateParams<typename Traits::Format> params) {
  using F = typename Traits::Format;
  const i64 query = thread_in_grid() / WARP;
  if (query >= params.count) return;
  const auto given = Spread<F::WIDTH>::load(params.queries + query * F::WIDTH);
  const auto first = given.flipped(params.sign_bits[0]).hadamard() * F::NORMALISER;
  const auto second = first.flipped(params.sign_bits[1]).hadamard() * F::NORMALISER;
#pragma unroll
  for (int i = 0; i < F::WIDTH / WARP; ++i) {
    params.rotated[query * F::WIDTH + i * WARP + lane_id()] = first.at[i];
    params.twice[query * F::WIDTH + i * WARP + lane_id()] = second.at[i];
  }
  const float sum = second.sum();
  if (lane_id() == 0) params.sums[query] = sum;
}

}  // namespace metrale::turboquant
