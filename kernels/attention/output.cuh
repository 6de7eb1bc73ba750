// Normalises a query's sums, and stores them with their log-sum-exp.
#pragma once
#include "attention/softmax.cuh"

namespace metrale::attention {

template <class Float>
DEVICE void store_columns(void* outputs, int columns, i64 query, int column, const Columns& values) {
  struct alignas(VECTOR_COLUMNS * sizeof(Float)) Rounded { Float at[VECTOR_COLUMNS]; } rounded;
  Float* const first = static_cast<Float*>(outputs) + query * columns + column;
#pragma unroll
  for (int i = 0; i < VECTOR_COLUMNS; ++i) rounded.at[i] = round_to<Float>(values.at[i]);
  if (columns % VECTOR_COLUMNS == 0) {
    *reinterpret_cast<Rounded*>(first) = rounded;
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR_COLUMNS; ++i)
      if (column + i < columns) first[i] = rounded.at[i];
  }
}

enum FloatType { BF16_TYPE, F16_TYPE, F32_TYPE };

// outputs[query][columns], and the log-sum-exp of each query unless `lses` is null.
struct Output {
  void* outputs;
  float* lses;
  int columns;
  FloatType type;

  DEVICE void write_sums(i64 query, int column, const Columns& values) const {
    if (type == BF16_TYPE) store_columns<BF16>(outputs, columns, query, column, values);
    else if (type == F16_TYPE) store_columns<F16>(outputs, columns, query, column, values);
    else store_columns<float>(outputs, columns, query, column, values);
  }

  DEVICE void write_lse(i64 query, SoftmaxState state) const {
    if (!lses) return;
    const float lse = fmaf(state.sum, 0.f, log_of_scaled(state.sum, state.max));  // keeps a NaN
    lses[query] = state.sum == 0.f ? MASKED : lse;
  }

  DEVICE void write(i64 query, int column, float value) const {
    if (column >= columns) return;
    if (type == F32_TYPE) static_cast<float*>(outputs)[query * columns + column] = value;
    else
      static_cast<u16*>(outputs)[query * columns + column] =
          type == BF16_TYPE ? round_to<BF16>(value).bits : round_to<F16>(value).bits;
  }
};

}  // namespace metrale::attention
