// Between tiles and the row-major arrays of a checkpoint, and from tiles to ELEMENT values.
#include "nvfp4/tiles.cuh"

extern "C" __global__ void pack(Tile* tiles, const uint2* codes, const u8* scales, i64 rows, int columns) {
  const BlockPlace place(thread_in_grid() / WARP, columns);
  if (place.is_past(rows)) return;
  Block blocks[2] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (!place.is_inside(half, rows, columns)) continue;
    const i64 index = place.index(half, columns);
    const uint2 bytes = codes[index];
#pragma unroll
    for (int i = 0; i < 8; i++) blocks[half].pairs[i] = pair_from_byte((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8 & 0xFF);
    blocks[half].scale = scales[index];
  }
  place.store(tiles, blocks);
}

// Calls use(block, row, index) for this thread's blocks in rows [first_row, end_row).
// The index counts blocks row-major from first_row.
template <class Use> DEVICE void read_blocks(const Tile* tiles, i64 first_row, i64 end_row, int columns, Use use) {
  const BlockPlace place(thread_in_grid() / WARP, columns, first_row);
  if (place.is_past(end_row)) return;
  Block blocks[2];
  place.load(tiles, blocks);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (place.row(half) < first_row || !place.is_inside(half, end_row, columns)) continue;
    use(blocks[half], place.row(half), place.index(half, columns) - first_row * (columns / BLOCK));
  }
}

extern "C" __global__ void unpack(const Tile* tiles, uint2* codes, u8* scales, i64 first_row, i64 end_row,
                                  int columns) {
  read_blocks(tiles, first_row, end_row, columns, [&](const Block& block, i64, i64 index) {
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) words[i / 4] |= byte_from_pair(block.pairs[i]) << i % 4 * 8;
    codes[index] = {words[0], words[1]};
    scales[index] = block.scale;
  });
}

extern "C" __global__ void dequantize(const Tile* tiles, Floats<ELEMENT, BLOCK>* out, GlobalScale global, i64 first_row,
                                      i64 end_row, int columns) {
  read_blocks(tiles, first_row, end_row, columns, [&](const Block& block, i64 row, i64 index) {
    const float factor = global.of_row(row);
    out[index] = decode_block<ELEMENT>(block, [&](float scale) { return global.apply(scale, factor); });
  });
}

// Launched plainly after every kernel that writes tiles. It starts only once they are in memory,
// so any later kernel may read tiles before it waits for the kernels ahead of it.
extern "C" __global__ void publish_tiles() {}
