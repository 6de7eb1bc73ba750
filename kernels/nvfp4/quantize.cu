// Quantises a row-major matrix of Traits::Element to NVFP4 by Traits::Recipe, which is one of recipes.cuh.
//
// Shapes: x [rows][columns], or as many `blocks` of 16 values. Each kernel states its grid. No barriers.
#pragma once
#include "nvfp4/recipes.cuh"
#include "nvfp4/tiles.cuh"
#include "ptx/pdl.cuh"

namespace metrale::nvfp4 {

template <class Traits> using Source = Floats<typename Traits::Element, BLOCK>;

template <class Traits> struct AmaxParams {
  const Source<Traits>* x;
  u32* amax;
  i64 blocks;
};

// Raises *amax, which starts at zero, to the largest finite magnitude. Any grid will do.
template <class Traits> __global__ void find_amax(const AmaxParams<Traits> params) {
  const auto [x, amax, blocks] = params;
  u32 largest = 0;
  for (i64 i = thread_in_grid(); i < blocks; i += i64(gridDim.x) * blockDim.x) {
    const Source<Traits> source = x[i];
#pragma unroll
    for (int j = 0; j < BLOCK; j++) {
      const u32 bits = __float_as_uint(fabsf(source.get(j)));
      if (bits < INFINITY_BITS) largest = max(largest, bits);
    }
  }
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (lane_id() == 0) atomicMax(amax, largest);
}

template <class Traits> struct QuantizeParams {
  const Source<Traits>* x;
  Tile* tiles;
  float* global_scale;
  ScaleSource source;
  i64 rows;
  int columns;
};

// Through the read-only cache.
template <class Value> DEVICE Value read_only(const Value* place) {
  Value value;
#pragma unroll
  for (int i = 0; i < sizeof(Value) / sizeof(uint4); i++)
    reinterpret_cast<uint4*>(&value)[i] = __ldg(reinterpret_cast<const uint4*>(place) + i);
  return value;
}

// Grid: a warp for the two tiles of each strip's chunk. It starts all its loads before any arithmetic.
template <class Traits> __global__ void __launch_bounds__(256, 4) quantize_tiles(const QuantizeParams<Traits> params) {
  using Recipe = typename Traits::Recipe;
  const auto [x, tiles, global_scale, source, rows, columns] = params;
  const u32 first_tile = u32(thread_in_grid() / WARP) * STRIP_TILES;
  const auto place_of = [&](int tile) { return BlockPlace(first_tile + tile, max(params.columns, 1)); };
  Source<Traits> sources[STRIP_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * STRIP_TILES; i++) {
    const BlockPlace place = place_of(i / 2);
    if (place.is_inside(i % 2, rows, columns)) sources[i / 2][i % 2] = read_only(x + place.index(i % 2, columns));
  }

  const float global = source.template global_scale<Recipe>();
  if (thread_in_grid() == 0) *global_scale = global;
  if (columns == 0 || place_of(0).is_past(rows)) return;
#pragma unroll
  for (int tile = 0; tile < STRIP_TILES; tile++) {
    Block blocks[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++)
      if (place_of(tile).is_inside(half, rows, columns))
        blocks[half] = quantize_block<Recipe>(sources[tile][half], global);
    place_of(tile).store(tiles, blocks);
  }
}

template <class Traits> struct InputParams {
  const Source<Traits>* x;
  Source<Traits>* rounded;
  float* global_scale;
  ScaleSource source;
  i64 blocks;
};

// Input quantisation for W4A4: writes each code * scale as an Element. Grid: a thread for each block.
template <class Traits> __global__ void quantize_input(const InputParams<Traits> params) {
  using Recipe = typename Traits::Recipe;
  const auto [x, rounded, global_scale, source, blocks] = params;
  pdl_launch_dependents();
  float global = source.on_device ? 0 : source.template global_scale<Recipe>();
  pdl_wait();
  const i64 index = thread_in_grid();
  Source<Traits> values;
  if (index < blocks) values = x[index];
  if (source.on_device) global = source.template global_scale<Recipe>();
  if (index == 0) *global_scale = global;
  if (index >= blocks) return;
  rounded[index] = rounded_block<Recipe>(values, global);
}

}  // namespace metrale::nvfp4
