// An Expander makes a tile's stored bytes the 16-bit operands of wgmma, in the order that the format's Reader has them.
// Each of four warps takes 32 tokens of one side at a time. Beside what ExpanderDefaults has:
//   Stored           a warp's bytes of one side
//   Loader           made for each tile by each warp: load(stored, side, landed)
//   expand(...)      from there to a Slot, with the tables of the Reader's Shared
#pragma once
#include "formats/kv/reader.cuh"

namespace metrale::kv {

// A tile's keys or its values, as wgmma takes them.
template <class F> struct PlainSlot { SwizzledTile<TILE_TOKENS, F::WIDTH> tile; };
template <class F> struct ScaledSlot : PlainSlot<F> {
  QuadScales scales[TILE_TOKENS / MMA_ROWS][4];  // [step][t]

  DEVICE float& scale(u32 token) { return scales[token / 16][token % 8 / 2].at[token % 16 / 8 * 2 + token % 2]; }
};

// Plain rows need no more than this.
template <class F> struct ExpanderDefaults {
  static constexpr bool EXPANDS = false;
  static constexpr int QUERY_RUN = IN_ORDER;
  using Slot = PlainSlot<F>;
  struct Stored {};
  using Loader = RowLoader<F, WARP_TOKENS>;
};

}  // namespace metrale::kv
