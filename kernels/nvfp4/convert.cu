// Converts between NVFP4 tiles and the row-major arrays of a checkpoint, and from tiles to values of Traits::Element.
//
// Shapes: codes [rows][columns / 2], scales [rows][columns / 16] and values [rows][columns].
// Grid: a warp for each tile of the rows. No barriers.
#pragma once
#include "formats/global_scale.cuh"
#include "nvfp4/tiles.cuh"

namespace metrale::nvfp4 {

// The rows from `first` to `end` of a matrix.
struct TileRows {
  Tile* tiles;
  i64 first, end;
  int columns;

  // Calls use(block, row, index) for this lane's blocks of a tile. The index counts row-major from the first row.
  template <class Use> DEVICE void read_blocks(u32 tile, Use use) const {
    const BlockPlace place(tile, columns, first);
    if (place.is_past(end)) return;
    Block blocks[2];
    place.load(tiles, blocks);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (place.row(half) < first || !place.is_inside(half, end, columns)) continue;
      use(blocks[half], place.row(half), place.index(half, columns) - first * (columns / BLOCK));
    }
  }
};

struct PackParams {
  TileRows rows;  // pack_tiles starts at row 0
  uint2* codes;
  u8* scales;
};

template <class Traits> __global__ void pack_tiles(const PackParams params) {
  const auto [tiles, first, rows, columns] = params.rows;
  const BlockPlace place(thread_in_grid() / WARP, columns);
  if (place.is_past(rows)) return;
  Block blocks[2] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (!place.is_inside(half, rows, columns)) continue;
    const i64 index = place.index(half, columns);
    const uint2 bytes = params.codes[index];
#pragma unroll
    for (int i = 0; i < 8; i++) blocks[half].pairs[i] = pair_from_byte((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8 & 0xFF);
    blocks[half].scale = params.scales[index];
  }
  place.store(tiles, blocks);
}

template <class Traits> __global__ void unpack_tiles(const PackParams params) {
  params.rows.read_blocks(thread_in_grid() / WARP, [&](const Block& block, i64, i64 index) {
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) words[i / 4] |= byte_from_pair(block.pairs[i]) << i % 4 * 8;
    params.codes[index] = {words[0], words[1]};
    params.scales[index] = block.scale;
  });
}

template <class Element> struct DequantizeParams {
  TileRows rows;
  Floats<Element, BLOCK>* values;
  GlobalScale global_scale;
};

template <class Traits> __global__ void dequantize_tiles(const DequantizeParams<typename Traits::Element> params) {
  params.rows.read_blocks(thread_in_grid() / WARP, [&](const Block& block, i64 row, i64 index) {
    const float factor = params.global_scale.of_row(row);
    const auto unit_of = [&](float scale) { return params.global_scale.apply(scale, factor); };
    params.values[index] = decode_block<typename Traits::Element>(block, unit_of);
  });
}

// Launched without PDL after every kernel that writes tiles. It starts only once they are in memory, so any later
// kernel may read tiles before its pdl_wait.
template <class Traits> __global__ void publish_tiles(const TileRows) {}

}  // namespace metrale::nvfp4
