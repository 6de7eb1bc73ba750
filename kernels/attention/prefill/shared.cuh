// The prefill kernel's parameters and its shared memory.
#pragma once
#include "attention/output.cuh"
#include "attention/prefill/scheduler.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::attention::prefill {

struct PrefillParams {
  Descriptors descriptors;
  Inputs inputs;
  Output output;
  Partials partials;
  ExpandedTiles expanded;
  u32 resident;  // the blocks that share the split requests
};

// Registers hold two sets of 128 columns. A wider head takes two passes over its keys, each with half of the values.
template <class Traits> struct Config : Traits {
  static constexpr int WIDTH = Traits::Format::WIDTH, PASS_WIDTH = WIDTH < 128 ? WIDTH : 128;
  static constexpr int PASSES = ceil_div(WIDTH, PASS_WIDTH);
  static constexpr Route ROUTE = Route::SPLIT;
  static constexpr int OTHER_TILES = 1 + 2 * Traits::Format::HAS_RING, SCAN_AHEAD = 2;
  using Values = SwizzledTile<TILE_TOKENS, PASS_WIDTH>;
  using Queries = SwizzledTile<WARPGROUP_ROWS, WIDTH>;
};

constexpr int WORK_STAGES = 4;

template <class C> struct Shared {
  using F = typename C::Format;
  using Expander = typename F::Expander;

  typename Expander::Slot slots[C::SLOTS];
  typename C::Queries queries[1 + F::IS_ROTATED][CONSUMERS];  // as given, and rotated
  typename Expander::Stored stored[WARPGROUP_WARPS][2];
  typename F::Reader::Shared tables;
  u32 non_finite[C::SLOTS][WARPGROUP_WARPS];  // a bit for each value that was replaced by zeros
  Scheduler<C> schedulers[WARP];  // a warp's, which has no registers to spare
  Work<C> works[WORK_STAGES];
  Mbarrier landed[WARPGROUP_WARPS][2];
  Pipeline pipeline;
  FixedPipeline<WORK_STAGES> work_pipeline;

  DEVICE auto& values(int slot) { return reinterpret_cast<typename C::Values&>(slots[slot].tile); }

  DEVICE const Work<C>& wait_for_work(u32 number) {
    work_pipeline.consumer_wait(number);
    return works[number % WORK_STAGES];
  }
};

}  // namespace metrale::attention::prefill
