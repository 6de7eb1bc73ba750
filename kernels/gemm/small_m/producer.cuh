// The two producer warps of the small-M mainloop. On Hopper they use the TMA where they can; otherwise their lanes copy
// 16 bytes at a time with cp.async. Both leave the same bytes in a stage.
#pragma once
#include "gemm/small_m/config.cuh"
#include "ptx/pdl.cuh"

namespace metrale::gemm {

template <class Config> struct SmallMProducer {
  using Stage = typename Config::Stage;
  using Weights = typename Config::Weights;
  static constexpr int K_WARPS = Config::K_WARPS, LOAD_ARRIVALS = HOPPER ? 1 : WARP, GATHER_ARRIVALS = WARP;

  const SmallMOperands& from;
  typename Config::SharedStorage& shared;
  SmallMTile tile;
  PipelineState at;

  // Calls fill(stage, its barrier, its number along K) for each stage, once it is empty.
  template <class Fill> DEVICE void for_each_stage(Fill fill) {
#pragma unroll 1
    for (int number = tile.first_stage; number < tile.end_stage; number++, at.advance(Config::STAGES)) {
      shared.pipeline.wait_empty(at);
      fill(shared.stages[at.stage], shared.pipeline.full[at.stage], number);
    }
  }

  // Copies x from anywhere: lane i gives the row of the tile's token i, or -1 for zeros.
  DEVICE void gather_x(int own_row) {
    constexpr int ROUNDS = ceil_div(Config::TOKENS, 4);
    int rows[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) rows[i] = __shfl_sync(ALL_LANES, own_row, 4 * i + lane_id() / 8);
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
#pragma unroll
      for (int i = 0; i < ROUNDS; i++)
        if (const int token = 4 * i + lane_id() / 8; token < tile.tokens)
          weights::RowMajor::cp_async_row(stage.x, token, {from.x, from.tokens, from.columns}, rows[i], number);
      cp_async_mbarrier_arrive(full);
    });
  }

#if HOPPER
  template <class Use> DEVICE void for_each_weight_load(int number, Use use) const {
    Weights::template for_each_tma_load<K_WARPS>(tile.first_strip, number, from.columns, use);
  }

  DEVICE void prefetch_weights(int first, int count) const {
#pragma unroll 1
    for (int number = first; number < min(first + count, tile.end_stage); number++)
      if (elect_one()) for_each_weight_load(number, [&](int3 place, int) { tma_prefetch(from.weights_tma, place); });
  }

  DEVICE void load_weight_stage(Stage& stage, Mbarrier& full, int number) const {
    if (!elect_one()) return;
    full.arrive_expect_tx(sizeof(stage.weights));
    for_each_weight_load(number, [&](int3 place, int chunk) {
      tma_load(shared_address(stage.weights[chunk]), from.weights_tma, place, full, tile.reads_weights_once);
    });
  }

  DEVICE void load_x() {
    if (!Config::X_IS_RESIDENT && elect_one()) tma_prefetch_descriptor(from.x_tma);
    pdl_wait();
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
      if (Config::X_IS_RESIDENT && elect_one()) full.arrive();
      if (!Config::X_IS_RESIDENT && elect_one()) {
        full.arrive_expect_tx(sizeof(stage.x));
        const auto load = [&](int3 at, int chunk) { tma_load(shared_address(stage.x[chunk]), from.x_tma, at, full); };
        weights::RowMajor::for_each_load_of_rows<K_WARPS>(tile.first_token, number, from.columns, load);
      }
      if (number + 1 + from.timing.stages_after_trigger >= tile.end_stage) pdl_launch_dependents();
    });
  }
#else
  DEVICE void prefetch_weights(int, int) const {}

  DEVICE void load_weight_stage(Stage& stage, Mbarrier& full, int number) const {
    const weights::Matrix matrix = {from.weights, from.rows, from.columns};
    Weights::cp_async_strips(stage.weights, matrix, tile.first_strip, tile.strips, number);
    cp_async_mbarrier_arrive(full);
  }

  DEVICE void load_x() { gather_x(tile.first_token + lane_id()); }
#endif

  // An earlier kernel may be writing weights that the caller owns, so before pdl_wait those only move to L2.
  DEVICE void load_weights() {
    const int early = Weights::IS_LIBRARY_OWNED ? min(from.timing.early_stages, Config::STAGES - 1) : 0;
    if (!Weights::IS_LIBRARY_OWNED) prefetch_weights(tile.first_stage, from.timing.early_stages);
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
      if (HOPPER && number == tile.first_stage + early) {
        // An SM's loads queue in order. Everything waits for the first x, which must not queue behind more weights.
        if (early) shared.pipeline.wait_full({});
        else pdl_wait();
      }
      load_weight_stage(stage, full, number);
      if (number == tile.first_stage + Config::STAGES - 1) prefetch_weights(number + 1, from.timing.prefetched_stages);
    });
  }
};

}  // namespace metrale::gemm
