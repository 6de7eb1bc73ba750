// The weight formats. Each turns a tile of 16 rows by 64 columns in shared memory into the
// A operands of four tensor-core steps, so the main loops need not know the format.
//
// A Lane is made once, from the address of a first tile; load takes another tile's offset from it.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/mma.cuh"
#include "nvfp4/tiles.cuh"

struct NVFP4;

// Plain 16-bit weights, in swizzled rows.
template <class Stored, class Half> struct WeightTile {
  static constexpr bool IS_TILED = false;
  static constexpr int BYTES = TILE_ROWS * CHUNK_BYTES;
  static constexpr float SHRINK = 1.f;

  struct Lane {
    u32 row;
    DEVICE explicit Lane(u32 tile)
        : row(opaque(tile + swizzled_offset(lane_id() % TILE_ROWS, lane_id() / TILE_ROWS))) {}
  };

  u32 row;

  DEVICE void load(const Lane& lane, u32 offset) { row = lane.row + offset; }

  DEVICE void operand(int step, u32 (&a)[4]) const {
    ldmatrix_x4(a, row ^ step * MMA_DEPTH * sizeof(Stored));
    if constexpr (!is_same<Stored, Half>)
#pragma unroll
      for (u32& pair : a) pair = round_to_pair<Half>(to_float(Stored{u16(pair)}), to_float(Stored{u16(pair >> 16)}));
  }
};

template <class Half> struct WeightTile<NVFP4, Half> {
  static constexpr bool IS_TILED = true;
  static constexpr int BYTES = sizeof(Tile);
  static constexpr float SHRINK = DECODED_SHRINK;

  struct Lane {
    u32 codes, scales;
    DEVICE explicit Lane(u32 tile)
        : codes(opaque(tile + lane_id() * sizeof(Tile::codes[0]))),
          scales(opaque(tile + sizeof(Tile::codes) + lane_id() / 4 * sizeof(Tile::scales[0]))) {}
  };

  TileShare share;

  DEVICE void load(const Lane& lane, u32 offset) {
    share = {in_shared<Vector<u32, CHUNK_STEPS>>(lane.codes + offset), in_shared<uint2>(lane.scales + offset)};
  }

  DEVICE void operand(int step, u32 (&a)[4]) const { share.decode<Half>(step, a); }
};
