// One projection of all experts, for many tokens each: a grouped GEMM on the large-M mainloop, which states the warps'
// roles and the barriers (gemm/large_m/mainloop.cuh).
//
// Shapes: x [x_rows][columns], weights [experts x expert_strips x 32][columns], y [sorted rows][width].
// Sorted rows are the tokens' top-k choices in the order of their experts, and a group is a run of one expert's.
// Traits: those of the mainloop and of ExpertEpilogue, and TokenId. If that is Absent, x is in the sorted order.
// Grid: a persistent block for each SM. A tile is some rows of one expert, for one of the listed groups.
#pragma once
#include "gemm/large_m/mainloop.cuh"
#include "moe/epilogue.cuh"
#include "moe/routing.cuh"

#if HOPPER
namespace metrale::moe {

using gemm::LargeMMainloop, gemm::LargeMTile, gemm::TmaLoad;

template <class Traits> struct LargeMParams {
  TmaDescriptor weights_tma, x_tma[Traits::TOKENS / LargeMMainloop<Traits>::WIDTH_STEP];  // one for each width
  ExpertEpilogue<Traits> epilogue;
  const Group* groups;
  const u8* x;
  IndexArray<const typename Traits::TokenId> token_ids;  // each sorted row's row of x
  int x_rows, most_groups, columns, stages, reads_weights_once;
};

// Neighbouring blocks take the same group, and so share its x in the L2 cache.
template <class Traits> struct LargeMTileScheduler {
  using Mainloop = LargeMMainloop<Traits>;
  static constexpr bool VARIES_WIDTH = true, GATHERS_X = is_given<typename Traits::TokenId>;
  const LargeMParams<Traits>& params;
  u32 index, blocks;
  u32 expert_rows = params.epilogue.expert_strips * STRIP_ROWS;
  const u8* x = params.x;
  int x_rows = params.x_rows, columns = params.columns;
  Group coming;  // read one tile ahead, to hide the wait

  DEVICE u32 row_blocks() const { return ceil_div(expert_rows, Mainloop::ROWS); }
  DEVICE void look_ahead() {
    coming = index / row_blocks() < params.most_groups ? params.groups[index / row_blocks()] : Group{};
  }

  DEVICE bool next(LargeMTile& tile) {
    const Group group = {int(uniform(coming.expert)), int(uniform(coming.first_row)), int(uniform(coming.rows))};
    if (group.rows == 0) return false;
    const int first_row = index % row_blocks() * Mainloop::ROWS;
    tile = {first_row, group.first_row, group.rows, int(group.expert * expert_rows) + first_row};
    index += blocks;
    look_ahead();
    return true;
  }

  DEVICE TmaLoad x_of(const LargeMTile& tile) const {
    const u32 steps = ceil_div(tile.tokens, Mainloop::WIDTH_STEP);
    return {params.x_tma[steps - 1], steps * Mainloop::WIDTH_STEP * CHUNK_BYTES};
  }

  DEVICE int x_row(const LargeMTile& tile, int token) const {
    return token < tile.tokens ? params.token_ids.within(tile.first_token + token, 0, x_rows) : -1;
  }

  DEVICE TmaLoad weights_of(const LargeMTile&) const { return {params.weights_tma, sizeof(Mainloop::Stage::weights)}; }
};

// Each lane stores its fragments straight from its registers.
template <class Traits> struct LargeMEpilogue {
  const ExpertEpilogue<Traits>& output;

  DEVICE void init() {}
  DEVICE void start() {}
  DEVICE void store_tiles(LargeMTileScheduler<Traits>, LargeMTile) {}

  DEVICE static int fragment_of(const LargeMTile& tile, int warp) {
    return tile.first_row / 4 + warp * STRIP_FRAGMENTS + lane_id() / 4;
  }

  DEVICE auto load(const LargeMTile& tile, int warp) const {
    return output.load(u32(tile.weight_row) / (output.expert_strips * STRIP_ROWS), fragment_of(tile, warp));
  }

  template <int TILES, class Loaded>
  DEVICE void finish(const float (&sums)[STRIP_TILES][TILES][4], const Loaded& loaded, const LargeMTile& tile, bool,
                     int warp) const {
    const Fragment multipliers = output.multipliers(loaded);
    const int fragment = fragment_of(tile, warp);
    // Hidden from the compiler, which would keep a register for each token across the mainloop.
    const int first = opaque(tile.first_token + lane_id() % 4 * 2), count = tile.first_token + tile.tokens - first;

#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const int t = i / 2, odd = i % 2, token = t * MMA_COLUMNS + odd;
      if (i % 4 == 0 && t * MMA_COLUMNS >= tile.tokens) break;  // also bounds the registers in use
      const Fragment rows = {sums[0][t][odd], sums[0][t][odd + 2], sums[1][t][odd], sums[1][t][odd + 2]};
      output.store(first + token, fragment, output.scaled(rows, multipliers), token < count && output.exists(fragment));
    }
  }
};

template <class Traits>
__global__ void __launch_bounds__(LargeMMainloop<Traits>::THREADS, 1)
    grouped_gemm_large_m(const __grid_constant__ LargeMParams<Traits> params) {
  using Mainloop = LargeMMainloop<Traits>;
  static_assert(sizeof(Pipeline) <= Traits::BARRIER_BYTES, "the host leaves too little room after the stages");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto* stages = reinterpret_cast<typename Mainloop::Stage*>(shared_bytes);
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(stages + params.stages);
  LargeMTileScheduler<Traits> scheduler = {params, blockIdx.x, gridDim.x};
  pdl_wait();
  scheduler.look_ahead();
  const int chunks = ceil_div(params.columns, CHUNK);  // an expert's sum is one chain
  const gemm::LargeMSettings settings = {params.stages, 0, chunks, chunks, bool(params.reads_weights_once)};
  Mainloop{pipeline, stages, settings}.run(scheduler, LargeMEpilogue<Traits>{params.epilogue});
}

}  // namespace metrale::moe
#endif
