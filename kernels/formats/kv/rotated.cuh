// What the Readers of TurboQuant's formats share. Codes become BF16 levels through a table. Queries are rotated once,
// and their merged sums are rotated back once.
#pragma once
#include "formats/kv/reader.cuh"
#include "turboquant/levels.cuh"
#include "turboquant/rotation.cuh"

namespace metrale::kv {

template <class F> struct RotatedReader : ReaderDefaults<F> {
  using Key = BF16;
  using Value = BF16;
  using Shared = turboquant::LevelTable<F>;
  static constexpr int QUADS = ceil_div(F::SLICES, 2), OWN_QUADS = ceil_div(QUADS, TILE_WARPS),
                       OWN_SLICES = 2 * OWN_QUADS;
  static constexpr bool HAS_ONE_STAGE = true, HAS_STORED_SCALES = true, HAS_RAW_VALUES = false;
  const turboquant::Levels<F> levels;
  const int rank;

  DEVICE RotatedReader(const Shared& table, const Sequence&, int rank) : levels(table), rank(rank) {}

  DEVICE int own_quad(int i) const { return min(rank * OWN_QUADS + i, QUADS - 1); }
};

}  // namespace metrale::kv
