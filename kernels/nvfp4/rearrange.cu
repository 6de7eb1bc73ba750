// Moves bytes between the layouts that other libraries use. Each kernel takes a batch of matrices.
#include "common/types.cuh"

// The swizzle cuts scales [rows, blocks] into patches of 128 x 4, and stores a patch as
// [row % 32][row / 32][block]. A thread moves the 16 bytes of one row % 32.
constexpr int PATCH_ROWS = 128, PATCH_BLOCKS = 4;
using Piece = Vector<u8, 16>;

// Calls visit(i, offset in the plain array) for each byte i of this thread's piece that is no padding.
template <class Visit> DEVICE void for_plain_bytes(i64 rows, i64 blocks, Visit visit) {
  const i64 across = ceil_div(blocks, PATCH_BLOCKS), down = ceil_div(rows, PATCH_ROWS);
  const i64 patch = thread_in_grid() / WARP, matrix = patch / across / down;
  const i64 first_row = patch / across % down * PATCH_ROWS + lane_id(), first_block = patch % across * PATCH_BLOCKS;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const i64 row = first_row + i / PATCH_BLOCKS * WARP, block = first_block + i % PATCH_BLOCKS;
    if (row < rows && block < blocks) visit(i, (matrix * rows + row) * blocks + block);
  }
}

extern "C" __global__ void swizzle(const u8* plain, Piece* swizzled, i64 pieces, i64 rows, i64 blocks) {
  if (thread_in_grid() >= pieces) return;
  Piece piece = {};
  for_plain_bytes(rows, blocks, [&](int i, i64 offset) { piece.at[i] = plain[offset]; });
  swizzled[thread_in_grid()] = piece;
}

extern "C" __global__ void unswizzle(const Piece* swizzled, u8* plain, i64 pieces, i64 rows, i64 blocks) {
  if (thread_in_grid() >= pieces) return;
  const Piece piece = swizzled[thread_in_grid()];
  for_plain_bytes(rows, blocks, [&](int i, i64 offset) { plain[offset] = piece.at[i]; });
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
