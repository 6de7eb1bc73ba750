// What scores.cu and values.cu share. Both have the cache as the tensor core's A operand, which they dequantise in
// registers, and a column for each head.
#pragma once
#include "fp8kv/attention/task.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::fp8kv {

// A query's tiles of scores are padded with masked ones to a multiple of this.
constexpr int SCORE_TILES = 4;

// A head's scores of 16 rows, in the order 0, 8, 1, 9 and so on, which both kernels can move as vectors.
template <class Traits> DEVICE float* scores_of(const Task<Traits>& task, u32 tile, int half, int head) {
  const auto& params = task.params;
  const u64 run = (u64(task.query - params.first_query) * params.score_tiles + tile) * 2 + half;
  return params.scores + (run * params.heads + task.first_head + head) * MMA_ROWS;
}

// A warp's sums[16, HEADS] += a * b^T. With wgmma, the four warps of a warpgroup must make each call together.
template <int HEADS> struct TransposedProduct {
  static constexpr bool USES_WGMMA = HOPPER && is_wgmma_width(HEADS);
  using Sums = float[HEADS / MMA_COLUMNS][4];

  // For the threads that have written b, before their barrier.
  static DEVICE void publish() {
    if constexpr (USES_WGMMA) fence_proxy_async();
  }

  // Over an even number of b's steps along k.
  template <int STEPS, int LENGTH>
  static DEVICE void start(Sums& sums, const u32 (&a)[STEPS][4], const SwizzledTile<HEADS, LENGTH>& b, int first_step) {
    if constexpr (USES_WGMMA) {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < STEPS; ++step) wgmma_rs<BF16>(sums, a[step], b.step(first_step + step));
      wgmma_commit();
    } else {
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        const int piece = 2 * (first_step + step);
        const u32 own = shared_address(b.chunks[piece / 8]) + swizzled_offset(lane_id() % 8, piece % 8 + lane_id() / 8);
#pragma unroll
        for (int i = 0; i < HEADS / MMA_COLUMNS; ++i) {
          u32 columns[4];
          ldmatrix_x4(columns, own + i * MMA_COLUMNS * CHUNK_BYTES);
          mma<BF16>(sums[i], a[step], columns[0], columns[1]);
          mma<BF16>(sums[i], a[step + 1], columns[2], columns[3]);
        }
      }
    }
  }

  // Until all but the LEFT latest products have ended.
  template <int LEFT> static DEVICE void wait() {
    if constexpr (USES_WGMMA) wgmma_wait<LEFT>();
  }

  // Around other uses of the sums, which the compiler must not move in between a start and its wait.
  template <class Array> static DEVICE void pin_sums(Array& sums) {
    if constexpr (USES_WGMMA) pin(sums);
  }
};

}  // namespace metrale::fp8kv
