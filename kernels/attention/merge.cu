// Merges finished attention results over separate tokens into the result over all of them.
//
// Shapes: outputs[part][query][column] of Traits::Element, and lses[part][query].
// Grid: a thread for each four columns of a query. No barriers.
#pragma once
#include "attention/output.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention {

template <class Element> struct MergeParams {
  const Element* outputs;
  const float* lses;
  i64 queries;
  int parts;
  Output output;
};

template <class Traits> __global__ void merge_outputs(const MergeParams<typename Traits::Element> params) {
  pdl_launch_dependents();
  const int columns = params.output.columns, vectors = ceil_div(columns, VECTOR_COLUMNS);
  const i64 query = thread_in_grid() / vectors;
  const int column = (thread_in_grid() - query * vectors) * VECTOR_COLUMNS;
  pdl_wait();
  if (query >= params.queries) return;

  Partial<VECTOR_COLUMNS> whole;
#pragma unroll 4
  for (int part = 0; part < params.parts; ++part) {
    const i64 row = part * params.queries + query;
    Partial<VECTOR_COLUMNS> partial = {{params.lses[row] * LOG2_E, 1.f}};
#pragma unroll
    for (int i = 0; i < VECTOR_COLUMNS; ++i)
      partial.sums[i] = to_float(params.outputs[row * columns + min(column + i, columns - 1)]);
    // Other libraries leave NaN in an empty result.
    whole.merge(params.lses[row] == MASKED ? Partial<VECTOR_COLUMNS>{} : partial);
  }
  const float inverse = whole.state.inverse_sum();
  Columns values;
#pragma unroll
  for (int i = 0; i < VECTOR_COLUMNS; ++i) values.at[i] = normalized(whole.sums[i], inverse);
  params.output.write_sums(query, column, values);
  if (column == 0) params.output.write_lse(query, whole.state);
}

}  // namespace metrale::attention
