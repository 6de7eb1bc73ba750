// An Expander makes a tile's stored bytes the 16-bit operands of wgmma, in the order that the format's Reader has them.
// Each of four warps takes 32 tokens of one side at a time. Beside what ExpanderDefaults has:
//   Shared<SLOTS>    with stored[warp][side]
//   Loader           made for each tile by each warp: load(stored, side, landed)
//   expand(...)      from there to a slot and its TileScales
#pragma once
#include "formats/kv/reader.cuh"

namespace metrale::kv {

// Of a slot's tokens, and of its groups' mean keys.
struct alignas(16) TileScales { float of_tokens[TILE_TOKENS], of_means[TEAM_WARPS]; };

// Plain rows need no more than this.
template <class F> struct ExpanderDefaults {
  static constexpr bool EXPANDS = false;
  static constexpr int QUERY_RUN = IN_ORDER;
  template <int SLOTS> using Shared = typename ReaderDefaults<F>::Shared;
  using Loader = RowLoader<F, WARP_TOKENS>;
};

}  // namespace metrale::kv
