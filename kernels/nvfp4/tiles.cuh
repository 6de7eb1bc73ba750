// For kernels that write or read whole tiles: a warp takes a tile, and lane 4g + t takes block t of rows g and g + 8.
#pragma once
#include "formats/weights/nvfp4.cuh"

namespace metrale::nvfp4 {

struct BlockPlace {
  i64 tile, upper_row;
  int block;  // within the row

  // Tiles are counted from the strip that holds first_row.
  DEVICE BlockPlace(u32 index, int columns, i64 first_row = 0) {
    const int chunks = ceil_div(columns, CHUNK);
    const u32 pair = index / STRIP_TILES;
    const i64 first_strip = first_row / STRIP_ROWS;
    tile = first_strip * chunks * STRIP_TILES + index;
    upper_row = (first_strip + pair / chunks) * STRIP_ROWS + index % STRIP_TILES * TILE_ROWS + lane_id() / 4;
    block = pair % chunks * CHUNK_STEPS + lane_id() % 4;
  }

  DEVICE i64 row(int half) const { return upper_row + 8 * half; }
  DEVICE i64 index(int half, int columns) const { return row(half) * (columns / BLOCK) + block; }
  DEVICE bool is_inside(int half, i64 rows, int columns) const { return row(half) < rows && block < columns / BLOCK; }
  DEVICE bool is_past(i64 rows) const { return upper_row / STRIP_ROWS * STRIP_ROWS >= rows; }

  DEVICE void store(Tile* tiles, const Block (&blocks)[2]) const {
    const int g = lane_id() / 4, step = lane_id() % 4;
#pragma unroll
    for (int t = 0; t < 4; t++)
      tiles[tile].codes[4 * g + t][step] =
          join_pairs(blocks[0].pairs[t], blocks[1].pairs[t], blocks[0].pairs[t + 4], blocks[1].pairs[t + 4]);
#pragma unroll
    for (int half = 0; half < 2; half++) tiles[tile].scales[g][half][step] = stored_from_e4m3(blocks[half].scale);
  }

  DEVICE void load(const Tile* tiles, Block (&blocks)[2]) const {
    const int g = lane_id() / 4, step = lane_id() % 4;
#pragma unroll
    for (int t = 0; t < 4; t++) {
      CodePair pairs[4];
      split_pairs(tiles[tile].codes[4 * g + t][step], pairs);
#pragma unroll
      for (int i = 0; i < 4; i++) blocks[i % 2].pairs[t + i / 2 * 4] = pairs[i];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) blocks[half].scale = e4m3_from_stored(tiles[tile].scales[g][half][step]);
  }
};

}  // namespace metrale::nvfp4
