// y = x * w^T for many tokens: the loop of loop.cuh, with a schedule that covers y.
#include "gemm/many_rows/finisher.cuh"

using Loop = ManyRows<ELEMENT, WEIGHTS, PLAN_TOKENS, PLAN_GROUPS, PLAN_WARP_TILES>;

// The copy engine is slow to make zeros for rows outside a matrix, so the last job in each
// direction uses a box that ends where the matrix does. Its sums past the end are dropped.
struct Boxes {
  TmaDescriptor x, weights, last_x, last_weights;
  u32 last_x_bytes, last_weight_bytes;
};

// Deals patches to the teams of blocks in turn. The order runs down the rows in bands of a few
// token blocks, so that the patches in progress share both weights and x in the L2 cache.
// The grid is (member of a team, team).
struct DenseSchedule {
  static constexpr bool VARIES_WIDTH = false, GATHERS_X = false;
  const Boxes& boxes;
  const Product<ELEMENT>& p;
  int band;
  u32 index = blockIdx.y;

  DEVICE bool next(Job& job) {
    const bool shares_x = p.teamwork == SHARE_X;
    const u32 token_blocks = ceil_div(u32(p.tokens), Loop::TOKENS);
    const u32 row_blocks = shares_x ? ceil_div(u32(p.rows), 2 * Loop::ROWS) : ceil_div(u32(p.rows), Loop::ROWS);
    if (index >= token_blocks * row_blocks) return false;
    const u32 first_in_band = index / (band * row_blocks) * band, within = index - first_in_band * row_blocks;
    const u32 width = min(band, token_blocks - first_in_band), row_block = within / width;
    job.first_row = job.weight_row = (shares_x ? 2 * row_block + blockIdx.x : row_block) * Loop::ROWS;
    job.first_token = (first_in_band + within % width) * Loop::TOKENS;
    job.tokens = min(Loop::TOKENS, p.tokens - job.first_token);
    index += gridDim.y;
    return true;
  }

  DEVICE Source x_of(const Job& job) const {
    const bool is_last = job.first_token + Loop::TOKENS >= p.tokens;
    return {is_last ? boxes.last_x : boxes.x, is_last ? boxes.last_x_bytes : u32(sizeof(Loop::Stage::x))};
  }

  DEVICE Source weights_of(const Job& job) const {
    const bool is_last = job.first_row + Loop::ROWS >= p.rows;
    return {is_last ? boxes.last_weights : boxes.weights,
            is_last ? boxes.last_weight_bytes : u32(sizeof(Loop::Stage::weights))};
  }
};

// Shared memory holds this, then the stages, then the patch.
struct alignas(1024) Barriers {
  Pipeline ring;
  FinisherBarriers finisher;
};

extern "C" __global__ void __launch_bounds__(Loop::THREADS, BLOCKS_PER_SM)
    many_rows(const __grid_constant__ Boxes boxes, const __grid_constant__ Product<ELEMENT> p, int stages, int band,
              int reads_weights_once) {
  extern __shared__ Barriers barriers[];
  auto* first_stage = reinterpret_cast<Loop::Stage*>(barriers + 1);
  const u32 split = p.teamwork == SHARE_X ? 0 : blockIdx.x, chunks = ceil_div(u32(p.columns), CHUNK);
  const Setting setting = {stages, int(chunks * split / p.splits), int(chunks * (split + 1) / p.splits),
                           bool(reads_weights_once), p.teamwork == SHARE_X || p.teamwork == HALVE_K,
                           p.teamwork == SHARE_X};

  using Finisher = DenseFinisher<Loop>;
  auto* patch = reinterpret_cast<ELEMENT*>(p.teamwork == HALVE_K ? first_stage : first_stage + stages);
  auto& inbox = *reinterpret_cast<Finisher::Inbox*>(first_stage + stages);
  Loop{barriers->ring, first_stage, setting}.run(DenseSchedule{boxes, p, band},
                                                 Finisher{p, barriers->finisher, patch, inbox, int(split)});
}
