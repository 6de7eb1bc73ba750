// How an NVFP4 matrix lies in GPU memory, and its decoder. docs/layouts.md has the picture.
//
// A tile is 16 rows by one chunk of 64 columns, arranged so that a lane's 16 bytes are its share of
// the A operand of four tensor-core steps, for mma.sync and wgmma alike. A strip is 32 rows.
// Memory runs [strip][chunk][upper or lower tile], padded with zeros.
#pragma once
#include "nvfp4/formats.cuh"

constexpr int TILE_ROWS = 16, STRIP_TILES = 2, STRIP_ROWS = TILE_ROWS * STRIP_TILES;
constexpr int CHUNK = 64, CHUNK_STEPS = CHUNK / BLOCK;

struct alignas(16) Tile {
  u32 codes[WARP][CHUNK_STEPS];  // a word is the four pairs a[0..3] of one step (see mma.cuh)
  u8 scales[8][2][CHUNK_STEPS];  // [g][row g or g + 8][step]
};
static_assert(sizeof(Tile) == TILE_ROWS * CHUNK * 9 / 16, "4.5 bits a value");

// Four pairs fill a word exactly if the last is cut in two. Taking them out costs 9 instructions.
DEVICE u32 join_pairs(CodePair a, CodePair b, CodePair c, CodePair d) {
  return a | b >> 6 | __funnelshift_l(c, c, 6) | (d & 0x81808180) >> 4 | (d & 0x00400040) << 4;
}

DEVICE void split_pairs(u32 word, CodePair (&pairs)[4]) {
  pairs[0] = word & PAIR_BITS;
  pairs[1] = word << 6 & PAIR_BITS;
  pairs[2] = __funnelshift_r(word, word, 6) & PAIR_BITS;
  pairs[3] = (word << 4 & 0x81808180) | (word >> 4 & 0x00400040);
}

// A stored scale is bits 14 to 7 of FP16(128 * scale). The fifth exponent bit makes every scale a
// normal number, which the decoder needs. A byte with a sign is no scale, and becomes NaN.
DEVICE u8 stored_from_e4m3(u32 byte) {
  return byte >= E4M3_NAN ? 0xFF : round_to<F16>(decode_e4m3(byte) * 128.f).bits >> 7;
}

DEVICE u32 e4m3_from_stored(u8 stored) {
  return stored == 0xFF ? E4M3_NAN : encode_e4m3(to_float(F16{u16(stored << 7)}) * 0x1p-7f);
}

// Decoded weights are code * scale / DECODED_SHRINK, exactly, in BF16 and FP16 alike.
constexpr float DECODED_SHRINK = 128.f;

// One lane's share of a tile.
struct TileShare {
  Vector<u32, CHUNK_STEPS> codes;
  uint2 scales;

  template <class Half> DEVICE void decode(int step, u32 (&a)[4]) const {
    const u32 row_scales[2] = {scale_of<Half>(scales.x, step), scale_of<Half>(scales.y, step)};
    split_pairs(codes.at[step], a);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // FP16 wants the magnitude three bits higher; times 9 copies it there.
      if constexpr (is_same<Half, F16>) a[i] = a[i] * 9 & 0x8E008E00;
      a[i] = multiply_pairs<Half>(a[i], row_scales[i % 2]);
    }
  }

  // Steps s and s + 2 are widened together, so two calls share their work.
  template <class Half> DEVICE static u32 scale_of(u32 four_scales, int step) {
    u32 pair;
    if constexpr (is_same<Half, F16>) {
      pair = (step % 2 ? four_scales >> 1 : four_scales << 7) & 0x7F807F80;
    } else {
      // Setting the top exponent bits gives scale * 2^119, but turns zero into 2^97. Subtracting
      // 2^97 mends that, and is too small to move any other scale.
      pair = and_or(step % 2 ? four_scales >> 4 : four_scales << 4, 0x0FF00FF0, 0x70007000);
      pair = fma_pairs<BF16>(pair, 0x3F803F80, 0xF000F000);
    }
    return repeat_half(pair, step / 2);
  }
};

// For kernels that convert: a warp takes a tile, and lane 4g + t takes block t of rows g and g + 8.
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

// A tensor's second-level scale: one number, or one for each row.
struct GlobalScale {
  const float* values;  // null means 1
  int per_row, divides;

  DEVICE float of_row(i64 row) const { return values ? values[per_row ? row : 0] : 1.f; }
  DEVICE float apply(float value, float scale) const { return divides ? value / scale : value * scale; }
};
