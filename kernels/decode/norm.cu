// RMSNorm.
//
// Shapes: x and y [rows][Traits::COLUMNS] of Traits::Element, and weights [COLUMNS] of Traits::Weight.
// Grid: a block of Traits::WARPS warps for each row. One barrier, between the warps' sums of squares and their total.
#pragma once
#include "decode/norm.cuh"
#include "ptx/pdl.cuh"

namespace metrale::decode {

template <class Traits> struct NormParams {
  typename Traits::Element* y;
  const typename Traits::Element* x;
  const typename Traits::Weight* weights;
  float eps;
};

template <class Traits>
__global__ void __launch_bounds__(Traits::WARPS * WARP) rms_norm(const NormParams<Traits> params) {
  constexpr int WARPS = Traits::WARPS;
  using Norm = RowNorm<typename Traits::Element, typename Traits::Weight, Traits::COLUMNS, WARPS, WARPS>;
  __shared__ typename Norm::Squares squares;
  pdl_launch_dependents();
  Norm norm(threadIdx.x / WARP % WARPS);
  norm.prefetch_gains(params.weights);
  pdl_wait();
  norm.load_values(params.x + i64(blockIdx.x) * Traits::COLUMNS);
  norm.load_gains(params.weights);
  norm.add_squares(squares);
  __syncthreads();
  norm.store(params.y + i64(blockIdx.x) * Traits::COLUMNS, squares, params.eps);
}

}  // namespace metrale::decode
