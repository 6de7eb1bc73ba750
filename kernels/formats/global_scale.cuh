// A quantised tensor's second-level scale: one number, or one for each row.
#pragma once
#include "common/types.cuh"

namespace metrale {

struct GlobalScale {
  const float* values;  // null means 1
  int per_row, divides;

  DEVICE float of_row(i64 row) const { return values ? values[per_row ? row : 0] : 1.f; }
  DEVICE float apply(float value, float scale) const { return divides ? value / scale : value * scale; }
};

}  // namespace metrale
