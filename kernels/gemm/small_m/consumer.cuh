// A consumer warp of the small-M mainloop. It multiplies one strip of 32 rows by every K_WARPS-th chunk of 64 columns
// on mma.sync, and then helps to add the partial sums, in the order (split, warp along K).
#pragma once
#include "gemm/small_m/config.cuh"
#include "ptx/cluster.cuh"

namespace metrale::gemm {

template <class Config, bool X_IS_GATHERED = !HOPPER> struct SmallMConsumer {
  using Half = typename Config::Half;
  using Weights = typename Config::Weights;
  static constexpr int TOKEN_TILES = ceil_div(Config::TOKENS, MMA_COLUMNS);
  // compute-sanitizer cannot follow one lane that speaks for its warp to a cp.async producer.
  static constexpr int ARRIVALS = X_IS_GATHERED ? WARP : 1;
  using Sums = float[STRIP_TILES][TOKEN_TILES][4];

  const SmallMTile& tile;
  typename Config::SharedStorage& shared;
  int strip, k_warp;

  // Where this lane reads in the first stage.
  struct Addresses {
    typename Weights::Lane weights;
    u32 x[2];  // for steps 0 and 1, and for 2 and 3
    Pipeline& pipeline;
  };

  DEVICE Addresses addresses() const {
    const typename Config::Stage& stage = shared.stages[0];
    const void* chunk = stage.x[k_warp];
    if (Config::X_IS_RESIDENT) chunk = shared.resident_x + (tile.first_stage * Config::K_WARPS + k_warp) * CHUNK;
    const auto x = [&](int half) {
      const int token = lane_id() % 8 % Config::TOKENS, piece = 4 * half + lane_id() / 8;
      return opaque(shared_address(chunk) + swizzled_offset(token, piece));
    };
    return {typename Weights::Lane(shared_address(stage.weights[k_warp][strip])), {x(0), x(1)},
            in_shared<Pipeline>(uniform(shared_address(&shared.pipeline)))};
  }

  DEVICE static void multiply_chunk(Sums& sums, const Addresses& from, u32 offset, u32 x_offset) {
    Weights weights[STRIP_TILES];
#pragma unroll
    for (int i = 0; i < STRIP_TILES; i++) weights[i].load(from.weights, offset + i * Weights::TILE_BYTES);
    u32 b[TOKEN_TILES][4];  // for two steps
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++) {
      const int pair = step % 2 * 2;
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        if (pair == 0) ldmatrix_x4(b[t], from.x[step / 2] + x_offset + t * MMA_COLUMNS * CHUNK_BYTES);
#pragma unroll
      for (int i = 0; i < STRIP_TILES; i++) {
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
#pragma unroll 1
    for (int left = tile.end_stage - tile.first_stage; left; left--, at.advance(Config::STAGES)) {
      from.pipeline.wait_full(at);
      const u32 offset = at.stage * sizeof(typename Config::Stage);
      multiply_chunk(sums, from, offset, Config::X_IS_RESIDENT ? resident_offset : offset);
      resident_offset += Config::K_WARPS * CHUNK_BYTES;
      __syncwarp();
      if (ARRIVALS == WARP || elect_one()) from.pipeline.empty[at.stage].arrive();
    }
  }

  // Tokens are dealt in turn to the blocks of the cluster, and there to the warps along K, to be finished.
  DEVICE static int own_tokens(const SmallMTile& tile) {
    return u32(tile.tokens - tile.split + Config::SPLITS - 1) / Config::SPLITS;
  }

  DEVICE void send(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < (Config::TOKENS == 1 ? 1 : 2 * TOKEN_TILES); i++) {
      const int t = i / 2, odd = i % 2;
      const u32 token = t * MMA_COLUMNS + lane_id() % 4 * 2 + odd;
      if (token >= tile.tokens) continue;
      const float4 rows = {sums[0][t][odd], sums[0][t][odd + 2], sums[1][t][odd], sums[1][t][odd + 2]};
      float* row_sums = shared.inbox[tile.split * Config::K_WARPS + k_warp][strip][token / Config::SPLITS];
      float4* slot = reinterpret_cast<float4*>(row_sums) + lane_id() / 4;
      if constexpr (Config::SPLITS == 1) *slot = rows;
#if HOPPER
      else st_async_to_rank(token % Config::SPLITS, slot, rows, shared.inbox_full);
#endif
    }
  }

  // Calls use(turn, token of the block) for each token that this warp finishes.
  static constexpr int TURNS = ceil_div(Config::OWN_TOKENS, Config::K_WARPS);
  template <class Use> DEVICE void for_own_tokens(Use use) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (const int own = turn * Config::K_WARPS + k_warp; own < own_tokens(tile))
        use(turn, i64(own * Config::SPLITS + tile.split));
  }

  // A lane finishes one row, and calls store(turn, token, result).
  template <class Terms, class Store> DEVICE void finish(Terms terms, Store store) const {
    const int place = lane_id() % 8 * 4 + lane_id() / 8;
    float totals[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int own = turn * Config::K_WARPS + k_warp;
      totals[turn] = -0.f;
#pragma unroll
      for (int part = 0; part < Config::SPLITS * Config::K_WARPS; part++)
        if (own < own_tokens(tile)) totals[turn] += shared.inbox[part][strip][own][place];
    }
    for_own_tokens([&](int turn, i64 token) { store(turn, token, round_to<Half>(terms.apply(totals[turn]))); });
  }
};

}  // namespace metrale::gemm
