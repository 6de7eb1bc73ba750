// Adds the partial sums that the many-rows GEMM left in its workspace, in the order of the splits,
// and finishes y. A warp takes one tile of 16 rows by 8 tokens.
#include "gemm/output.cuh"
#include "gemm/weights.cuh"

extern "C" __global__ void add_splits(const Output<ELEMENT> output, const Vector<float, 4>* workspace,
                                      int tokens, int rows, int splits) {
  const Partials partials(tokens, rows);
  const u32 tile = thread_in_grid() / WARP;
  const u32 token_tile = tile / partials.row_tiles, row_tile = tile % partials.row_tiles;
  const int row = row_tile * TILE_ROWS + lane_id() / 4, token = token_tile * MMA_COLUMNS + lane_id() % 4 * 2;
  pdl_wait();
  pdl_launch_dependents();
  if (token >= tokens) return;

  const Output<ELEMENT>::Loaded loaded[2] = {output.load(min(row, rows - 1)), output.load(min(row + 8, rows - 1))};
  float totals[4] = {-0.f, -0.f, -0.f, -0.f};
  constexpr int AT_ONCE = 8;
  for (int first = 0; first < splits; first += AT_ONCE) {
    Vector<float, 4> parts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i < splits) parts[i] = workspace[partials.index(first + i, token_tile, row_tile)];
#pragma unroll
    for (int i = 0; i < AT_ONCE * 4; i++)
      if (first + i / 4 < splits) totals[i % 4] += parts[i / 4].at[i % 4];
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int y_row = row + i / 2 * 8, y_token = token + i % 2;
    const float value = output.terms(loaded[i / 2], WeightTile<WEIGHTS, ELEMENT>::SHRINK).apply(totals[i]);
    if (y_row < rows && y_token < tokens) output.y[i64(y_token) * rows + y_row] = round_to<ELEMENT>(value);
  }
}
