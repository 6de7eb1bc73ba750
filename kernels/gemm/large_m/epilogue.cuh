// The epilogue of the dense large-M GEMM. A tile's results are staged in shared memory, from where two spare warps
// store them while the next tile's mainloop runs. A pair of blocks that splits K first swaps its parts of the sums.
#pragma once
#include "gemm/large_m/mainloop.cuh"
#include "gemm/large_m/problem.cuh"

#if HOPPER
namespace metrale::gemm {

struct EpilogueBarriers { Mbarrier staging_full, staging_empty, inbox_full[2]; };

template <class Mainloop> struct LargeMEpilogue {
  using Half = typename Mainloop::Half;
  using Sums = typename Mainloop::template Sums<Mainloop::TOKEN_TILES>;
  static constexpr int TOKEN_TILES = Mainloop::TOKEN_TILES, WARP_TILES = Mainloop::WARP_TILES, ROWS = Mainloop::ROWS;
  static constexpr int WARP_ROWS = Mainloop::WARP_ROWS, CONSUMER_THREADS = Mainloop::CONSUMER_THREADS;
  static constexpr int STORERS = 2 * WARP;
  static constexpr int PITCH = ROWS + 8;  // the padding spreads tokens over the banks

  // With CLUSTER_SPLIT_K, the peer's sums for this block's tokens. Staging then uses the idle pipeline's memory.
  static constexpr int ROUNDS = Mainloop::ROUNDS, HALF = TOKEN_TILES / 2;
  using Inbox = float4[ROUNDS][Mainloop::WARPS][HALF][WARP_TILES][WARP];

  const Problem<Half>& p;
  EpilogueBarriers& barriers;
  Half* staging;  // [token][PITCH]
  Inbox& inbox;
  int split;
  u32 phase = 0;
  float4 first_part[HALF][WARP_TILES];  // of two rounds, for this block's tokens

  DEVICE void init() {
    barriers.staging_full.init(CONSUMER_THREADS);
    barriers.staging_empty.init(STORERS);
    for (int round = 0; round < ROUNDS; round++) barriers.inbox_full[round].init(1);
  }

  DEVICE void start() {
    if (threadIdx.x < ROUNDS) barriers.inbox_full[threadIdx.x].arrive_expect_tx(sizeof(inbox[0]));
  }

  // Lane i loads for the warp's row i.
  DEVICE auto load(const LargeMTile& tile, int warp) const {
    return p.output.load(min(tile.first_row + warp * WARP_ROWS + lane_id(), p.rows - 1));
  }

  // A warp's own columns of the staging are free from when the tile before is stored, and have room for half its sums.
  struct Spill {
    static constexpr int FRAGMENTS = Mainloop::SPILLED, PIECES = WARP_ROWS / 8;
    static_assert(FRAGMENTS <= HALF * WARP_TILES, "the staging has too little room");
    Mbarrier& empty;
    u32 phase, address;

    DEVICE void acquire() const { empty.wait(phase); }
    DEVICE float4* at(int i) const { return &in_shared<float4>(address + i * (WARP / PIECES) * PITCH * sizeof(Half)); }
  };

  DEVICE Spill spill(int warp) const {
    const int token = lane_id() % (WARP / Spill::PIECES), piece = lane_id() / (WARP / Spill::PIECES);
    return {barriers.staging_empty, phase ^ 1, shared_address(staging + token * PITCH + warp * WARP_ROWS + piece * 8)};
  }

  DEVICE void take_first_part(const Sums& sums, int warp) {
    split ? swap_first_part<1>(sums, warp) : swap_first_part<0>(sums, warp);
  }

  DEVICE void finish(Sums& sums, LoadedTerms loaded, LargeMTile tile, bool is_last, int warp) {
    constexpr bool MAY_SPLIT = Mainloop::SPILLED == 0;
    if (MAY_SPLIT && ROUNDS == 1 && p.decomposition == WORKSPACE_SPLIT_K) return store_partials(sums, tile, warp);
    const RowTerms terms = p.output.terms(loaded, Mainloop::Weights::SHRINK);
    if (ROUNDS > 1 || (MAY_SPLIT && p.decomposition == CLUSTER_SPLIT_K)) {
      split ? add_peer<1>(sums, terms, warp) : add_peer<0>(sums, terms, warp);
      tile.first_token += split * (Mainloop::TOKENS / 2);
      tile.tokens = min(tile.tokens - split * (Mainloop::TOKENS / 2), Mainloop::TOKENS / 2);
    } else {
      barriers.staging_empty.wait(phase ^= 1);
      if (Mainloop::SPILLED) __syncwarp();
      stage_results<0, TOKEN_TILES>(sums, terms, warp);
    }
    if (!is_last) return barriers.staging_full.arrive();
    named_barrier_sync(1, CONSUMER_THREADS);  // with nothing left to overlap, more threads store faster
    store_staged<CONSUMER_THREADS>(tile, threadIdx.x);
  }

  // The spare warps store all tiles but the last. With two rounds there is one tile, and they send its first part.
  template <class Scheduler> DEVICE void store_tiles(Scheduler scheduler, LargeMTile tile) {
    if constexpr (ROUNDS > 1) return send_first_part();
    for (LargeMTile next; scheduler.next(next); tile = next, phase ^= 1) {
      barriers.staging_full.wait(phase);
      store_staged<STORERS>(tile, threadIdx.x % STORERS);
      barriers.staging_empty.arrive();
    }
  }

  DEVICE void store_partials(const Sums& sums, const LargeMTile& tile, int warp) {
    const Partials partials(p.tokens, p.rows);
    const int row_tile = tile.first_row / TILE_ROWS + warp * WARP_TILES;
    const u32 index = partials.index(split, tile.first_token / MMA_COLUMNS, row_tile);
    float4* first = p.workspace + index;
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++)
        if (t * MMA_COLUMNS < tile.tokens && row_tile + i < partials.row_tiles)
          first[(t * partials.row_tiles + i) * WARP] = as_vector(sums[i][t]);
  }

  // The spare warps send the peer's half during the second round, since a consumer would hold up the tensor cores. It
  // waits in inbox[1], which the peer overwrites only once it has received all of it.
  template <int SPLIT> DEVICE void swap_first_part(const Sums& sums, int warp) {
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        inbox[1][warp][t][i][lane_id()] = as_vector(sums[i][(1 - SPLIT) * HALF + t]);
        first_part[t][i] = as_vector(sums[i][SPLIT * HALF + t]);
      }
    barriers.staging_full.arrive();
  }

  DEVICE void send_first_part() {
    float4* const target = &inbox[0][0][0][0][0];
    const float4* const source = &inbox[1][0][0][0][0];
    barriers.staging_full.wait(0);
#pragma unroll 4
    for (int i = threadIdx.x % STORERS; i < sizeof(inbox[0]) / sizeof(float4); i += STORERS)
      st_async_to_rank(1 - split, target + i, source[i], barriers.inbox_full[0]);
  }

  // Each thread swaps half of its sums with the same thread of the other block.
  template <int SPLIT> DEVICE void add_peer(Sums& sums, RowTerms terms, int warp) {
    constexpr int LAST = ROUNDS - 1;
    if (ROUNDS > 1) barriers.inbox_full[0].wait(0);  // so the peer's first part has left
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        const float4 theirs = as_vector(sums[i][(1 - SPLIT) * HALF + t]);
        st_async_to_rank(1 - SPLIT, &inbox[LAST][warp][t][i][lane_id()], theirs, barriers.inbox_full[LAST]);
      }
    named_barrier_sync(1, CONSUMER_THREADS);  // all warps have left the mainloop
    barriers.inbox_full[LAST].wait(0);
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        float(&sum)[4] = sums[i][SPLIT * HALF + t];
        const auto part = [&](int number) {
          if (number / ROUNDS != SPLIT) return inbox[number % ROUNDS][warp][t][i][lane_id()];
          return number % ROUNDS == LAST ? as_vector(sum) : first_part[t][i];
        };
        assign(sum, add_parts<2 * ROUNDS, Mainloop::PART_CHAINS>(part));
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
