// A Reader gives the warps of decode attention the tensor core's operands, from a tile in shared memory.
// A QK warp takes 32 of the tile's keys, and a PV warp all its values for some slices of 16 dimensions.
//
// It is made from its Shared, a sequence and the warp's rank. Beside what ReaderDefaults has:
//   Key, Value                     the types of the two products' operands
//   Stage                          a tile's keys or its values, or both if it HAS_ONE_STAGE
//   Loader                         made by the producer for each tile: prefetch(side) and load(stage, side, full, once)
//   load_keys(a, stage, pair, n)   [slice][step]: two slices of the warp's tokens, for product n
//   load_values(a, stage, quarter) [slice][step]: the warp's slices of 32 tokens, transposed
#pragma once
#include "kv/rows.cuh"
#include "kv/tile.cuh"

namespace metrale::kv {

constexpr int TILE_WARPS = 4, WARP_TOKENS = TILE_TOKENS / TILE_WARPS, WARP_STEPS = WARP_TOKENS / MMA_ROWS;
using Operands = u32[WARP_STEPS][4];

// Lane t of a quad has these four tokens of a tile's step.
DEVICE int quad_token(int step, int i) { return step * MMA_ROWS + i / 2 * 8 + 2 * lane_t() + i % 2; }
using QuadScales = Vector<float, 4>;

// A tile's queries in shared memory, as B operands: a matrix of 8 dimensions for each set of rows, and for each half of
// a slice. A spare row after each spreads them over the banks.
template <int ROWS, int SLICES> struct QueryOperands {
  static constexpr int SETS = ceil_div(ROWS, MMA_COLUMNS), PAIRS = ceil_div(SLICES, 2), HEIGHT = ROWS / SETS;
  Vector<u16, 8> matrices[SETS][4 * PAIRS][HEIGHT + 1];

  // Of two slices, for mma.sync.
  DEVICE Vector<u32, 4> operator()(int set, int pair) const {
    Vector<u32, 4> operands;
    ldmatrix_x4(operands.at, shared_address(&matrices[set][4 * pair + lane_id() / 8][lane_id() % HEIGHT]));
    return operands;
  }

  DEVICE u64 descriptor(int slice) const {
    const u64 first = unswizzled_descriptor(shared_address(this), sizeof(matrices[0][0]), sizeof(matrices[0]));
    return advanced(first, 2 * slice * (HEIGHT + 1));
  }

  // The inverse of dimension_of.
  template <int RUN, class Half> DEVICE Half& at(u32 row, u32 dimension) {
    const u32 own = dimension / (4 * RUN) * RUN + dimension % RUN;
    return reinterpret_cast<Half&>(matrices[row / 8][own / 2][row % 8].at[dimension / RUN % 4 * 2 + own % 2]);
  }

  // A warp copies one.
  template <int RUN> DEVICE void put(int row, const void* query) {
#pragma unroll
    for (int first = 0; first < SLICES * MMA_DEPTH / 2; first += WARP)
      if (const int pair = first + lane_id(); pair < SLICES * MMA_DEPTH / 2)
        reinterpret_cast<u32&>(at<RUN, u16>(row, 2 * pair)) = static_cast<const u32*>(query)[pair];
  }
};

template <class F, int QUERY_RUN = IN_ORDER> struct ReaderDefaults {
  static constexpr int OWN_SLICES = ceil_div(F::SLICES, TILE_WARPS);  // a warp's, of the values
  static constexpr int PRODUCTS = 1;  // with 2, the second is added times second_scale(stage, token)
  static constexpr bool HAS_ONE_STAGE = false, USES_CP_ASYNC = !HOPPER;
  static constexpr bool HAS_STORED_SCALES = false;  // in the values' stage
  static constexpr bool HAS_BIASES = false;     // whether a fifth warp runs find_biases, for each quarter's scores
  static constexpr bool HAS_RAW_VALUES = true;  // whether an operand may hold a NaN or an infinity

  using Shared = NoTables;

  // A warp prepares one query's operands, for each product.
  template <class Queries>
  static DEVICE void prepare_query(Queries* queries, int row, const typename F::Element* query, const u8* gains,
                                   const View&, float factor) {
    queries->template put<QUERY_RUN>(row, query);
  }

  // A score is its product times its key's. A value's goes into its weight.
  template <class Stage> DEVICE QuadScales scales(const Stage&, Side side, int step, float factor) const {
    const float scale = side == KEYS ? factor : 1.f;
    return {scale, scale, scale, scale};
  }

  // Of a slice's rows g and g + 8.
  static DEVICE int dimension(int slice, int half) { return slice * MMA_ROWS + 8 * half + lane_g(); }
};

}  // namespace metrale::kv
