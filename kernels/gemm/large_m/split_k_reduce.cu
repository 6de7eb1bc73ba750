// Adds the parts (gemm/order.cuh) that the large-M GEMM left in its split-K workspace, and finishes y.
//
// Shapes: y [tokens][rows] of Traits::Element. Traits::Weights is the GEMM's weight format, and it has made
// SPLITS parts of PART_CHAINS chains.
// Grid: a warp for each tile of 16 rows by 8 tokens. No barriers.
#pragma once
#include "formats/weights/interface.cuh"
#include "gemm/large_m/problem.cuh"
#include "gemm/order.cuh"
#include "ptx/pdl.cuh"

namespace metrale::gemm {

template <class Traits> __global__ void gemm_split_k_reduce(const Problem<typename Traits::Element> problem) {
  using Half = typename Traits::Element;
  const Output<Half>& output = problem.output;
  const int tokens = problem.tokens, rows = problem.rows;
  const Partials partials(tokens, rows);
  const u32 tile = thread_in_grid() / WARP;
  const u32 token_tile = tile / partials.row_tiles, row_tile = tile % partials.row_tiles;
  const int row = row_tile * TILE_ROWS + lane_id() / 4, token = token_tile * MMA_COLUMNS + lane_id() % 4 * 2;
  pdl_wait();
  pdl_launch_dependents();
  if (token >= tokens) return;

  const LoadedTerms loaded[2] = {output.load(min(row, rows - 1)), output.load(min(row + 8, rows - 1))};
  float4 parts[Traits::SPLITS];
#pragma unroll
  for (int i = 0; i < Traits::SPLITS; i++) parts[i] = problem.workspace[partials.index(i, token_tile, row_tile)];
  float totals[4];
  assign(totals, add_parts<Traits::SPLITS, Traits::PART_CHAINS>([&](int i) { return parts[i]; }));
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int y_row = row + i / 2 * 8, y_token = token + i % 2;
    const float value = output.terms(loaded[i / 2], Traits::Weights::SHRINK).apply(totals[i]);
    if (y_row < rows && y_token < tokens) output.y[i64(y_token) * rows + y_row] = round_to<Half>(value);
  }
}

}  // namespace metrale::gemm
