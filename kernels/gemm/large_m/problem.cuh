// A dense large-M GEMM, and how it is divided among blocks.
#pragma once
#include "formats/weights/layouts.cuh"
#include "gemm/output.cuh"

namespace metrale::gemm {

// K is split when there are too few tiles to fill the GPU. A block then takes one tile.
enum Decomposition : int {
  DATA_PARALLEL,
  MULTICAST,          // the two blocks of a cluster take neighbouring rows, and each loads half of x for both
  CLUSTER_SPLIT_K,    // the two blocks of a cluster swap partial sums, and each finishes half of the tokens
  WORKSPACE_SPLIT_K,  // partial sums go to global memory, for split_k_reduce.cu
};

template <class Half> struct Problem {
  Output<Half> output;
  float4* workspace;
  int tokens, rows, columns, chain_chunks;
  Decomposition decomposition;
};

// The workspace holds partial sums as lanes do: [split][8 tokens][16 rows][lane].
struct Partials {
  u32 token_tiles, row_tiles;

  DEVICE Partials(u32 tokens, u32 rows)
      : token_tiles(ceil_div(tokens, MMA_COLUMNS)), row_tiles(ceil_div(rows, TILE_ROWS)) {}
  DEVICE u32 index(int split, int token_tile, int row_tile) const {
    return ((split * token_tiles + token_tile) * row_tiles + row_tile) * WARP + lane_id();
  }
};

}  // namespace metrale::gemm
