// Moves bytes between the layouts that other libraries use. Each kernel takes a batch of matrices.
#include "common/types.cuh"

// The swizzle cuts scales [rows, blocks] into patches of 128 x 4, and stores a patch as [row % 32][row / 32][block].
// A thread moves the four words of one row % 32. A block takes eight patches, with neighbouring lanes in neighbouring
// patches, so that both sides move whole sectors.
constexpr int PATCH_ROWS = 128, PATCH_BLOCKS = 4, PATCHES = 8;
using Piece = Vector<u32, PATCH_ROWS / WARP>;

struct Place {
  u32 patch = blockIdx.x * PATCHES + threadIdx.x % PATCHES, row = threadIdx.x / PATCHES;

  DEVICE i64 piece() const { return i64(patch) * WARP + row; }

  // Calls visit(i, offset in the plain array, its bytes that are no padding) for each word i of the piece.
  template <class Visit> DEVICE void for_plain_words(i64 rows, i64 blocks, Visit visit) const {
    const u32 across = ceil_div(blocks, PATCH_BLOCKS), down = ceil_div(rows, PATCH_ROWS);
    const i64 matrix = patch / across / down, block = i64(patch % across) * PATCH_BLOCKS;
#pragma unroll
    for (int i = 0; i < PATCH_ROWS / WARP; i++)
      if (const i64 own = i64(patch / across % down) * PATCH_ROWS + i * WARP + row; own < rows)
        visit(i, (matrix * rows + own) * blocks + block, int(min(blocks - block, i64(PATCH_BLOCKS))));
  }
};

extern "C" __global__ void swizzle(const u8* plain, Piece* swizzled, i64 pieces, i64 rows, i64 blocks) {
  const Place place;
  if (place.piece() >= pieces) return;
  Piece piece = {};
  place.for_plain_words(rows, blocks, [&](int i, i64 offset, int bytes) {
    if (blocks % PATCH_BLOCKS == 0) piece.at[i] = reinterpret_cast<const u32&>(plain[offset]);
    else for (int byte = 0; byte < bytes; byte++) piece.at[i] |= u32(plain[offset + byte]) << 8 * byte;
  });
  swizzled[place.piece()] = piece;
}

extern "C" __global__ void unswizzle(const Piece* swizzled, u8* plain, i64 pieces, i64 rows, i64 blocks) {
  const Place place;
  if (place.piece() >= pieces) return;
  const Piece piece = swizzled[place.piece()];
  place.for_plain_words(rows, blocks, [&](int i, i64 offset, int bytes) {
    if (blocks % PATCH_BLOCKS == 0) reinterpret_cast<u32&>(plain[offset]) = piece.at[i];
    else for (int byte = 0; byte < bytes; byte++) plain[offset + byte] = piece.at[i] >> 8 * byte;
  });
}

// A block of 256 threads turns one square through shared memory, so both sides are coalesced.
constexpr int SQUARE = 64, TRANSPOSE_THREADS = 256;

extern "C" __global__ void transpose(const u8* __restrict__ source, u8* turned, i64 rows, i64 columns) {
  __shared__ u8 square[SQUARE][SQUARE + 4];
  const u32 across = ceil_div(columns, SQUARE), down = ceil_div(rows, SQUARE);
  const i64 start = blockIdx.x / across / down * rows * columns;
  const i64 top = i64(blockIdx.x / across % down) * SQUARE, left = i64(blockIdx.x % across) * SQUARE;
  const int fast = threadIdx.x % SQUARE;
#pragma unroll
  for (int pass = 0; pass < SQUARE; pass += TRANSPOSE_THREADS / SQUARE) {
    const int slow = pass + threadIdx.x / SQUARE;
    if (top + slow < rows && left + fast < columns)
      square[slow][fast] = source[start + (top + slow) * columns + left + fast];
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < SQUARE; pass += TRANSPOSE_THREADS / SQUARE) {
    const int slow = pass + threadIdx.x / SQUARE;
    if (left + slow < columns && top + fast < rows)
      turned[start + (left + slow) * rows + top + fast] = square[fast][slow];
  }
}
