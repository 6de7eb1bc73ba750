// One mma.sync on each of some tiles, d = a * b^T + c, to show how this card's tensor cores add.
//
// Shapes: a[tile][16][16] and b[tile][8][16], which are BF16 in the first Traits::BF16_TILES tiles and FP16 in the
// rest, so that one compile serves both; c and d are float32 [tile][16][8].
// Grid: a block of one warp for each tile. No barriers.
#pragma once
#include "ptx/mma.cuh"

namespace metrale::testing {

struct MmaParams {
  const u32 *a, *b;  // pairs of neighbouring k
  const float* c;
  float* d;
};

template <class Traits> __global__ void __launch_bounds__(WARP) mma_tiles(const MmaParams params) {
  constexpr int PAIRS = MMA_DEPTH / 2;
  const int tile = blockIdx.x, row = tile * MMA_ROWS + lane_g();
  auto place_of_sum = [&](int i) { return (row + i / 2 * 8) * MMA_COLUMNS + 2 * lane_t() + i % 2; };
  u32 a[4];
  float sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = params.a[(row + i % 2 * 8) * PAIRS + i / 2 * 4 + lane_t()];
    sums[i] = params.c[place_of_sum(i)];
  }
  const u32* b = params.b + (tile * MMA_COLUMNS + lane_g()) * PAIRS + lane_t();
  if (tile < Traits::BF16_TILES) mma<BF16>(sums, a, b[0], b[4]);
  else mma<F16>(sums, a, b[0], b[4]);
#pragma unroll
  for (int i = 0; i < 4; ++i) params.d[place_of_sum(i)] = sums[i];
}

}  // namespace metrale::testing
