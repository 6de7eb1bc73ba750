// A warp that multiplies one strip by every WAYS-th chunk, and then helps to add the partial sums.
#pragma once
#include "ptx/cluster.cuh"
#include "gemm/few_rows/layout.cuh"

template <class L, bool X_IS_GATHERED = !HOPPER> struct Consumer {
  using Half = typename L::Half;
  using Weights = typename L::Weights;
  static constexpr int TOKEN_TILES = ceil_div(L::TOKENS, MMA_COLUMNS);
  // compute-sanitizer cannot follow one lane that speaks for its warp to a cp.async producer.
  static constexpr int ARRIVALS = X_IS_GATHERED ? WARP : 1;
  using Sums = float[STRIP_TILES][TOKEN_TILES][4];

  const Work& work;
  typename L::Memory& memory;
  int strip, way;

  // Where this lane reads in the first stage.
  struct Addresses {
    typename Weights::Lane weights;
    u32 x[2];  // for steps 0 and 1, and for 2 and 3
    Pipeline& ring;
  };

  DEVICE Addresses addresses() const {
    const typename L::Stage& stage = memory.stages[0];
    const void* chunk = stage.x[way];
    if (L::HOLDS_X) chunk = memory.held_x + (work.first_stage * L::WAYS + way) * CHUNK;
    const auto x = [&](int half) {
      const int token = lane_id() % 8 % L::TOKENS, piece = 4 * half + lane_id() / 8;
      return opaque(shared_address(chunk) + swizzled_offset(token, piece));
    };
    return {typename Weights::Lane(shared_address(stage.weights[way][strip])), {x(0), x(1)},
            in_shared<Pipeline>(uniform(shared_address(&memory.ring)))};
  }

  DEVICE static void multiply_chunk(Sums& sums, const Addresses& from, u32 offset, u32 x_offset) {
    Weights weights[STRIP_TILES];
#pragma unroll
    for (int tile = 0; tile < STRIP_TILES; tile++) weights[tile].load(from.weights, offset + tile * Weights::BYTES);
    u32 b[TOKEN_TILES][4];  // for two steps
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; step++) {
      const int pair = step % 2 * 2;
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        if (pair == 0) ldmatrix_x4(b[t], from.x[step / 2] + x_offset + t * MMA_COLUMNS * CHUNK_BYTES);
#pragma unroll
      for (int tile = 0; tile < STRIP_TILES; tile++) {
        u32 a[4];
        weights[tile].operand(step, a);
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++) mma<Half>(sums[tile][t], a, b[t][pair], b[t][pair + 1]);
      }
    }
  }

  // Sums of rows and tokens that do not exist are made too, and dropped.
  DEVICE void multiply(Sums& sums, const Addresses& from, PipelineState& at) const {
    u32 held_offset = 0;
#pragma unroll 1
    for (int left = work.end_stage - work.first_stage; left; left--, at.advance(L::STAGES)) {
      from.ring.wait_full(at);
      const u32 offset = at.stage * sizeof(typename L::Stage);
      multiply_chunk(sums, from, offset, L::HOLDS_X ? held_offset : offset);
      held_offset += L::WAYS * CHUNK_BYTES;
      __syncwarp();
      if (ARRIVALS == WARP || elect_one()) from.ring.empty[at.stage].arrive();
    }
  }

  // Tokens are dealt in turn to the blocks of the cluster, and there to the ways, to be finished.
  DEVICE static int own_tokens(const Work& work) {
    return u32(work.tokens - work.split + L::SPLITS - 1) / L::SPLITS;
  }

  DEVICE void send(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < (L::TOKENS == 1 ? 1 : 2 * TOKEN_TILES); i++) {
      const int t = i / 2, odd = i % 2;
      const u32 token = t * MMA_COLUMNS + lane_id() % 4 * 2 + odd;
      if (token >= work.tokens) continue;
      const float4 rows = {sums[0][t][odd], sums[0][t][odd + 2], sums[1][t][odd], sums[1][t][odd + 2]};
      float* row_sums = memory.inbox[work.split * L::WAYS + way][strip][token / L::SPLITS];
      float4* slot = reinterpret_cast<float4*>(row_sums) + lane_id() / 4;
      if constexpr (L::SPLITS == 1) *slot = rows;
#if HOPPER
      else st_async_to_rank(token % L::SPLITS, slot, rows, memory.sums_landed);
#endif
    }
  }

  // Calls use(turn, token of the block) for each token that this warp finishes.
  static constexpr int TURNS = ceil_div(L::OWN_TOKENS, L::WAYS);
  template <class Use> DEVICE void for_own_tokens(Use use) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (const int own = turn * L::WAYS + way; own < own_tokens(work)) use(turn, i64(own * L::SPLITS + work.split));
  }

  // A lane finishes one row, and calls store(turn, token, result).
  template <class Terms, class Store> DEVICE void finish(Terms terms, Store store) const {
    const int place = lane_id() % 8 * 4 + lane_id() / 8;
    float totals[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int own = turn * L::WAYS + way;
      totals[turn] = -0.f;
#pragma unroll
      for (int part = 0; part < L::SPLITS * L::WAYS; part++)
        if (own < own_tokens(work)) totals[turn] += memory.inbox[part][strip][own][place];
    }
    for_own_tokens([&](int turn, i64 token) { store(turn, token, round_to<Half>(terms.apply(totals[turn]))); });
  }
};
