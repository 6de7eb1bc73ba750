// A block's shared memory and its part of the product, in the few-rows GEMM.
#pragma once
#include "gemm/weights.cuh"

// When to copy, on Hopper. It changes no result. metrale/gemm/few_rows.py explains each field.
struct Timing { int head, look_ahead, lead, is_brief; };

struct Sources {
  TmaDescriptor x_map, weight_map;  // on Hopper
  const u8 *x, *weights;        // elsewhere
  int tokens, rows, columns;
  Timing timing;
};

// A block's part of a product. Splits are whole stages; what a stage holds past the end of K is zeros.
struct Work {
  int split, first_strip, strips, first_token, tokens, first_stage, end_stage;
  bool reads_weights_once;
};

// If so many columns are HELD, they are the whole x of the one token, and the ring brings only weights.
template <class Activation, class Stored, int MOST_TOKENS, int BLOCK_STRIPS, int BLOCK_WAYS, int BLOCKS, int ROOM,
          int HELD = 0>
struct Layout {
  using Half = Activation;
  using Weights = WeightTile<Stored, Half>;
  static constexpr int TOKENS = MOST_TOKENS, STRIPS = BLOCK_STRIPS, WAYS = BLOCK_WAYS, SPLITS = BLOCKS;
  static constexpr int CONSUMERS = STRIPS * WAYS, THREADS = (CONSUMERS + 2) * WARP;

  // A stage is one chunk for each way. Swizzled rows start at a multiple of 1024 bytes;
  // one token needs no swizzle.
  static constexpr int ALIGNMENT = TOKENS == 1 && Weights::IS_TILED ? 128 : 1024;
  struct alignas(ALIGNMENT) Stage {
    u8 weights[WAYS][STRIPS][STRIP_TILES][Weights::BYTES];
    alignas(ALIGNMENT) u8 x[WAYS][TOKENS][CHUNK_BYTES];
  };

  // Partial sums of the tokens that this block finishes, with row g + 8i of a strip at place 4g + i.
  static constexpr int OWN_TOKENS = ceil_div(TOKENS, SPLITS);
  using Inbox = float[SPLITS * WAYS][STRIPS][OWN_TOKENS][STRIP_ROWS];

  static constexpr bool HOLDS_X = HELD > 0;
  static constexpr int HELD_BYTES = ceil_div(HELD, WAYS * CHUNK) * WAYS * CHUNK_BYTES;
  static_assert(!HOLDS_X || TOKENS == 1, "only one token needs no swizzle");

  static constexpr int STAGES_THAT_FIT = (ROOM - sizeof(Inbox) - HELD_BYTES - 1024) / sizeof(Stage);
  static constexpr int STAGES = STAGES_THAT_FIT < Pipeline::MAX_STAGES ? STAGES_THAT_FIT : Pipeline::MAX_STAGES;
  static_assert(STAGES >= 1, "the plan's stage does not fit in shared memory");

  struct Memory {
    Stage stages[STAGES];
    Inbox inbox;
    alignas(16) Half held_x[HOLDS_X ? HELD_BYTES / sizeof(Half) : 1];
    Pipeline ring;
    Mbarrier sums_landed;
    Vector<float, 16> squares;  // for the norm of x
  };
  static_assert(sizeof(Memory) <= ROOM && sizeof(Pipeline) <= 512, "a launch may give 256 bytes less than the room");
};
