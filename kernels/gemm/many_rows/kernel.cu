// The dense GEMM for many tokens: the loop of loop.cuh, with a schedule that covers y.
#include "gemm/many_rows/loop.cuh"

using Loop = ManyRows<ELEMENT, WEIGHTS, PLAN_TOKENS, PLAN_GROUPS, PLAN_WARP_TILES>;

// Deals patches to the teams of blocks in turn. The order runs down the rows in bands of a few
// token blocks, so that the patches in progress share both weights and x in the L2 cache.
// The grid is (member of a team, team).
struct DenseSchedule {
  int tokens, band, token_blocks, row_blocks;
  bool shares_x;
  u32 index = blockIdx.y;

  DEVICE DenseSchedule(const Operands<ELEMENT>& p, int band)
      : tokens(p.tokens), band(band), shares_x(p.teamwork == SHARE_X) {
    token_blocks = ceil_div(u32(tokens), PLAN_TOKENS);
    row_blocks = shares_x ? ceil_div(u32(p.rows), 2 * Loop::ROWS) : ceil_div(u32(p.rows), Loop::ROWS);
  }

  DEVICE bool next(Job& job) {
    if (index >= u32(token_blocks * row_blocks)) return false;
    const u32 first_in_band = index / (band * row_blocks) * band, within = index - first_in_band * row_blocks;
    const u32 width = min(band, token_blocks - first_in_band), row_block = within / width;
    job.first_row = job.weight_row = (shares_x ? 2 * row_block + blockIdx.x : row_block) * Loop::ROWS;
    job.first_token = (first_in_band + within % width) * PLAN_TOKENS;
    job.tokens = min(PLAN_TOKENS, tokens - job.first_token);
    job.split = shares_x ? 0 : blockIdx.x;
    index += gridDim.y;
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(Loop::THREADS, BLOCKS_PER_SM)
    many_rows(const __grid_constant__ Operands<ELEMENT> operands, int band) {
  extern __shared__ __align__(1024) u8 memory[];
  Loop(operands, memory).run(DenseSchedule(operands, band));
}
