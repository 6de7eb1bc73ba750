// What every GEMM's epilogue starts with: round(fma(sum, the row's multiplier, the row's bias)).
// In kernels/gemm a "row" is one of the weight's N, and so a column of y. One of the M rows of x or y is a "token".
#pragma once
#include "formats/global_scale.cuh"

namespace metrale::gemm {

struct RowTerms {
  float multiplier, bias;

  DEVICE float apply(float sum) const { return fmaf(sum, multiplier, bias); }
  DEVICE RowTerms of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, multiplier, lane), __shfl_sync(ALL_LANES, bias, lane)};
  }
};

// Loading is apart from using, so that a mainloop can run while the loads are in flight.
struct LoadedTerms { float weight_scale, x_scale; u32 bias_bits; };

template <class Half> struct Output {
  Half* y;
  GlobalScale weight_scale, x_scale;
  const void* bias;  // may be null
  int bias_is_float32;

  DEVICE LoadedTerms load(int row) const {
    LoadedTerms loaded = {weight_scale.of_row(row), x_scale.of_row(0), 0};
    if (bias && bias_is_float32) loaded.bias_bits = static_cast<const u32*>(bias)[row];
    if (bias && !bias_is_float32) loaded.bias_bits = static_cast<const u16*>(bias)[row];
    return loaded;
  }

  // `shrink` is how much too small the weights were as they were multiplied.
  DEVICE RowTerms terms(LoadedTerms loaded, float shrink) const {
    const float addend = bias_is_float32 ? __uint_as_float(loaded.bias_bits) : to_float(Half{u16(loaded.bias_bits)});
    return {x_scale.apply(weight_scale.apply(shrink, loaded.weight_scale), loaded.x_scale), bias ? addend : -0.f};
  }
};

}  // namespace metrale::gemm
