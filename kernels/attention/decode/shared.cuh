// The decode kernel's parameters, its shared memory and its barriers.
#pragma once
#include "attention/work.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::attention::decode {

using kv::TILE_WARPS, kv::WARP_STEPS, kv::WARP_TOKENS;
constexpr int WORK_STAGES = 4;

enum NamedBarrier { READY = 1, QUERIES };
// A buffer of scores goes from the QK warps to the softmax's, to PV's and back. It has an mbarrier for each state.
enum BufferState { EMPTY, HAS_PRODUCTS, HAS_WEIGHTS, BUFFER_STATES };

struct DecodeParams {
  Descriptors descriptors;
  Inputs inputs;
  Partials partials;
};

template <class Traits> struct Config : Traits {
  static constexpr Route ROUTE = Route::DECODE;
  static constexpr int UNIT_ROWS = Traits::ROWS, OTHER_TILES = 1 + Traits::Format::HAS_RING, SCAN_AHEAD = 4;
  static constexpr int QK_WARPS = TILE_WARPS + Traits::Format::Reader::HAS_BIASES;
  static constexpr int CONSUMER_WARPS = QK_WARPS + 2 * TILE_WARPS;
  // For 32 queries wgmma takes far fewer instructions than mma.sync. Only the latter can redo a tile of raw values.
  template <class Reader> static constexpr bool USES_WGMMA = HOPPER && Traits::ROWS == 32 && !Reader::HAS_RAW_VALUES;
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
  // These three are in the order of the weights' columns.
  alignas(16) MergeFactors merges[ROWS];  // if the tile ends a chain
  alignas(8) float rescales[ROWS];
  alignas(8) u32 partials[ROWS];  // their numbers, if it ends them

  // As B operands of mma.sync: [quarter][t], and then the step.
  DEVICE auto weights(int row) { return reinterpret_cast<Vector<uint2, 2>*>(products[row]) + row % 2 * 3; }

  // Or of wgmma. Each softmax warp's queries are a set of eight columns, with two 8x8 matrices for each step.
  DEVICE u32* weight_matrices(int set, int step) {
    return reinterpret_cast<u32*>(products[step / WARP_STEPS * TILE_WARPS + set]) + step % WARP_STEPS * 2 * WARP;
  }
  DEVICE u64 weights_descriptor(int step) {
    return unswizzled_descriptor(shared_address(weight_matrices(0, step)), sizeof(u32[WARP]), sizeof(products[0]));
  }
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
  Work<C> works[WORK_STAGES];
  Work<C> guess;  // at the first work item, from before pdl_wait
  bool is_guess_right;
  Mbarrier staged_full[WORK_STAGES], buffer_barriers[BUFFER_STATES][C::BUFFERS];
  Pipeline pipeline;
  FixedPipeline<WORK_STAGES> work_pipeline;

  template <class Reader> DEVICE auto& stage(PipelineState at) {
    static_assert(sizeof(typename Reader::Stage) <= C::STAGE_BYTES, "the host counts too few bytes for a stage");
    return reinterpret_cast<typename Reader::Stage&>(stages[at.stage]);
  }
};

}  // namespace metrale::attention::decode
