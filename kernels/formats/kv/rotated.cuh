// What the Readers of TurboQuant's formats share. Codes go from global memory to registers, and become BF16 levels
// through a table. Queries are rotated once, and each split's sums are rotated back once. Each value has a scale, which
// goes into its weight.
#pragma once
#include "attention/decode/steps.cuh"
#include "kv/view.cuh"
#include "turboquant/levels.cuh"
#include "turboquant/rotation.cuh"

namespace metrale::kv {

// The warps of a worker each rotate some of the queries, and fetch all of them from here.
template <class C> struct alignas(16) RotatedQueries {
  BF16 rows[C::ROWS][C::WIDTH + 32];  // the padding spreads the rows over the banks

  DEVICE void get(Row<typename C::Format> (&queries)[C::SETS]) const {
#pragma unroll
    for (int set = 0; set < C::SETS; ++set) queries[set].load(rows[(8 * set + lane_g()) % C::ROWS]);
  }
};

template <class C, class WorkerShared> struct RotatedReader {
  using F = typename C::Format;
  using Operand = BF16;
  static constexpr int TILES = 2;
  // If more than about 9 MB are prefetched on an H100, some leave the L2 cache unread.
  static constexpr int PREFETCHED = F::BITS * F::WIDTH <= 256 ? 2 : 1;
  static constexpr bool LOADS_AHEAD = true, NEEDS_LENGTH = false;
  float value_scales[TILES][2];

  struct Shared {
    turboquant::LevelTable<F> table;
    WorkerShared workers[C::WORKERS];
    turboquant::Signs<F> signs;

    DEVICE void fill(const View& view) {
      table.fill();
      signs.fill(view.sign_bits);
      __syncthreads();
    }
  };

  DEVICE void zero_non_finite(bool (&was_non_finite)[TILES][2]) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& scale = value_scales[i / 2][i % 2];
      if ((was_non_finite[i / 2][i % 2] = scale * 0.f != 0.f)) scale = 0.f;
    }
  }

  DEVICE float value_scale(int tile, int half) const { return value_scales[tile][half]; }

  static DEVICE void store_partial(WarpRow<F>& sums, const Shared& shared, float* row) {
    turboquant::rotate_back(row, sums, shared.signs);
  }
};

}  // namespace metrale::kv
