// Joins finished attention results, outputs[part][query][column] and lses[part][query], into that of all their tokens.
// ELEMENT is the outputs' type.
#include "attention/parts.cuh"

extern "C" __global__ void merge(const ELEMENT* outputs, const float* lses, i64 queries, int parts, Results results) {
  let_next_kernel_start();
  const Share<1> share(results.columns);
  wait_for_earlier_kernels();
  if (share.query >= queries) return;

  const Quad whole = join_parts<1>(parts, [&](int part) {
    const i64 row = part * queries + share.query;
    Quad quad = {{lses[row] * LOG2_E, 1.f}};
#pragma unroll
    for (int i = 0; i < Quad::COLUMNS; ++i)
      quad.sums.at[i] = to_float(outputs[row * results.columns + min(share.column + i, results.columns - 1)]);
    // Other libraries leave NaN in an empty result.
    return lses[row] == MASKED ? Quad{} : quad;
  });
  results.write(share.query, share.column, whole);
}
