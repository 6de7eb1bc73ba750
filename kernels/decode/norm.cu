// RMSNorm, with a block of NORM_SHARES warps for each row of NORM_COLUMNS values.
#include "decode/norm.cuh"

extern "C" __global__ void __launch_bounds__(NORM_SHARES * WARP)
    rms_norm(ELEMENT* y, const ELEMENT* x, const WEIGHT* weights, float eps) {
  using Norm = RowNorm<ELEMENT, WEIGHT, NORM_COLUMNS, NORM_SHARES, NORM_SHARES>;
  __shared__ Norm::Squares squares;
  let_next_kernel_start();
  Norm norm(threadIdx.x / WARP % NORM_SHARES);
  norm.prefetch_gains(weights);
  wait_for_earlier_kernels();
  norm.load_values(x + i64(blockIdx.x) * NORM_COLUMNS);
  norm.load_gains(weights);
  norm.add_squares(squares);
  __syncthreads();
  norm.store(y + i64(blockIdx.x) * NORM_COLUMNS, squares, eps);
}
