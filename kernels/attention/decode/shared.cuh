// The decode kernel's parameters, its shared memory and its named barriers.
#pragma once
#include "attention/work.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::attention::decode {

using kv::TILE_WARPS, kv::WARP_STEPS, kv::WARP_TOKENS;
constexpr int WORK_STAGES = 4, MOST_BUFFERS = 3;

// The last three are one for each buffer of scores, which goes from the QK warps to the softmax's, to PV's and back.
enum Barrier { READY = 1, QUERIES, EMPTY, SCORED = EMPTY + MOST_BUFFERS, WEIGHED = SCORED + MOST_BUFFERS };

struct DecodeParams {
  Descriptors descriptors;
  Inputs inputs;
  Partials partials;
};

template <class Traits> struct Config : Traits {
  static constexpr Route ROUTE = Route::DECODE;
  static constexpr int UNIT_ROWS = Traits::ROWS, OTHER_TILES = 1 + Traits::Format::HAS_RING, SCAN_AHEAD = 8;
  static constexpr int QK_WARPS = TILE_WARPS + Traits::Format::Reader::HAS_BIASES;
  static constexpr int CONSUMER_WARPS = QK_WARPS + 2 * TILE_WARPS;

  static DEVICE int threads_at(Barrier barrier) {
    return WARP * (barrier == QUERIES ? QK_WARPS : TILE_WARPS + (barrier == WEIGHED ? TILE_WARPS : QK_WARPS));
  }
};

// The QK warps' own loads would wait behind the tiles, so these come with the work. The first has no tiles before it.
template <class F, int ROWS> struct StagedQueries {
  static constexpr bool FITS = ROWS <= 8 && F::WIDTH <= 128;
  alignas(FITS ? 16 : 2) typename F::Element rows[FITS ? ROWS : 1][FITS ? F::WIDTH : 1];
  u8 gains[FITS ? F::WIDTH : 1];  // in a format with a ring

  static DEVICE bool come_with(u32 work) { return FITS && work > 0; }
};

// A tile's products, which the softmax turns into weights in place. The padding spreads the rows over the banks.
template <int ROWS> struct ScoreBuffer {
  static constexpr u32 NO_PARTIAL = ~0u;
  alignas(16) float2 products[ROWS][TILE_TOKENS / 2 + 2];  // of the tokens g and g + 8 of each step
  alignas(16) float biases[ROWS][TILE_WARPS];
  alignas(16) MergeFactors merges[ROWS];  // if the tile ends a chain
  alignas(8) float rescales[ROWS];
  alignas(8) u32 partials[ROWS];  // their numbers, if it ends them

  // As B operands: [quarter][t], and then the step.
  DEVICE auto weights(int row) { return reinterpret_cast<Vector<uint2, 2>*>(products[row]) + row % 2 * 3; }
};

template <class C> struct Shared {
  using F = typename C::Format;
  using Queries = kv::QueryOperands<C::ROWS, F::SLICES>;
  struct alignas(1024) Stage { u8 bytes[C::STAGE_BYTES]; };

  Stage stages[C::STAGES];
  typename F::Reader::Shared tables;
  Queries queries[F::Reader::PRODUCTS + F::HAS_RING];
  ScoreBuffer<C::ROWS> buffers[C::BUFFERS];
  StagedQueries<F, C::ROWS> staged[WORK_STAGES];
  Work<C> works[WORK_STAGES], guess;  // the latter at the first
  bool is_guess_right;
  Mbarrier staged_full[WORK_STAGES];
  Pipeline pipeline;
  FixedPipeline<WORK_STAGES> work_pipeline;

  template <class Reader> DEVICE auto& stage(PipelineState at) {
    static_assert(sizeof(typename Reader::Stage) <= C::STAGE_BYTES, "the host counts too few bytes for a stage");
    return reinterpret_cast<typename Reader::Stage&>(stages[at.stage]);
  }
};

}  // namespace metrale::attention::decode
