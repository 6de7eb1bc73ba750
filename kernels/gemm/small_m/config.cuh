// What the producers and the consumers of the small-M mainloop share: operands, a tile, and shared memory.
// A strip is 32 rows of the weights, and a chunk is 64 columns of both operands.
#pragma once
#include "formats/weights/interface.cuh"
#include "gemm/order.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::gemm {

// When to load, on Hopper. It changes no result. metrale/gemm/small_m.py explains each field.
struct Timing { int early_stages, prefetched_stages, stages_after_trigger, triggers_at_start; };

struct SmallMOperands {
  TmaDescriptor x_tma, weights_tma;  // on Hopper
  const u8 *x, *weights;             // for cp.async
  int tokens, rows, columns;
  int chain_stages;
  Timing timing;
};

// A block's share of a product. What a stage holds past the end of K is zeros.
struct SmallMTile {
  int split, first_strip, strips, first_token, tokens;
  bool reads_weights_once;
};

// Traits: Element; Weights, a weight format; a tile of TOKENS by STRIPS strips; the product's CHAINS (gemm/order.cuh),
// cut into parts for SPLITS blocks and K_WARPS warps along K; a warp's WARP_TILES tiles of 16 rows, and its DEPTH
// chunks of each stage; and a launch's SHARED_BYTES, which the pipeline is sized to fill.
// A prologue leaves all RESIDENT_COLUMNS of one token in shared memory, and the pipeline then brings only weights.
template <class Traits, int RESIDENT_COLUMNS = 0> struct SmallMConfig {
  using Half = typename Traits::Element;
  using Weights = typename Traits::Weights;
  static constexpr int TOKENS = Traits::TOKENS, STRIPS = Traits::STRIPS, WARP_TILES = Traits::WARP_TILES;
  static constexpr int K_WARPS = Traits::K_WARPS, SPLITS = Traits::SPLITS, DEPTH = Traits::DEPTH;
  static constexpr int CHAINS = Traits::CHAINS, PARTS = SPLITS * K_WARPS, PART_CHAINS = CHAINS / PARTS;
  static constexpr int ROW_WARPS = STRIP_TILES / WARP_TILES, STRIP_WARPS = K_WARPS * ROW_WARPS;
  static constexpr int CONSUMERS = STRIPS * STRIP_WARPS;
  static constexpr int WEIGHT_WARP = CONSUMERS, X_WARP = CONSUMERS + 1, THREADS = (CONSUMERS + 2) * WARP;

  // One token needs no swizzle, and so no alignment of its own.
  static constexpr int ALIGNMENT = TOKENS == 1 ? Weights::ALIGNMENT : weights::RowMajor::ALIGNMENT;
  struct alignas(ALIGNMENT) Stage {
    u8 weights[K_WARPS][DEPTH][STRIPS][STRIP_TILES][Weights::TILE_BYTES];
    alignas(ALIGNMENT) u8 x[K_WARPS][DEPTH][TOKENS][CHUNK_BYTES];
  };

  // Where the part of a block's warps at `k_warp` starts.
  DEVICE static int first_chunk(int chain_stages, int split, int k_warp) {
    return (split * K_WARPS + k_warp) * (PART_CHAINS * DEPTH) * chain_stages;
  }

  // The parts' sums for the tokens that this block finishes. A warp's rows are together, in the order of its lanes,
  // since stores to another block are slow if they leave gaps.
  static constexpr int OWN_TOKENS = ceil_div(TOKENS, SPLITS);
  using Inbox = float[PARTS][STRIPS][OWN_TOKENS][STRIP_ROWS];
  DEVICE static u32 place_of(u32 row) {
    constexpr int WARP_ROWS = WARP_TILES * TILE_ROWS;
    return row / WARP_ROWS * WARP_ROWS + row % 8 * (WARP_ROWS / 8) + row % WARP_ROWS / 8;
  }

  // With zeros up to the end of the last chain. A chain is whole stages, and whole pairs of chunks.
  static constexpr bool X_IS_RESIDENT = RESIDENT_COLUMNS > 0;
  static constexpr int RESIDENT_UNIT = CHAINS * (DEPTH % 2 ? 2 * DEPTH : DEPTH);
  static constexpr int RESIDENT_BYTES = ceil_div(RESIDENT_COLUMNS, RESIDENT_UNIT * CHUNK) * RESIDENT_UNIT * CHUNK_BYTES;
  static_assert(!X_IS_RESIDENT || TOKENS == 1, "only one token needs no swizzle");

  static constexpr int STAGES_THAT_FIT = (Traits::SHARED_BYTES - sizeof(Inbox) - RESIDENT_BYTES - 1024) / sizeof(Stage);
  static constexpr int STAGES = STAGES_THAT_FIT < Pipeline::MAX_STAGES ? STAGES_THAT_FIT : Pipeline::MAX_STAGES;
  static_assert(STAGES >= 1, "the plan's stage does not fit in shared memory");

  struct SharedStorage {
    Stage stages[STAGES];
    Inbox inbox;
    alignas(16) Half resident_x[X_IS_RESIDENT ? RESIDENT_BYTES / sizeof(Half) : 1];
    Pipeline pipeline;
    Mbarrier inbox_full;
    Vector<float, 16> scratch;  // the prologue's
  };
  static_assert(__INTADDR__(&static_cast<SharedStorage*>(nullptr)->scratch) + sizeof(SharedStorage::scratch) <=
                Traits::SHARED_BYTES, "the launch has too little shared memory");
};

}  // namespace metrale::gemm
