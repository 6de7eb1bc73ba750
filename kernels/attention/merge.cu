// Merges finished attention results over separate tokens into the result over all of them.
//
// Shapes: outputs[split][query][column] of Traits::Element, and lses[split][query].
// Grid: a thread for each four columns of a query, with whole warps for each query. No barriers.
#pragma once
#include "attention/merge.cuh"
#include "attention/output.cuh"

namespace metrale::attention {

template <class Element> struct MergeParams {
  const Element* outputs;
  const float* lses;
  i64 queries;
  int splits;
  Output output;
};

template <class Traits> __global__ void merge_outputs(const MergeParams<typename Traits::Element> params) {
  pdl_launch_dependents();
  const MergeTask<1> task(thread_in_grid(), params.output.columns);
  pdl_wait();
  if (task.query >= params.queries) return;

  const Partial whole = merge_partials<1>(params.splits, [&](int split) {
    const i64 row = split * params.queries + task.query;
    const int columns = params.output.columns;
    Partial partial = {{params.lses[row] * LOG2_E, 1.f}};
#pragma unroll
    for (int i = 0; i < Partial::COLUMNS; ++i)
      partial.sums.at[i] = to_float(params.outputs[row * columns + min(task.column + i, columns - 1)]);
    // Other libraries leave NaN in an empty result.
    return params.lses[row] == MASKED ? Partial{} : partial;
  });
  params.output.write(task.query, task.column, whole);
}

}  // namespace metrale::attention
