// Quantises a row-major matrix of ELEMENT by RECIPE, straight into tiles.
#include "ptx/pdl.cuh"
#include "nvfp4/recipes.cuh"
#include "nvfp4/tiles.cuh"

using Source = Floats<ELEMENT, BLOCK>;

// Raises *amax, which starts at zero, to the largest finite magnitude.
extern "C" __global__ void find_amax(const Source* x, u32* amax, i64 blocks) {
  u32 largest = 0;
  for (i64 i = thread_in_grid(); i < blocks; i += i64(gridDim.x) * blockDim.x) {
    const Source source = x[i];
#pragma unroll
    for (int j = 0; j < BLOCK; j++) {
      const u32 bits = __float_as_uint(fabsf(source.get(j)));
      if (bits < INFINITY_BITS) largest = max(largest, bits);
    }
  }
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (lane_id() == 0) atomicMax(amax, largest);
}

// A warp takes both tiles of a strip's chunk, and starts all its loads before any arithmetic.
extern "C" __global__ void __launch_bounds__(256, 4)
    quantize(const Source* __restrict__ x, Tile* tiles, float* global_scale, ScaleSource source, i64 rows,
             int columns) {
  const u32 first_tile = u32(thread_in_grid() / WARP) * STRIP_TILES;
  const auto place_of = [&](int tile) { return BlockPlace(first_tile + tile, max(columns, 1)); };
  Source sources[STRIP_TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * STRIP_TILES; i++) {
    const BlockPlace place = place_of(i / 2);
    if (place.is_inside(i % 2, rows, columns)) sources[i / 2][i % 2] = x[place.index(i % 2, columns)];
  }

  const float global = source.global_scale<RECIPE<ELEMENT>>();
  if (thread_in_grid() == 0) *global_scale = global;
  if (columns == 0 || place_of(0).is_past(rows)) return;
#pragma unroll
  for (int tile = 0; tile < STRIP_TILES; tile++) {
    Block blocks[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++)
      if (place_of(tile).is_inside(half, rows, columns))
        blocks[half] = quantize_block<RECIPE>(sources[tile][half], global);
    place_of(tile).store(tiles, blocks);
  }
}

// Quantises, and writes the values back as ELEMENT.
extern "C" __global__ void round_values(const Source* x, Source* rounded, float* global_scale, ScaleSource source,
                                        i64 blocks) {
  pdl_launch_dependents();
  float global = source.on_device ? 0 : source.global_scale<RECIPE<ELEMENT>>();
  pdl_wait();
  const i64 index = thread_in_grid();
  Source values;
  if (index < blocks) values = x[index];
  if (source.on_device) global = source.global_scale<RECIPE<ELEMENT>>();
  if (index == 0) *global_scale = global;
  if (index >= blocks) return;
  rounded[index] = rounded_block<RECIPE>(values, global);
}
