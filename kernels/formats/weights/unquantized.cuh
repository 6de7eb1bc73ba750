// 16-bit weights of type Stored, for activations of type Half. See interface.cuh.
#pragma once
#include "formats/weights/layouts.cuh"

namespace metrale::weights {

template <class Stored, class Half> struct Unquantized : RowMajor {
  static constexpr int TILE_BYTES = TILE_ROWS * CHUNK_BYTES;
  static constexpr float SHRINK = 1.f;

  struct Lane {
    u32 row;
    DEVICE explicit Lane(u32 tile)
        : row(opaque(tile + swizzled_offset(lane_id() % TILE_ROWS, lane_id() / TILE_ROWS))) {}
  };

  u32 row;

  DEVICE void load(const Lane& lane, u32 offset) { row = lane.row + offset; }

  DEVICE void decode(int step, u32 (&a)[4]) const {
    ldmatrix_x4(a, row ^ step * MMA_DEPTH * sizeof(Stored));
    if constexpr (!is_same<Stored, Half>)
#pragma unroll
      for (u32& pair : a) pair = round_to_pair<Half>(to_float(Stored{u16(pair)}), to_float(Stored{u16(pair >> 16)}));
  }
};

}  // namespace metrale::weights
