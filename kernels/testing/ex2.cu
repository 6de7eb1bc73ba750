// The hardware's 2^x of each of some floats, to show whether this card's is the one that the twins repeat.
//
// Shapes: x and y are float32 [count].
// Grid: a thread for each. No barriers.
#pragma once
#include "common/exponential.cuh"

namespace metrale::testing {

struct Ex2Params {
  const float* x;
  float* y;
  int count;
};

template <class Traits> __global__ void __launch_bounds__(Traits::THREADS) ex2_values(const Ex2Params params) {
  const int index = blockIdx.x * Traits::THREADS + threadIdx.x;
  if (index < params.count) params.y[index] = ex2(params.x[index]);
}

}  // namespace metrale::testing
