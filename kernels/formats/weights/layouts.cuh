// How a GEMM's operands lie in global memory, and how they are loaded. metrale/formats/weights/layouts.py makes the
// TMA descriptors. A layout has
//
//   ALIGNMENT            of its tiles in shared memory
//   IS_LIBRARY_OWNED     whether no running kernel can be writing the bytes, so they may be loaded before pdl_wait
//   tma_coordinates      of one chunk of the rows from `row` on, for the large-M mainloop
//   for_each_tma_load    calls use(coordinates, offset in chunks) to load CHUNKS chunks of some strips, for small M
//   cp_async_strips      a warp's load of the same where there is no TMA
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"

namespace metrale {

// A weight tile is 16 rows by a chunk of 64 columns, and a strip is 32 rows.
constexpr int TILE_ROWS = MMA_ROWS, STRIP_TILES = 2, STRIP_ROWS = TILE_ROWS * STRIP_TILES;
constexpr int CHUNK = 64, CHUNK_STEPS = CHUNK / MMA_DEPTH;

namespace weights {

struct Matrix {
  const u8* bytes;
  int rows, columns;
};

// The caller's 16-bit matrix, which lands in swizzled rows. Activations are loaded so too.
struct RowMajor {
  static constexpr int ALIGNMENT = 1024;
  static constexpr bool IS_LIBRARY_OWNED = false;

  static DEVICE int3 tma_coordinates(int row, int chunk) { return {chunk * CHUNK, row, 0}; }

  // Where rows are whole chunks, the descriptor has a plane for each, and one load is enough. That matters, since a
  // producer warp competes with the consumers for issue slots.
  template <int CHUNKS, class Use> static DEVICE void for_each_load_of_rows(int row, int first, int columns, Use use) {
    if (columns % CHUNK == 0) return use({0, row, first}, 0);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk++) use(tma_coordinates(row, first + chunk), chunk);
  }

  template <int CHUNKS, class Use> static DEVICE void for_each_tma_load(int strip, int first, int columns, Use use) {
    for_each_load_of_rows<CHUNKS>(strip * STRIP_ROWS, first, columns, use);
  }

  // Eight lanes copy one row's chunks from `first` on to row `place`, or zeros if `row` is negative.
  template <class Chunk, int CHUNKS>
  static DEVICE void cp_async_row(Chunk (&chunks)[CHUNKS], int place, const Matrix& from, int row, int first) {
    const int piece = lane_id() % 8, row_bytes = from.columns * sizeof(u16);
    const u8* source = from.bytes + i64(max(row, 0)) * row_bytes;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int byte = (first + chunk) * CHUNK_BYTES + piece * 16;
      const u32 address = shared_address(chunks) + chunk * int(sizeof(Chunk)) + swizzled_offset(place, piece);
      cp_async_16(address, source, byte, byte < row_bytes && row >= 0);
    }
  }

  template <class Chunk, int CHUNKS>
  static DEVICE void cp_async_strips(Chunk (&chunks)[CHUNKS], const Matrix& from, int strip, int strips, int first) {
    const int first_row = strip * STRIP_ROWS, rows = min(strips * STRIP_ROWS, from.rows - first_row);
    for (int row = lane_id() / 8; row < rows; row += WARP / 8) cp_async_row(chunks, row, from, first_row + row, first);
  }
};

// The library's own copy: whole tiles in the order [strip][chunk][upper or lower tile], padded with zeros. Every kernel
// that writes them is followed by an empty one without PDL, such as nvfp4::publish_tiles.
struct Packed {
  static constexpr int ALIGNMENT = 128;
  static constexpr bool IS_LIBRARY_OWNED = true;

  static DEVICE int3 tma_coordinates(int row, int chunk) { return {0, int(u32(row) / STRIP_ROWS), chunk}; }

  template <int CHUNKS, class Use> static DEVICE void for_each_tma_load(int strip, int first, int, Use use) {
    use({0, strip, first}, 0);
  }

  template <class Chunk, int CHUNKS>
  static DEVICE void cp_async_strips(Chunk (&chunks)[CHUNKS], const Matrix& from, int strip, int strips, int first) {
    constexpr int BYTES = sizeof(chunks[0][0]);
    const int row_chunks = ceil_div(from.columns, CHUNK);
    for (int i = 0; i < strips; i++) {
      const u8* source = from.bytes + (i64(strip + i) * row_chunks + first) * BYTES;
#pragma unroll
      for (u32 byte = lane_id() * 16; byte < CHUNKS * BYTES; byte += WARP * 16) {
        const int chunk = byte / BYTES;
        const u32 place = shared_address(chunks[chunk][i]) + byte % BYTES;
        cp_async_16(place, source, byte, first + chunk < row_chunks);
      }
    }
  }
};

}  // namespace weights
}  // namespace metrale
