// The two warps that fill the ring. On Hopper they drive the copy engine where they can; otherwise
// their lanes copy 16 bytes at a time. Both ways leave the same bytes in a stage.
#pragma once
#include "gemm/few_rows/layout.cuh"

template <class L> struct Producer {
  using Stage = typename L::Stage;
  static constexpr bool IS_TILED = L::Weights::IS_TILED;
  static constexpr int COPY_ARRIVALS = HOPPER ? 1 : WARP, GATHER_ARRIVALS = WARP;

  const Sources& from;
  typename L::Memory& memory;
  Work work;
  PipelineState at;

  // Calls fill(stage, its barrier, its number along K) for each stage, once its slot is free.
  template <class Fill> DEVICE void for_each_stage(Fill fill) {
#pragma unroll 1
    for (int number = work.first_stage; number < work.end_stage; number++, at.advance(L::STAGES)) {
      memory.ring.wait_empty(at);
      fill(memory.stages[at.stage], memory.ring.full[at.stage], number);
    }
  }

  // Eight lanes copy a stage's chunks of one row, or zeros if there is none. They land `pitch` apart.
  DEVICE void copy_row(void* destination, int pitch, int place, const u8* matrix, int row, int number) const {
    const int piece = lane_id() % 8, row_bytes = from.columns * sizeof(typename L::Half);
    const u8* source = matrix + i64(max(row, 0)) * row_bytes;
#pragma unroll
    for (int way = 0; way < L::WAYS; way++) {
      const int byte = (number * L::WAYS + way) * CHUNK_BYTES + piece * 16;
      const u32 address = shared_address(destination) + way * pitch + swizzled_offset(place, piece);
      cp_async_16(address, source, byte, byte < row_bytes && row >= 0);
    }
  }

  // Copies x from anywhere: lane i gives the row of the block's token i, or -1 for zeros.
  DEVICE void gather_x(int own_row) {
    constexpr int ROUNDS = ceil_div(L::TOKENS, 4);
    int rows[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) rows[i] = __shfl_sync(ALL_LANES, own_row, 4 * i + lane_id() / 8);
    for_each_stage([&](Stage& stage, Mbarrier& filled, int number) {
#pragma unroll
      for (int i = 0; i < ROUNDS; i++) {
        const int token = 4 * i + lane_id() / 8;
        if (token < work.tokens) copy_row(stage.x, sizeof(stage.x[0]), token, from.x, rows[i], number);
      }
      cp_async_mbarrier_arrive(filled);
    });
  }

#if HOPPER
  // Calls use(corner, way) for each box of a stage. Where rows are whole chunks, the map has a
  // plane for each chunk and one box is enough, which matters: these warps are short of time.
  template <class Use> DEVICE void for_each_box(bool is_tiled, int row, int number, Use use) const {
    if (is_tiled || from.columns % CHUNK == 0) return use({0, row, number * L::WAYS}, 0);
#pragma unroll 1
    for (int way = 0; way < L::WAYS; way++) use({(number * L::WAYS + way) * CHUNK, row, 0}, way);
  }

  template <class Use> DEVICE void for_each_weight_box(int number, Use use) const {
    for_each_box(IS_TILED, IS_TILED ? work.first_strip : work.first_strip * STRIP_ROWS, number, use);
  }

  DEVICE void prefetch_weights(int first, int count) const {
#pragma unroll 1
    for (int number = first; number < min(first + count, work.end_stage); number++)
      if (elect_one()) for_each_weight_box(number, [&](int3 corner, int) { tma_prefetch(from.weight_map, corner); });
  }

  DEVICE void copy_weight_stage(Stage& stage, Mbarrier& filled, int number) const {
    if (!elect_one()) return;
    filled.arrive_expect_tx(sizeof(stage.weights));
    for_each_weight_box(number, [&](int3 corner, int way) {
      tma_load(shared_address(stage.weights[way]), from.weight_map, corner, filled, work.reads_weights_once);
    });
  }

  DEVICE void copy_x() {
    if (!L::HOLDS_X && elect_one()) tma_prefetch_descriptor(from.x_map);
    pdl_wait();
    for_each_stage([&](Stage& stage, Mbarrier& filled, int number) {
      if (L::HOLDS_X && elect_one()) filled.arrive();
      if (!L::HOLDS_X && elect_one()) {
        filled.arrive_expect_tx(sizeof(stage.x));
        for_each_box(false, work.first_token, number, [&](int3 corner, int way) {
          tma_load(shared_address(stage.x[way]), from.x_map, corner, filled);
        });
      }
      if (number + 1 + from.timing.lead >= work.end_stage) pdl_launch_dependents();
    });
  }
#else
  DEVICE void prefetch_weights(int, int) const {}

  DEVICE void copy_tiles(Stage& stage, int number) const {
    constexpr int BYTES = sizeof(stage.weights[0][0]);
    const int chunks = ceil_div(from.columns, CHUNK);
    for (int strip = 0; strip < work.strips; strip++) {
      const u8* source = from.weights + (i64(work.first_strip + strip) * chunks + number * L::WAYS) * BYTES;
#pragma unroll
      for (u32 byte = lane_id() * 16; byte < L::WAYS * BYTES; byte += WARP * 16) {
        const int way = byte / BYTES;
        const u32 place = shared_address(stage.weights[way][strip]) + byte % BYTES;
        cp_async_16(place, source, byte, number * L::WAYS + way < chunks);
      }
    }
  }

  DEVICE void copy_weight_stage(Stage& stage, Mbarrier& filled, int number) const {
    const int first_row = work.first_strip * STRIP_ROWS, rows = min(work.strips * STRIP_ROWS, from.rows - first_row);
    if constexpr (IS_TILED) copy_tiles(stage, number);
    else
      for (int row = lane_id() / 8; row < rows; row += WARP / 8)
        copy_row(stage.weights, sizeof(stage.weights[0]), row, from.weights, first_row + row, number);
    cp_async_mbarrier_arrive(filled);
  }

  DEVICE void copy_x() { gather_x(work.first_token + lane_id()); }
#endif

  // An earlier kernel may be writing plain weights, so until it ends they only move to L2.
  // Tiles never change under a running kernel (see publish_tiles).
  DEVICE void copy_weights() {
    const int head = IS_TILED ? min(from.timing.head, L::STAGES - 1) : 0;
    if (!IS_TILED) prefetch_weights(work.first_stage, from.timing.head);
    for_each_stage([&](Stage& stage, Mbarrier& filled, int number) {
      if (HOPPER && number == work.first_stage + head) {
        // The first stage's x, which everything waits for, must not queue behind more weights.
        if (head) memory.ring.wait_full({});
        else pdl_wait();
      }
      copy_weight_stage(stage, filled, number);
      if (number == work.first_stage + L::STAGES - 1) prefetch_weights(number + 1, from.timing.look_ahead);
    });
  }
};
