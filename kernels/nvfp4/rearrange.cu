// Moves bytes between the layouts that other libraries use. Each kernel takes a batch of matrices [rows][columns], has
// blocks of 256 threads, and needs no traits.
#pragma once
#include "common/types.cuh"

namespace metrale::nvfp4 {

struct RearrangeParams {
  const u8* source;
  u8* result;
  i64 rows, columns, swizzled_pieces;
};

// The swizzle cuts scales into atoms of 128 x 4, as CUTLASS calls them, and stores one as [row % 32][row / 32][column].
// A thread moves a piece: the four words of one row % 32. A block takes eight atoms, with neighbouring lanes in
// neighbouring atoms, so that both sides move whole sectors.
constexpr int ATOM_ROWS = 128, ATOM_COLUMNS = 4, BLOCK_ATOMS = 8;
using Piece = Vector<u32, ATOM_ROWS / WARP>;

struct SwizzlePlace {
  u32 atom, row = threadIdx.x / BLOCK_ATOMS;

  DEVICE explicit SwizzlePlace(u32 block) : atom(block * BLOCK_ATOMS + threadIdx.x % BLOCK_ATOMS) {}
  DEVICE i64 piece() const { return i64(atom) * WARP + row; }

  // Calls visit(i, offset in the plain array, its bytes that are no padding) for each word i of the piece.
  template <class Visit> DEVICE void for_plain_words(i64 rows, i64 columns, Visit visit) const {
    const u32 across = ceil_div(columns, ATOM_COLUMNS), down = ceil_div(rows, ATOM_ROWS);
    const i64 matrix = atom / across / down, column = i64(atom % across) * ATOM_COLUMNS;
#pragma unroll
    for (int i = 0; i < ATOM_ROWS / WARP; i++)
      if (const i64 own = i64(atom / across % down) * ATOM_ROWS + i * WARP + row; own < rows)
        visit(i, (matrix * rows + own) * columns + column, int(min(columns - column, i64(ATOM_COLUMNS))));
  }
};

template <class Traits> __global__ void swizzle_scales(const RearrangeParams params) {
  const SwizzlePlace place(blockIdx.x);
  if (place.piece() >= params.swizzled_pieces) return;
  Piece piece = {};
  place.for_plain_words(params.rows, params.columns, [&](int i, i64 offset, int bytes) {
    if (params.columns % ATOM_COLUMNS == 0) piece.at[i] = reinterpret_cast<const u32&>(params.source[offset]);
    else for (int byte = 0; byte < bytes; byte++) piece.at[i] |= u32(params.source[offset + byte]) << 8 * byte;
  });
  reinterpret_cast<Piece*>(params.result)[place.piece()] = piece;
}

template <class Traits> __global__ void unswizzle_scales(const RearrangeParams params) {
  const SwizzlePlace place(blockIdx.x);
  if (place.piece() >= params.swizzled_pieces) return;
  const Piece piece = reinterpret_cast<const Piece*>(params.source)[place.piece()];
  place.for_plain_words(params.rows, params.columns, [&](int i, i64 offset, int bytes) {
    if (params.columns % ATOM_COLUMNS == 0) reinterpret_cast<u32&>(params.result[offset]) = piece.at[i];
    else for (int byte = 0; byte < bytes; byte++) params.result[offset + byte] = piece.at[i] >> 8 * byte;
  });
}

// A block turns one square through shared memory, with one barrier, so that both sides are coalesced.
constexpr int SQUARE = 64, TRANSPOSE_THREADS = 256;

template <class Traits> __global__ void transpose_bytes(const RearrangeParams params) {
  const i64 rows = params.rows, columns = params.columns;
  __shared__ u8 square[SQUARE][SQUARE + 4];
  const u32 across = ceil_div(columns, SQUARE), down = ceil_div(rows, SQUARE);
  const i64 start = blockIdx.x / across / down * rows * columns;
  const i64 top = i64(blockIdx.x / across % down) * SQUARE, left = i64(blockIdx.x % across) * SQUARE;
  const int fast = threadIdx.x % SQUARE;
#pragma unroll
  for (int pass = 0; pass < SQUARE; pass += TRANSPOSE_THREADS / SQUARE) {
    const int slow = pass + threadIdx.x / SQUARE;
    if (top + slow < rows && left + fast < columns)
      square[slow][fast] = __ldg(params.source + (start + (top + slow) * columns + left + fast));
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < SQUARE; pass += TRANSPOSE_THREADS / SQUARE) {
    const int slow = pass + threadIdx.x / SQUARE;
    if (left + slow < columns && top + fast < rows)
      params.result[start + (left + slow) * rows + top + fast] = square[fast][slow];
  }
}

}  // namespace metrale::nvfp4
