// From a dense job's sums to y. They pass through a patch of shared memory, which two spare warps
// store while the next job runs.
#pragma once
#include "gemm/many_rows/loop.cuh"
#include "gemm/output.cuh"

// How blocks work together. With few patches, K is split too, and a block then runs one job.
enum Teamwork : int {
  ALONE,
  SHARE_X,    // the two blocks of a cluster take neighbouring rows, and each copies half of x to both
  HALVE_K,    // the two blocks of a cluster swap partial sums, and each finishes half of the tokens
  WORKSPACE,  // partial sums go to global memory, for add_splits.cu
};

template <class Half> struct Product {
  Output<Half> output;
  float4* workspace;
  int tokens, rows, columns, splits;
  Teamwork teamwork;
};

struct FinisherBarriers { Mbarrier patch_filled, patch_stored, sums_landed; };

template <class Loop> struct DenseFinisher {
  using Half = typename Loop::Half;
  using Sums = typename Loop::template Sums<Loop::TOKEN_TILES>;
  static constexpr int TOKEN_TILES = Loop::TOKEN_TILES, WARP_TILES = Loop::WARP_TILES, ROWS = Loop::ROWS;
  static constexpr int MULTIPLIERS = Loop::MULTIPLIERS, STORERS = 2 * WARP;
  static constexpr int PATCH_PITCH = ROWS + 8;  // the padding spreads tokens over the banks

  // With HALVE_K, the peer's sums for this block's tokens. The patch lies in the idle ring then.
  using Inbox = float4[TOKEN_TILES / 2][WARP_TILES][MULTIPLIERS];

  const Product<Half>& p;
  FinisherBarriers& barriers;
  Half* patch;  // [token][PATCH_PITCH]
  Inbox& inbox;
  int split;
  u32 lap = 0;

  DEVICE void init() {
    barriers.patch_filled.init(MULTIPLIERS);
    barriers.patch_stored.init(STORERS);
    barriers.sums_landed.init(1);
  }

  DEVICE void start() {
    if (threadIdx.x == 0) barriers.sums_landed.arrive_expect_tx(sizeof(Inbox));
  }

  // Lane i loads for the warp's row i.
  DEVICE auto load(const Job& job, int warp) const {
    return p.output.load(min(job.first_row + warp * Loop::WARP_ROWS + lane_id(), p.rows - 1));
  }

  DEVICE void finish(Sums& sums, typename Output<Half>::Loaded loaded, Job job, bool is_last, int warp) {
    if (p.teamwork == WORKSPACE) return store_partials(sums, job, warp);
    const RowTerms terms = p.output.terms(loaded, Loop::Weights::SHRINK);
    if (p.teamwork == HALVE_K) {
      split ? add_peer<1>(sums, terms, warp) : add_peer<0>(sums, terms, warp);
      job.first_token += split * (Loop::TOKENS / 2);
      job.tokens = min(job.tokens - split * (Loop::TOKENS / 2), Loop::TOKENS / 2);
    } else {
      barriers.patch_stored.wait(lap ^= 1);
      fill_patch<0, TOKEN_TILES>(sums, terms, warp);
    }
    if (!is_last) return barriers.patch_filled.arrive();
    named_barrier_sync(1, MULTIPLIERS);  // with nothing left to overlap, more threads store faster
    store_patch<MULTIPLIERS>(job, threadIdx.x);
  }

  // Stores all jobs but the last.
  template <class Schedule> DEVICE void assist(Schedule schedule, Job job) {
    for (Job next; schedule.next(next); job = next, lap ^= 1) {
      barriers.patch_filled.wait(lap);
      store_patch<STORERS>(job, threadIdx.x % STORERS);
      barriers.patch_stored.arrive();
    }
  }

  DEVICE static float4 as_vector(const float (&sum)[4]) { return {sum[0], sum[1], sum[2], sum[3]}; }

  DEVICE void store_partials(const Sums& sums, const Job& job, int warp) {
    const Partials partials(p.tokens, p.rows);
    const int row_tile = job.first_row / TILE_ROWS + warp * WARP_TILES;
    float4* first = p.workspace + partials.index(split, job.first_token / MMA_COLUMNS, row_tile);
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        if (t * MMA_COLUMNS < job.tokens && row_tile + tile < partials.row_tiles)
          first[(t * partials.row_tiles + tile) * WARP] = as_vector(sums[tile][t]);
  }

  // Each thread swaps half of its sums with the same thread of the other block.
  template <int SPLIT> DEVICE void add_peer(Sums& sums, RowTerms terms, int warp) {
    constexpr int HALF = TOKEN_TILES / 2;
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        const float4 theirs = as_vector(sums[tile][(1 - SPLIT) * HALF + t]);
        st_async_to_rank(1 - SPLIT, &inbox[t][tile][threadIdx.x], theirs, barriers.sums_landed);
      }
    named_barrier_sync(1, MULTIPLIERS);  // all warps have left the ring
    barriers.sums_landed.wait(0);
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        const float4 other = inbox[t][tile][threadIdx.x];
        float(&sum)[4] = sums[tile][SPLIT * HALF + t];
        sum[0] += other.x, sum[1] += other.y, sum[2] += other.z, sum[3] += other.w;
      }
    fill_patch<SPLIT * HALF, HALF>(sums, terms, warp);
  }

  template <int FIRST, int COUNT> DEVICE void fill_patch(const Sums& sums, RowTerms terms, int warp) {
    const u32 corner = shared_address(patch + lane_id() % 8 * PATCH_PITCH + warp * Loop::WARP_ROWS + (lane_id() & 8));
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++) {
      const int row = tile * TILE_ROWS + lane_id() / 4;
      const RowTerms upper = terms.of_lane(row), lower = terms.of_lane(row + 8);
#pragma unroll
      for (int t = 0; t < COUNT; t++) {
        const float(&sum)[4] = sums[tile][FIRST + t];
        stmatrix_x2_trans(corner + (t * MMA_COLUMNS * PATCH_PITCH + tile * TILE_ROWS) * sizeof(Half),
                         round_to_pair<Half>(upper.apply(sum[0]), upper.apply(sum[1])),
                         round_to_pair<Half>(lower.apply(sum[2]), lower.apply(sum[3])));
      }
    }
  }

  template <int TEAM> DEVICE void store_patch(const Job& job, int member) {
    const int rows = min(ROWS, p.rows - job.first_row);
    Half* y = p.output.y + i64(job.first_token) * p.rows + job.first_row;
    if (p.rows % 8) {  // tokens start at any alignment
      for (int token = member / WARP; token < job.tokens; token += TEAM / WARP)
#pragma unroll
        for (int row = member % WARP; row < ROWS; row += WARP)
          if (row < rows) y[i64(token) * p.rows + row] = patch[token * PATCH_PITCH + row];
      return;
    }
    constexpr int PIECES = ROWS / 8, TOKENS_AT_ONCE = TEAM / PIECES;
    const int row = member % PIECES * 8;
    if (row >= rows || member >= TOKENS_AT_ONCE * PIECES) return;
#pragma unroll 4
    for (int token = member / PIECES; token < job.tokens; token += TOKENS_AT_ONCE)
      reinterpret_cast<uint4&>(y[i64(token) * p.rows + row]) =
          reinterpret_cast<const uint4&>(patch[token * PATCH_PITCH + row]);
  }
};
