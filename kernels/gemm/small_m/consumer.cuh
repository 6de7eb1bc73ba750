// A consumer warp of the small-M mainloop. It makes one part of the sums along K (gemm/order.cuh) for 16 or 32 rows, on
// mma.sync. Then all the warps of a strip of 32 rows share out its tokens, and add the parts.
#pragma once
#include "gemm/small_m/config.cuh"
#include "ptx/cluster.cuh"

namespace metrale::gemm {

template <class Config, bool X_IS_GATHERED = !HOPPER> struct SmallMConsumer {
  using Half = typename Config::Half;
  using Weights = typename Config::Weights;
  using Stage = typename Config::Stage;
  static constexpr int TOKEN_TILES = ceil_div(Config::TOKENS, MMA_COLUMNS), WARP_TILES = Config::WARP_TILES;
  static constexpr int STRIP_WARPS = Config::STRIP_WARPS, DEPTH = Config::DEPTH;
  // compute-sanitizer cannot follow one lane that speaks for its warp to a cp.async producer.
  static constexpr int ARRIVALS = X_IS_GATHERED ? WARP : 1;
  using Sums = float[WARP_TILES][TOKEN_TILES][4];

  const SmallMTile& tile;
  typename Config::SharedStorage& shared;
  int chain_stages;
  u32 warp;
  u32 strip = warp / STRIP_WARPS, rank = warp % STRIP_WARPS;  // among the strip's warps
  u32 k_warp = rank / Config::ROW_WARPS, first_tile = rank % Config::ROW_WARPS;

  // Where this lane reads in the first stage.
  struct Addresses {
    typename Weights::Lane weights;
    u32 x[2];  // for steps 0 and 1, and for 2 and 3
    Pipeline& pipeline;
  };

  DEVICE Addresses addresses() const {
    const Stage& stage = shared.stages[0];
    const void* chunk = stage.x[k_warp];
    if (Config::X_IS_RESIDENT)
      chunk = shared.resident_x + Config::first_chunk(chain_stages, tile.split, k_warp) * CHUNK;
    const auto x = [&](int half) {
      const int token = lane_id() % 8 % Config::TOKENS, piece = 4 * half + lane_id() / 8;
      return opaque(shared_address(chunk) + swizzled_offset(token, piece));
    };
    return {typename Weights::Lane(shared_address(stage.weights[k_warp][0][strip][first_tile])), {x(0), x(1)},
            in_shared<Pipeline>(uniform(shared_address(&shared.pipeline)))};
  }

  DEVICE static void multiply_chunk(Sums& sums, const Addresses& from, u32 offset, u32 x_offset) {
    Weights weights[WARP_TILES];
#pragma unroll
    for (int i = 0; i < WARP_TILES; i++) weights[i].load(from.weights, offset + i * Weights::TILE_BYTES);
    u32 b[TOKEN_TILES][4];  // for two steps
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++) {
      const int pair = step % 2 * 2;
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        if (pair == 0) ldmatrix_x4(b[t], from.x[step / 2] + x_offset + t * MMA_COLUMNS * CHUNK_BYTES);
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) {
        u32 a[4];
        weights[i].decode(step, a);
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++) mma<Half>(sums[i][t], a, b[t][pair], b[t][pair + 1]);
      }
    }
  }

  // Sums of rows and tokens that do not exist are made too, and dropped.
  DEVICE void multiply(Sums& sums, const Addresses& from, PipelineState& at) const {
    u32 resident_offset = 0;
    make_part<Config::PART_CHAINS>(sums, NoSpill{}, [&] {
      clear(sums);
#pragma unroll 1
      for (int left = chain_stages; left; left--, at.advance(Config::STAGES)) {
        from.pipeline.wait_full(at);
        const u32 offset = at.stage * sizeof(Stage), x_offset = Config::X_IS_RESIDENT ? resident_offset : offset;
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
          multiply_chunk(sums, from, offset + i * sizeof(Stage::weights[0][0]), x_offset + i * sizeof(Stage::x[0][0]));
        resident_offset += DEPTH * CHUNK_BYTES;
        __syncwarp();
        if (ARRIVALS == WARP || elect_one()) from.pipeline.empty[at.stage].arrive();
      }
    });
  }

  // Tokens are dealt in turn to the blocks of the cluster, and there to a strip's warps, to be finished.
  DEVICE static int own_tokens(const SmallMTile& tile) {
    return u32(tile.tokens - tile.split + Config::SPLITS - 1) / Config::SPLITS;
  }

  DEVICE void send(const Sums& sums) const {
    using Rows = Conditional<WARP_TILES == 1, float2, float4>;
#pragma unroll
    for (int i = 0; i < (Config::TOKENS == 1 ? 1 : 2 * TOKEN_TILES); i++) {
      const int t = i / 2, odd = i % 2;
      const u32 token = t * MMA_COLUMNS + lane_id() % 4 * 2 + odd;
      if (token >= tile.tokens) continue;
      Rows rows;
      rows.x = sums[0][t][odd], rows.y = sums[0][t][odd + 2];
      if constexpr (WARP_TILES == 2) rows.z = sums[1][t][odd], rows.w = sums[1][t][odd + 2];
      float* row_sums = shared.inbox[tile.split * Config::K_WARPS + k_warp][strip][token / Config::SPLITS];
      Rows* slot = reinterpret_cast<Rows*>(row_sums + first_tile * TILE_ROWS) + lane_id() / 4;
      if constexpr (Config::SPLITS == 1) *slot = rows;
#if HOPPER
      else st_async_to_rank(token % Config::SPLITS, slot, rows, shared.inbox_full);
#endif
    }
  }

  // Calls use(turn, token of the block) for each token that this warp finishes.
  static constexpr int TURNS = ceil_div(Config::OWN_TOKENS, STRIP_WARPS);
  template <class Use> DEVICE void for_own_tokens(Use use) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (const int own = turn * STRIP_WARPS + rank; own < own_tokens(tile))
        use(turn, i64(own * Config::SPLITS + tile.split));
  }

  // A lane finishes one row, and calls store(turn, token, result).
  template <class Terms, class Store> DEVICE void finish(Terms terms, Store store) const {
    const int place = Config::place_of(lane_id());
    float totals[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int own = turn * STRIP_WARPS + rank;
      totals[turn] = add_parts<Config::PARTS, Config::PART_CHAINS>([&](int part) {
        return own < own_tokens(tile) ? shared.inbox[part][strip][own][place] : 0.f;
      });
    }
    for_own_tokens([&](int turn, i64 token) { store(turn, token, round_to<Half>(terms.apply(totals[turn]))); });
  }
};

}  // namespace metrale::gemm
