// The last step of every GEMM: y = round(fma(sum, the row's multiplier, the row's bias)).
// "Row" means a row of the weight, which is a column of y; a row of x or y is a "token".
#pragma once
#include "ptx/mma.cuh"
#include "nvfp4/tiles.cuh"

struct RowTerms {
  float multiplier, bias;

  DEVICE float apply(float sum) const { return fmaf(sum, multiplier, bias); }
  DEVICE RowTerms of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, multiplier, lane), __shfl_sync(ALL_LANES, bias, lane)};
  }
};

template <class Half> struct Output {
  Half* y;
  GlobalScale weight_scale, x_scale;
  const void* bias;  // may be null
  int bias_is_float32;

  // Loading is apart from using, so that a main loop can run while the loads are in flight.
  struct Loaded { float weight_scale, x_scale; u32 bias_bits; };

  DEVICE Loaded load(int row) const {
    Loaded loaded = {weight_scale.of_row(row), x_scale.of_row(0), 0};
    if (bias && bias_is_float32) loaded.bias_bits = static_cast<const u32*>(bias)[row];
    if (bias && !bias_is_float32) loaded.bias_bits = static_cast<const u16*>(bias)[row];
    return loaded;
  }

  // `shrink` is how much too small the weights were as they were multiplied.
  DEVICE RowTerms terms(Loaded loaded, float shrink) const {
    const float addend = bias_is_float32 ? __uint_as_float(loaded.bias_bits) : to_float(Half{u16(loaded.bias_bits)});
    return {x_scale.apply(weight_scale.apply(shrink, loaded.weight_scale), loaded.x_scale), bias ? addend : -0.f};
  }
};

// Partial sums in global memory, as lanes hold them: [split][token tile][row tile][lane] of float4.
struct Partials {
  u32 token_tiles, row_tiles;

  DEVICE Partials(u32 tokens, u32 rows)
      : token_tiles(ceil_div(tokens, MMA_COLUMNS)), row_tiles(ceil_div(rows, TILE_ROWS)) {}
  DEVICE u32 index(int split, int token_tile, int row_tile) const {
    return ((split * token_tiles + token_tile) * row_tiles + row_tile) * WARP + lane_id();
  }
};
