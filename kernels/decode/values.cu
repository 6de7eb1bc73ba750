// The stages that need a thread for each value of their result, y[rows][columns].
#include "common/pipeline.cuh"
#include "gemm/endings.cuh"

template <class ValueAt> DEVICE void fill(ELEMENT* y, int columns, ValueAt value_at) {
  let_next_kernel_start();
  const u32 blocks = ceil_div(columns, blockDim.x), column = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const i64 row = blockIdx.x / blocks;
  wait_for_earlier_kernels();
  if (column < columns) y[row * columns + column] = value_at(row, column);
}

extern "C" __global__ void add(ELEMENT* y, int columns, const ELEMENT* x, const ELEMENT* residual, float factor) {
  fill(y, columns, [&](i64 row, u32 column) {
    return added(x[row * columns + column], factor, residual[row * columns + column]);
  });
}

// A row of x has `run` gates, then their ups, and so on.
extern "C" __global__ void gate(ELEMENT* y, int columns, const ELEMENT* x, u32 run) {
  fill(y, columns, [&](i64 row, u32 column) {
    const ELEMENT* const own = x + 2 * row * columns + column / run * run + column;
    return gated(own[0], own[run]);
  });
}

extern "C" __global__ void
    embed(ELEMENT* y, int columns, const ELEMENT* table, const int* ids, u32 vocabulary, float factor) {
  fill(y, columns, [&](i64 row, u32 column) {
    const u32 id = ids[row];
    return round_to<ELEMENT>(id < vocabulary ? to_float(table[i64(id) * columns + column]) * factor : 0.f);
  });
}
