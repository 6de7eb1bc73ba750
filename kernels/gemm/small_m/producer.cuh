// The two producer warps of the small-M mainloop. On Hopper they use the TMA where they can; otherwise their lanes copy
// 16 bytes at a time with cp.async. Both leave the same bytes in a stage.
#pragma once
#include "gemm/small_m/config.cuh"
#include "ptx/pdl.cuh"

namespace metrale::gemm {

template <class Config> struct SmallMProducer {
  using Stage = typename Config::Stage;
  using Weights = typename Config::Weights;
  static constexpr int DEPTH = Config::DEPTH, LOAD_ARRIVALS = HOPPER ? 1 : WARP, GATHER_ARRIVALS = WARP;

  const SmallMOperands& from;
  typename Config::SharedStorage& shared;
  SmallMTile tile;
  PipelineState at;

  DEVICE int tile_stages() const { return Config::PART_CHAINS * from.chain_stages; }

  // Calls fill(stage, its barrier, its number along K) for each stage, once it is empty.
  template <class Fill> DEVICE void for_each_stage(Fill fill) {
#pragma unroll 1
    for (int number = 0; number < tile_stages(); number++, at.advance(Config::STAGES)) {
      shared.pipeline.wait_empty(at);
      fill(shared.stages[at.stage], shared.pipeline.full[at.stage], number);
    }
  }

  // Calls use(k_warp, first chunk) for each run of DEPTH chunks in a stage.
  template <class Use> DEVICE void for_each_run(int number, Use use) const {
#pragma unroll
    for (int k_warp = 0; k_warp < Config::K_WARPS; k_warp++)
      use(k_warp, Config::first_chunk(from.chain_stages, tile.split, k_warp) + number * DEPTH);
  }

  // Copies x from anywhere: lane i gives the row of the tile's token i, or -1 for zeros.
  DEVICE void gather_x(int own_row) {
    constexpr int ROUNDS = ceil_div(Config::TOKENS, 4);
    const weights::Matrix x = {from.x, from.tokens, from.columns};
    int rows[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) rows[i] = __shfl_sync(ALL_LANES, own_row, 4 * i + lane_id() / 8);
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
#pragma unroll
      for (int i = 0; i < ROUNDS; i++)
        if (const int token = 4 * i + lane_id() / 8; token < tile.tokens)
          for_each_run(number, [&](int k_warp, int chunk) {
            weights::RowMajor::cp_async_row(stage.x[k_warp], token, x, rows[i], chunk);
          });
      cp_async_mbarrier_arrive(full);
    });
  }

#if HOPPER
  // Calls use(coordinates, k_warp, chunk of its run).
  template <class Use> DEVICE void for_each_weight_load(int number, Use use) const {
    for_each_run(number, [&](int k_warp, int first) {
      const auto load = [&](int3 place, int chunk) { use(place, k_warp, chunk); };
      Weights::template for_each_tma_load<DEPTH>(tile.first_strip, first, from.columns, load);
    });
  }

  DEVICE void prefetch_weights(int first, int count) const {
#pragma unroll 1
    for (int number = first; number < min(first + count, tile_stages()); number++)
      if (elect_one())
        for_each_weight_load(number, [&](int3 place, int, int) { tma_prefetch(from.weights_tma, place); });
  }

  DEVICE void load_weight_stage(Stage& stage, Mbarrier& full, int number) const {
    if (!elect_one()) return;
    full.arrive_expect_tx(sizeof(stage.weights));
    for_each_weight_load(number, [&](int3 place, int k_warp, int chunk) {
      tma_load(shared_address(stage.weights[k_warp][chunk]), from.weights_tma, place, full, tile.reads_weights_once);
    });
  }

  DEVICE void load_x() {
    if (!Config::X_IS_RESIDENT && elect_one()) tma_prefetch_descriptor(from.x_tma);
    pdl_wait();
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
      if (Config::X_IS_RESIDENT && elect_one()) full.arrive();
      if (!Config::X_IS_RESIDENT && elect_one()) {
        full.arrive_expect_tx(sizeof(stage.x));
        for_each_run(number, [&](int k_warp, int first) {
          const auto load = [&](int3 at, int i) { tma_load(shared_address(stage.x[k_warp][i]), from.x_tma, at, full); };
          weights::RowMajor::for_each_load_of_rows<DEPTH>(tile.first_token, first, from.columns, load);
        });
      }
      if (number + 1 + from.timing.stages_after_trigger >= tile_stages()) pdl_launch_dependents();
    });
  }
#else
  DEVICE void prefetch_weights(int, int) const {}

  DEVICE void load_weight_stage(Stage& stage, Mbarrier& full, int number) const {
    const weights::Matrix matrix = {from.weights, from.rows, from.columns};
    for_each_run(number, [&](int k_warp, int chunk) {
      Weights::cp_async_strips(stage.weights[k_warp], matrix, tile.first_strip, tile.strips, chunk);
    });
    cp_async_mbarrier_arrive(full);
  }

  DEVICE void load_x() { gather_x(tile.first_token + lane_id()); }
#endif

  // An earlier kernel may be writing weights that the caller owns, so before pdl_wait those only move to L2.
  DEVICE void load_weights() {
    const int early = Weights::IS_LIBRARY_OWNED ? min(from.timing.early_stages, Config::STAGES - 1) : 0;
    if (!Weights::IS_LIBRARY_OWNED) prefetch_weights(0, from.timing.early_stages);
    for_each_stage([&](Stage& stage, Mbarrier& full, int number) {
      if (HOPPER && number == early) {
        // An SM's loads queue in order. Everything waits for the first x, which must not queue behind more weights.
        if (early) shared.pipeline.wait_full({});
        else pdl_wait();
      }
      load_weight_stage(stage, full, number);
      if (number == Config::STAGES - 1) prefetch_weights(number + 1, from.timing.prefetched_stages);
    });
  }
};

}  // namespace metrale::gemm
