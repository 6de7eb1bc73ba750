// RMSNorm, with a block for each row of WIDTH values. Its threads take pieces of eight in turn.
#include "common/copies.cuh"
#include "decode/norm.cuh"

constexpr int PIECE = 8, WARPS = THREADS / WARP, ROUNDS = ceil_div(WIDTH, THREADS * PIECE);

// Zeros follow the end of the row.
template <class Float> DEVICE Vector<Float, PIECE> load_piece(const Float* row, int first) {
  Vector<Float, PIECE> piece = {};
  if (WIDTH % PIECE == 0 && first < WIDTH) return reinterpret_cast<const decltype(piece)&>(row[first]);
#pragma unroll
  for (int i = 0; i < PIECE; ++i)
    if (WIDTH % PIECE && first + i < WIDTH) piece.at[i] = row[first + i];
  return piece;
}

DEVICE float sum_of_squares(const Vector<ELEMENT, PIECE>& piece) {
  auto square = [&](int i) { return to_float(piece.at[i]) * to_float(piece.at[i]); };
  auto four = [&](int i) { return (square(i) + square(i + 1)) + (square(i + 2) + square(i + 3)); };
  return four(0) + four(4);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm(ELEMENT* y, const ELEMENT* x, const WEIGHT* weights, float eps) {
  __shared__ float of_warps[WARPS];
  let_next_kernel_start();
  auto first_of = [](int round) { return int(round * THREADS + threadIdx.x) * PIECE; };
  x += i64(blockIdx.x) * WIDTH, y += i64(blockIdx.x) * WIDTH;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) prefetch_line(weights + min(first_of(round), WIDTH - 1));
  wait_for_earlier_kernels();

  Vector<ELEMENT, PIECE> values[ROUNDS];
  Vector<WEIGHT, PIECE> gains[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
    values[round] = load_piece(x, first_of(round)), gains[round] = load_piece(weights, first_of(round));
  float squares = 0.f;
#pragma unroll
  for (const auto& piece : values) squares += sum_of_squares(piece);
  squares = sum_across<1, WARP / 2>(squares);
  if (lane_id() == 0) of_warps[threadIdx.x / WARP] = squares;
  __syncthreads();
  const float factor = inverse_rms(sum_across<1, WARPS / 2>(of_warps[lane_id() % WARPS]), WIDTH, eps);

#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int first = first_of(round);
    Vector<ELEMENT, PIECE> result;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      result.at[i] = round_to<ELEMENT>(to_float(values[round].at[i]) * factor * to_float(gains[round].at[i]));
      if (WIDTH % PIECE && first + i < WIDTH) y[first + i] = result.at[i];
    }
    if (WIDTH % PIECE == 0 && first < WIDTH) reinterpret_cast<decltype(result)&>(y[first]) = result;
  }
}
