// The first half of attention over the FP8 cache: the scores, shared out by row.
//
// Shapes: queries [query][head][HEAD_DIMS], and rows in a Traits::Format. The scores go to the workspace (scores_of).
// Grid: x is HEADS of a query's heads. The blocks along y take the query's tiles in turn, TILES at a time.
// Warps: two for each of those tiles. A warp copies 16 rows to shared memory of its own, dequantises them into
// registers, and multiplies them by the queries.
// Barriers: the block's, once, for the queries.
#pragma once
#include "fp8kv/attention/tile_loader.cuh"
#include "fp8kv/attention/transposed.cuh"
#include "ptx/pdl.cuh"

namespace metrale::fp8kv {

template <class Traits> struct Scores {
  using Format = typename Traits::Format;
  using Stored = StoredTile<Format, 1>;
  using Product = TransposedProduct<Traits::HEADS>;
  static constexpr int HEADS = Traits::HEADS, TILES = Traits::TILES, THREADS = 2 * TILES * WARP;
  static constexpr int CODE_DIMS = Format::CODE_DIMS, CODE_SLICES = Format::CODE_SLICES;
  static constexpr int SLICES = CODE_SLICES + Format::ROPE_SLICES, STEPS = SLICE / MMA_DEPTH;
  static constexpr int RANGES = ceil_div(SLICES * SLICE, RANGE_DIMS);
  static_assert(RANGES <= 8 && (TILES % 2 == 0 || !Product::USES_WGMMA));
  using Queries = SwizzledTile<HEADS, SLICES * SLICE>;  // zeros fill the slices, as they do in a stored tile

  struct Shared {
    Queries queries;
    Stored tiles[TILES];
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");

  static DEVICE void copy_queries(Queries& queries, const Task<Traits>& task) {
    constexpr int PIECES = SLICE / PIECE;
    const int piece = threadIdx.x % PIECES;
#pragma unroll 1
    for (int head = threadIdx.x / PIECES; head < HEADS; head += THREADS / PIECES) {
      u8* const row = reinterpret_cast<u8*>(const_cast<BF16*>(task.params.queries)) +
                      task.output_row(head) * Format::HEAD_DIMS * sizeof(BF16);
      const Span<HalfPiece, CODE_DIMS, Format::IS_ALIGNED> codes = {row};
      const Span<HalfPiece, Format::ROPE_DIMS, Format::IS_ALIGNED> rope = {row + CODE_DIMS * sizeof(BF16)};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        void* const destination = &queries.piece(head, slice, piece);
        if (slice < CODE_SLICES) copy_unit(destination, codes, slice * PIECES + piece);
        else copy_unit(destination, rope, (slice - CODE_SLICES) * PIECES + piece);
      }
    }
  }

  static DEVICE void decode(u32 (&keys)[STEPS][4], const Stored& stored, int first_row, int slice) {
    if (slice >= CODE_SLICES) {
      const auto* const units = stored.units[first_row + lane_id() % MMA_ROWS] + lane_id() / MMA_ROWS;
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        ldmatrix_x4(keys[step], shared_address(units + Stored::CODE_UNITS + 8 * (slice - CODE_SLICES) + 2 * step));
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_g();
      const u16* const codes = reinterpret_cast<const u16*>(stored.units[row] + 4 * slice) + lane_t();
      const float scale = stored.scale(row, slice);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        // An infinite scale would make NaN of the zeros after the last code.
        const int left = CODE_DIMS % SLICE ? CODE_DIMS - slice * SLICE - 8 * i - 2 * lane_t() : 2;
        const u32 kept = left > 1 ? ~0u : left == 1 ? 0xFFFF : 0;
        keys[i / 2][i % 2 * 2 + half] = decode_codes<Format>(codes[4 * i], scale) & kept;
      }
    }
  }

  static DEVICE void multiply(typename Product::Sums& products, const Stored& stored, int first_row,
                              const Queries& queries) {
    typename Product::Sums sums[RANGES] = {};
    Product::pin_sums(sums);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 keys[STEPS][4];
      decode(keys, stored, first_row, slice);
      Product::start(sums[slice * SLICE / RANGE_DIMS], keys, queries, slice * STEPS);
      Product::template wait<1>();
    }
    Product::template wait<0>();
    Product::pin_sums(sums);
#pragma unroll
    for (int i = 0; i < HEADS / 2; ++i)  // adding -0 changes nothing, so the compiler drops it
      products[i / 4][i % 4] = pairwise_sum<8>([&](int n) { return n < RANGES ? sums[n][i / 4][i % 4] : -0.f; });
  }
};

template <class Traits>
__global__ void __launch_bounds__(Scores<Traits>::THREADS, 1)
    fp8_attention_scores(const __grid_constant__ AttentionParams<Traits> params) {
  using K = Scores<Traits>;
  auto& shared = dynamic_shared<typename K::Shared>();
  const Task<Traits> task(params, blockIdx.x);
  const int warp = warp_id(), half = warp % 2, first_row = half * MMA_ROWS;
  auto& stored = shared.tiles[warp / 2];
  RowLocator<Traits> locator(task);
  TileLoader<Traits, 2> loader(half, blockIdx.y * K::TILES + warp / 2, gridDim.y * K::TILES);
  pdl_wait();
  pdl_launch_dependents();  // only now, so that values.cu may read the cache while this kernel runs

  const u32 tiles = ceil_div(locator.read_bounds(), SCORE_TILES) * SCORE_TILES;
  auto load = [&](u32 turn) {
    if (loader.tile(turn) >= tiles) return;
    loader.find(locator, turn);
    loader.load(stored, task, turn);
  };
  K::copy_queries(shared.queries, task);
  load(0);
  cp_async_wait_all();
  K::Product::publish();
  __syncthreads();

#pragma unroll 1
  for (u32 turn = 0; loader.tile(turn) < tiles; ++turn) {
    typename K::Product::Sums products;
    K::multiply(products, stored, first_row, shared.queries);
    const bool is_valid[2] = {stored.is_valid[first_row + lane_g()], stored.is_valid[first_row + lane_g() + 8]};
    __syncwarp();
    load(turn + 1);

    float2* const scores = reinterpret_cast<float2*>(scores_of(task, loader.tile(turn), half, 2 * lane_t())) + lane_g();
#pragma unroll
    for (int i = 0; i < K::HEADS / 4; ++i) {
      const int head = i / 2 * MMA_COLUMNS + i % 2;
      auto score = [&](int row) { return is_valid[row] ? products[i / 2][2 * row + i % 2] * params.factor : MASKED; };
      const float2 pair = {score(0), score(1)};
      if (head + 2 * lane_t() < task.heads) scores[head * MMA_ROWS / 2] = pair;
    }
    cp_async_wait_all();
    __syncwarp();
  }
}

}  // namespace metrale::fp8kv
