// The epilogue of the dense large-M GEMM. A tile's results are staged in shared memory, from where two spare warps
// store them while the next tile's mainloop runs.
#pragma once
#include "gemm/large_m/mainloop.cuh"
#include "gemm/large_m/problem.cuh"

#if HOPPER
namespace metrale::gemm {

struct EpilogueBarriers { Mbarrier staging_full, staging_empty, inbox_full; };

template <class Mainloop> struct LargeMEpilogue {
  using Half = typename Mainloop::Half;
  using Sums = typename Mainloop::template Sums<Mainloop::TOKEN_TILES>;
  static constexpr int TOKEN_TILES = Mainloop::TOKEN_TILES, WARP_TILES = Mainloop::WARP_TILES, ROWS = Mainloop::ROWS;
  static constexpr int WARP_ROWS = Mainloop::WARP_ROWS, CONSUMER_THREADS = Mainloop::CONSUMER_THREADS;
  static constexpr int STORERS = 2 * WARP;
  static constexpr int PITCH = ROWS + 8;  // the padding spreads tokens over the banks

  // With CLUSTER_SPLIT_K, the peer's sums for this block's tokens. Staging then uses the idle pipeline's memory.
  using Inbox = float4[TOKEN_TILES / 2][WARP_TILES][CONSUMER_THREADS];

  const Problem<Half>& p;
  EpilogueBarriers& barriers;
  Half* staging;  // [token][PITCH]
  Inbox& inbox;
  int split;
  u32 phase = 0;

  DEVICE void init() {
    barriers.staging_full.init(CONSUMER_THREADS);
    barriers.staging_empty.init(STORERS);
    barriers.inbox_full.init(1);
  }

  DEVICE void start() {
    if (threadIdx.x == 0) barriers.inbox_full.arrive_expect_tx(sizeof(Inbox));
  }

  // Lane i loads for the warp's row i.
  DEVICE auto load(const LargeMTile& tile, int warp) const {
    return p.output.load(min(tile.first_row + warp * WARP_ROWS + lane_id(), p.rows - 1));
  }

  DEVICE void finish(Sums& sums, LoadedTerms loaded, LargeMTile tile, bool is_last, int warp) {
    if (p.decomposition == WORKSPACE_SPLIT_K) return store_partials(sums, tile, warp);
    const RowTerms terms = p.output.terms(loaded, Mainloop::Weights::SHRINK);
    if (p.decomposition == CLUSTER_SPLIT_K) {
      split ? add_peer<1>(sums, terms, warp) : add_peer<0>(sums, terms, warp);
      tile.first_token += split * (Mainloop::TOKENS / 2);
      tile.tokens = min(tile.tokens - split * (Mainloop::TOKENS / 2), Mainloop::TOKENS / 2);
    } else {
      barriers.staging_empty.wait(phase ^= 1);
      stage_results<0, TOKEN_TILES>(sums, terms, warp);
    }
    if (!is_last) return barriers.staging_full.arrive();
    named_barrier_sync(1, CONSUMER_THREADS);  // with nothing left to overlap, more threads store faster
    store_staged<CONSUMER_THREADS>(tile, threadIdx.x);
  }

  // Stores all tiles but the last.
  template <class Scheduler> DEVICE void store_tiles(Scheduler scheduler, LargeMTile tile) {
    for (LargeMTile next; scheduler.next(next); tile = next, phase ^= 1) {
      barriers.staging_full.wait(phase);
      store_staged<STORERS>(tile, threadIdx.x % STORERS);
      barriers.staging_empty.arrive();
    }
  }

  DEVICE static float4 as_vector(const float (&sum)[4]) { return {sum[0], sum[1], sum[2], sum[3]}; }

  DEVICE void store_partials(const Sums& sums, const LargeMTile& tile, int warp) {
    const Partials partials(p.tokens, p.rows);
    const int row_tile = tile.first_row / TILE_ROWS + warp * WARP_TILES;
    const u32 index = partials.index(split, tile.first_token / MMA_COLUMNS, row_tile);
    float4* first = reinterpret_cast<float4*>(p.workspace) + index;
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++)
        if (t * MMA_COLUMNS < tile.tokens && row_tile + i < partials.row_tiles)
          first[(t * partials.row_tiles + i) * WARP] = as_vector(sums[i][t]);
  }

  // Each thread swaps half of its sums with the same thread of the other block.
  template <int SPLIT> DEVICE void add_peer(Sums& sums, RowTerms terms, int warp) {
    constexpr int HALF = TOKEN_TILES / 2;
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        const float4 theirs = as_vector(sums[i][(1 - SPLIT) * HALF + t]);
        st_async_to_rank(1 - SPLIT, &inbox[t][i][threadIdx.x], theirs, barriers.inbox_full);
      }
    named_barrier_sync(1, CONSUMER_THREADS);  // all warps have left the mainloop
    barriers.inbox_full.wait(0);
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        const float4 other = inbox[t][i][threadIdx.x];
        float(&sum)[4] = sums[i][SPLIT * HALF + t];
        sum[0] += other.x, sum[1] += other.y, sum[2] += other.z, sum[3] += other.w;
      }
    stage_results<SPLIT * HALF, HALF>(sums, terms, warp);
  }

  template <int FIRST, int COUNT> DEVICE void stage_results(const Sums& sums, RowTerms terms, int warp) {
    const u32 corner = shared_address(staging + lane_id() % 8 * PITCH + warp * WARP_ROWS + (lane_id() & 8));
#pragma unroll
    for (int i = 0; i < WARP_TILES; i++) {
      const int row = i * TILE_ROWS + lane_id() / 4;
      const RowTerms upper = terms.of_lane(row), lower = terms.of_lane(row + 8);
#pragma unroll
      for (int t = 0; t < COUNT; t++) {
        const float(&sum)[4] = sums[i][FIRST + t];
        stmatrix_x2_trans(corner + (t * MMA_COLUMNS * PITCH + i * TILE_ROWS) * sizeof(Half),
                          round_to_pair<Half>(upper.apply(sum[0]), upper.apply(sum[1])),
                          round_to_pair<Half>(lower.apply(sum[2]), lower.apply(sum[3])));
      }
    }
  }

  template <int THREADS> DEVICE void store_staged(const LargeMTile& tile, int thread) {
    const int rows = min(ROWS, p.rows - tile.first_row);
    Half* y = p.output.y + i64(tile.first_token) * p.rows + tile.first_row;
    if (p.rows % 8) {  // tokens start at any alignment
      for (int token = thread / WARP; token < tile.tokens; token += THREADS / WARP)
#pragma unroll
        for (int row = thread % WARP; row < ROWS; row += WARP)
          if (row < rows) y[i64(token) * p.rows + row] = staging[token * PITCH + row];
      return;
    }
    constexpr int PIECES = ROWS / 8, TOKENS_AT_ONCE = THREADS / PIECES;
    const int row = thread % PIECES * 8;
    if (row >= rows || thread >= TOKENS_AT_ONCE * PIECES) return;
#pragma unroll 4
    for (int token = thread / PIECES; token < tile.tokens; token += TOKENS_AT_ONCE)
      reinterpret_cast<uint4&>(y[i64(token) * p.rows + row]) =
          reinterpret_cast<const uint4&>(staging[token * PITCH + row]);
  }
};

}  // namespace metrale::gemm
#endif
