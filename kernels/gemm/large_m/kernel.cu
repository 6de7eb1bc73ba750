// y = x * w^T for large M, on Hopper. mainloop.cuh states the warps' roles and the pipeline.
//
// Shapes: x [tokens][columns], w [rows][columns], y [tokens][rows].
// Traits: the mainloop's, BLOCKS_PER_SM, and the host's BARRIER_BYTES and EPILOGUE_BYTES.
// Grid: (split of K or block of a multicast pair, persistent block), as the Problem's Decomposition says.
// Barriers: the pipeline, the EpilogueBarriers, and named barrier 1 among the consumers.
#pragma once
#include "gemm/large_m/epilogue.cuh"

#if HOPPER
namespace metrale::gemm {

// The TMA is slow to make zeros for rows outside a matrix, so the last tile in each direction has a descriptor whose
// loads end where the matrix does. Its sums past the end are dropped.
struct LargeMDescriptors {
  TmaDescriptor x, weights, last_x, last_weights;
  u32 last_x_bytes, last_weight_bytes;
};

template <class Half> struct LargeMParams {
  LargeMDescriptors tma;
  Problem<Half> problem;
  int stages, band, reads_weights_once;
};

// Deals tiles in turn to the blocks, or to their pairs. The order runs down the rows in bands of a few tiles of tokens,
// so that the tiles in progress share both weights and x in the L2 cache.
template <class Mainloop> struct LargeMTileScheduler {
  static constexpr bool VARIES_WIDTH = false, GATHERS_X = false;
  static constexpr int TOKENS = Mainloop::TOKENS, ROWS = Mainloop::ROWS;
  const LargeMDescriptors& tma;
  const Problem<typename Mainloop::Half>& p;
  int band;
  u32 index, stride, rank_in_pair;

  DEVICE bool next(LargeMTile& tile) {
    const bool multicasts = p.decomposition == MULTICAST;
    const u32 token_blocks = ceil_div(u32(p.tokens), TOKENS);
    const u32 row_blocks = multicasts ? ceil_div(u32(p.rows), 2 * ROWS) : ceil_div(u32(p.rows), ROWS);
    if (index >= token_blocks * row_blocks) return false;
    const u32 first_in_band = index / (band * row_blocks) * band, within = index - first_in_band * row_blocks;
    const u32 width = min(band, token_blocks - first_in_band), row_block = within / width;
    tile.first_row = tile.weight_row = (multicasts ? 2 * row_block + rank_in_pair : row_block) * ROWS;
    tile.first_token = (first_in_band + within % width) * TOKENS;
    tile.tokens = min(TOKENS, p.tokens - tile.first_token);
    index += stride;
    return true;
  }

  DEVICE TmaLoad x_of(const LargeMTile& tile) const {
    const bool is_last = tile.first_token + TOKENS >= p.tokens;
    return {is_last ? tma.last_x : tma.x, is_last ? tma.last_x_bytes : u32(sizeof(Mainloop::Stage::x))};
  }

  DEVICE TmaLoad weights_of(const LargeMTile& tile) const {
    const bool is_last = tile.first_row + ROWS >= p.rows;
    return {is_last ? tma.last_weights : tma.weights,
            is_last ? tma.last_weight_bytes : u32(sizeof(Mainloop::Stage::weights))};
  }
};

// Shared memory holds this, then the stages, and then the epilogue's staging or inbox.
struct alignas(1024) LargeMBarriers {
  Pipeline pipeline;
  EpilogueBarriers epilogue;
};

template <class Traits>
__global__ void __launch_bounds__(LargeMMainloop<Traits>::THREADS, Traits::BLOCKS_PER_SM)
    gemm_large_m(const __grid_constant__ LargeMParams<typename Traits::Element> params) {
  using Half = typename Traits::Element;
  using Mainloop = LargeMMainloop<Traits>;
  using Epilogue = LargeMEpilogue<Mainloop>;
  static_assert(sizeof(LargeMBarriers) == Traits::BARRIER_BYTES, "the host counts other bytes");
  static_assert(Mainloop::TOKENS * Epilogue::PITCH * sizeof(Half) <= Traits::EPILOGUE_BYTES &&
                sizeof(typename Epilogue::Inbox) <= Traits::EPILOGUE_BYTES, "the host counts too few bytes");
  extern __shared__ LargeMBarriers barriers[];
  auto* stages = reinterpret_cast<typename Mainloop::Stage*>(barriers + 1);
  const Problem<Half> p = params.problem;  // a copy, which the compiler need not read again after each store
  const bool multicasts = p.decomposition == MULTICAST, splits_in_cluster = p.decomposition == CLUSTER_SPLIT_K;
  const int split = multicasts ? 0 : blockIdx.x, span = Mainloop::ROUNDS * Mainloop::PART_CHAINS * p.chain_chunks;
  const int first_chunk = split * span, end_chunk = min(first_chunk + span, ceil_div(u32(p.columns), CHUNK));
  const LargeMSettings settings = {params.stages, first_chunk, end_chunk, p.chain_chunks,
                                   bool(params.reads_weights_once), multicasts || splits_in_cluster, multicasts};

  auto* staging = reinterpret_cast<Half*>(splits_in_cluster ? stages : stages + params.stages);
  auto& inbox = *reinterpret_cast<typename Epilogue::Inbox*>(stages + params.stages);
  const LargeMTileScheduler<Mainloop> scheduler = {params.tma, p, params.band, blockIdx.y, gridDim.y, blockIdx.x};
  const Epilogue epilogue = {p, barriers->epilogue, staging, inbox, split};
  Mainloop{barriers->pipeline, stages, settings}.run(scheduler, epilogue);
}

}  // namespace metrale::gemm
#endif
