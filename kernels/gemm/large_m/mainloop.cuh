// The large-M mainloop, on Hopper's wgmma and TMA. Weights are decoded into registers as the A operand, and tokens are
// the columns, so a decoded weight serves up to 256 tokens. A persistent block takes one output tile after another.
//
// Traits: Element, Weights (a weight format), and a tile of TOKENS by WARPGROUPS x 4 warps x WARP_TILES x 16 rows.
// A block makes ROUNDS parts of a tile's sums, each of PART_CHAINS chains (gemm/order.cuh). A consumer thread has
// REGISTERS, for its sums and for IN_FLIGHT steps. If the chains' running total does not fit too, its last SPILLED
// fragments of four are in the epilogue's memory.
// Warps: the consumer warpgroups multiply. In one more warpgroup, warp 0 loads weights and warp 1 loads x, and warps 2
// and 3 are the epilogue's. With GATHERS_X, warps 1 to 3 all gather x.
// Barriers: a pipeline whose stage is one chunk, or 64 columns, of both operands.
//
// A tile scheduler has next(tile), and x_of(tile) and weights_of(tile) for its TMA loads. Every thread asks for its
// first tile before pdl_wait, so a scheduler that reads earlier kernels' results must wait itself. With VARIES_WIDTH,
// tiles of fewer tokens use narrower instructions. With GATHERS_X, x_row(tile, token) names any row of its `x`.
//
// An epilogue has load(tile, warp), which comes before a tile's sums, and finish(...) after them. Its init() and
// start() frame the barrier that opens the block, and its two warps run store_tiles(scheduler, tile). With SPILLED it
// has spill(warp), and for two rounds it has take_first_part(sums, warp).
#pragma once
#include "formats/weights/interface.cuh"
#include "gemm/order.cuh"
#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"

#if HOPPER
namespace metrale::gemm {

struct LargeMTile {
  int first_row, first_token, tokens;
  int weight_row;  // where first_row lies in the weights' TMA descriptor
};

// Hidden from the compiler, which would keep each row's product in two registers.
DEVICE const u8* row_of(const u8* matrix, u32 row, u32 row_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(matrix) : "r"(row), "r"(row_bytes));
  return matrix;
}

struct TmaLoad {
  const TmaDescriptor& descriptor;
  u32 bytes;
};

// What is the same for all tiles of a block.
struct LargeMSettings {
  int stages, first_chunk, end_chunk, chain_chunks;
  // Only then do they carry a cache hint. An SM takes in about 70 bytes a nanosecond from L2, and less with a hint on
  // data that others read too.
  bool reads_weights_once;
  bool is_paired;   // a cluster of two
  bool multicasts;  // each of the pair loads half of x for both
};

template <class Traits> struct LargeMMainloop {
  using Half = typename Traits::Element;
  using Weights = typename Traits::Weights;
  static constexpr int TOKENS = Traits::TOKENS, TOKEN_TILES = TOKENS / MMA_COLUMNS, WARP_TILES = Traits::WARP_TILES;
  static constexpr int WARPGROUPS = Traits::WARPGROUPS, WARPS = WARPGROUPS * WARPGROUP_WARPS;
  static constexpr int CONSUMER_THREADS = WARPS * WARP, THREADS = CONSUMER_THREADS + WARPGROUP_THREADS;
  static constexpr int WARP_ROWS = WARP_TILES * TILE_ROWS, ROWS = WARPS * WARP_ROWS;
  static constexpr int PART_CHAINS = Traits::PART_CHAINS, ROUNDS = Traits::ROUNDS, SPILLED = Traits::SPILLED;
  static constexpr int WIDTH_STEP = 16;
  static constexpr int EARLY_CHUNKS = 512 / ROWS + 1;  // before pdl_wait; more would delay the kernel that is ending
  template <int TILES> using Sums = float[WARP_TILES][TILES][4];

  struct alignas(1024) Stage {
    u8 x[TOKENS * CHUNK_BYTES];
    u8 weights[WARPS * WARP_TILES][Weights::TILE_BYTES];
  };
  static_assert(sizeof(Stage) == Traits::STAGE_BYTES, "the host counts other bytes for a stage");

  Pipeline& pipeline;
  Stage* stages;
  LargeMSettings settings;

  template <class Scheduler, class Epilogue> DEVICE void run(Scheduler scheduler, Epilogue epilogue) {
    const int warp = warp_id();
    constexpr int PRODUCER_ARRIVALS = Scheduler::GATHERS_X ? 1 + WARP : 2;
    pipeline.init(settings.stages, THREADS, PRODUCER_ARRIVALS, settings.multicasts ? 2 * WARPS : WARPS);
    if (warp == WARPS + 3 && elect_one()) epilogue.init();
    fence_mbarrier_init();
    if (settings.is_paired) cluster_arrive();
    LargeMTile tile;
    const bool has_tile = scheduler.next(tile);
    if (has_tile && warp == WARPS + 2 && elect_one()) prefetch_for(scheduler, tile);
    __syncthreads();
    if (settings.is_paired) cluster_wait();
    epilogue.start();
    if (!has_tile) return pdl_wait();

    constexpr int EVEN_SHARE = 512 / (WARPGROUPS + 1) / 8 * 8;
    constexpr bool NEEDS_REGISTERS = Traits::REGISTERS > EVEN_SHARE;
    if (warp < WARPS) {
      if constexpr (NEEDS_REGISTERS) setmaxnreg_inc<Traits::REGISTERS>();
      consume(scheduler, epilogue, tile, warp);
    } else {
      if constexpr (NEEDS_REGISTERS) setmaxnreg_dec<EVEN_SHARE - WARPGROUPS * (Traits::REGISTERS - EVEN_SHARE)>();
      if (warp == WARPS) load_weights(scheduler, tile);
      else if constexpr (Scheduler::GATHERS_X) gather_x(scheduler, tile, warp - WARPS - 1);
      else if (warp >= WARPS + 2) epilogue.store_tiles(scheduler, tile);
      else load_x(scheduler, tile);
    }
  }

  template <class Scheduler> DEVICE void prefetch_for(const Scheduler& scheduler, const LargeMTile& tile) {
    const TmaDescriptor& weights = scheduler.weights_of(tile).descriptor;
    tma_prefetch_descriptor(weights);
    tma_prefetch_descriptor(scheduler.x_of(tile).descriptor);
    if (!Weights::IS_LIBRARY_OWNED)
      for (int i = 0; i < 3; i++)
        tma_prefetch(weights, Weights::tma_coordinates(tile.weight_row, settings.first_chunk + i));
  }

  // Calls load(stage, descriptor, chunk, barrier) for each chunk of each tile, once its stage is empty.
  // The first `early` chunks come before pdl_wait.
  template <bool IS_X, class Scheduler, class Load>
  DEVICE PipelineState produce(Scheduler& scheduler, LargeMTile& tile, int early, Load load) {
    PipelineState at;
    do {
      const TmaLoad source = IS_X ? scheduler.x_of(tile) : scheduler.weights_of(tile);
#pragma unroll 1
      for (int chunk = settings.first_chunk; chunk < settings.end_chunk; chunk++, at.advance(settings.stages)) {
        if (early-- == 0) pdl_wait();
        pipeline.wait_empty(at);
        if (elect_one()) {
          pipeline.full[at.stage].arrive_expect_tx(source.bytes);
          load(stages[at.stage], source.descriptor, chunk, pipeline.full[at.stage]);
        }
      }
    } while (scheduler.next(tile));
    return at;
  }

  template <class Scheduler> DEVICE void load_weights(Scheduler scheduler, LargeMTile tile) {
    const auto load = [&](Stage& stage, const TmaDescriptor& descriptor, int chunk, Mbarrier& full) {
      tma_load(shared_address(stage.weights), descriptor, Weights::tma_coordinates(tile.weight_row, chunk), full,
               settings.reads_weights_once);
    };
    produce<false>(scheduler, tile, Weights::IS_LIBRARY_OWNED ? EARLY_CHUNKS : 0, load);
  }

  template <class Scheduler> DEVICE void load_x(Scheduler scheduler, LargeMTile tile) {
    const int offset = settings.multicasts ? cluster_rank() * (TOKENS / 2) : 0;
    const auto load = [&](Stage& stage, const TmaDescriptor& descriptor, int chunk, Mbarrier& full) {
      const u32 destination = shared_address(stage.x + offset * CHUNK_BYTES);
      const int3 coordinates = weights::RowMajor::tma_coordinates(tile.first_token + offset, chunk);
      if (settings.multicasts) tma_load_multicast(destination, descriptor, coordinates, full, 0b11);
      else tma_load(destination, descriptor, coordinates, full);
    };
    PipelineState at = produce<true>(scheduler, tile, 0, load);
    pdl_launch_dependents();
    // The block must outlive its peer's last arrivals on its barriers.
    if (settings.multicasts)
      for (int i = 0; i < settings.stages; i++, at.advance(settings.stages)) pipeline.wait_empty(at);
  }

  // Three warps take the chunks in turn, which needs three stages or more. Eight lanes copy a token's chunk.
  template <class Scheduler> DEVICE void gather_x(Scheduler scheduler, LargeMTile tile, int turn) {
    const u32 piece = lane_id() % 8, own = lane_id() / 8, row_bytes = scheduler.columns * sizeof(Half);
    PipelineState at;
    pdl_wait();
    do {
      u32 rows[TOKENS / 4];  // found once a tile, since each instruction here holds up the tensor cores
#pragma unroll
      for (int first = 0; first < TOKENS; first += WARP) {
        const int row = scheduler.x_row(tile, first + lane_id());
#pragma unroll
        for (int i = 0; i < WARP / 4; i++) rows[first / 4 + i] = __shfl_sync(ALL_LANES, row, 4 * i + own);
      }
#pragma unroll 1
      for (int chunk = settings.first_chunk; chunk < settings.end_chunk; chunk++, at.advance(settings.stages)) {
        if (turn--) continue;
        turn = 2;
        pipeline.wait_empty(at);
        const u32 stage = shared_address(stages[at.stage].x), byte = chunk * CHUNK_BYTES + piece * 16;
        const u32 valid_rows = byte < row_bytes ? scheduler.x_rows : 0;
#pragma unroll
        for (int first = 0; first < TOKENS; first += 4) {
          if (first % WIDTH_STEP == 0 && first >= tile.tokens) break;
          const u32 place = stage + swizzled_offset(first % 8 + own, piece) + first / 8 * 8 * CHUNK_BYTES;
          const u32 row = rows[first / 4];
          cp_async_16(place, row_of(scheduler.x + byte, row, row_bytes), 0, row < valid_rows);
        }
        cp_async_wait_all();
        fence_proxy_async();
        pipeline.full[at.stage].arrive();
      }
    } while (scheduler.next(tile));
    pdl_launch_dependents();
  }

  template <class Scheduler, class Epilogue>
  DEVICE void consume(Scheduler scheduler, Epilogue& epilogue, LargeMTile tile, int warp) {
    const typename Weights::Lane lane(shared_address(stages[0].weights[warp * WARP_TILES]));
    PipelineState at;
    pdl_wait();
    for (bool is_last = false; !is_last;) {
      const LargeMTile current = tile;
      const auto loaded = epilogue.load(current, warp);
      with_width<Scheduler::VARIES_WIDTH ? WIDTH_STEP : TOKENS>(current.tokens, [&](auto& sums) {
        int left = settings.end_chunk - settings.first_chunk;
        const auto run_chain = [&] {
          const int chunks = ROUNDS * PART_CHAINS == 1 ? left : min(left, settings.chain_chunks);
          multiply<Scheduler::VARIES_WIDTH ? 1 : Traits::IN_FLIGHT>(sums, lane, at, chunks);
          left -= chunks;
        };
#pragma unroll 1
        for (int round = 1;; round++) {
          if constexpr (SPILLED) make_part<PART_CHAINS>(sums, epilogue.spill(warp), run_chain);
          else make_part<PART_CHAINS>(sums, NoSpill{}, run_chain);
          if (round == ROUNDS) break;
          if constexpr (ROUNDS > 1) epilogue.take_first_part(sums, warp);
        }
        is_last = !scheduler.next(tile);
        epilogue.finish(sums, loaded, current, is_last, warp);
      });
    }
  }

  // Calls use(sums) for the first width from WIDTH on that holds the tokens.
  template <int WIDTH, class Use> DEVICE static void with_width(int tokens, Use use) {
    if constexpr (!is_wgmma_width(WIDTH)) {
      with_width<WIDTH + WIDTH_STEP>(tokens, use);
    } else if (WIDTH == TOKENS || tokens <= WIDTH) {
      Sums<WIDTH / MMA_COLUMNS> sums = {};  // or the compiler keeps the tile before's
      use(sums);
    } else if constexpr (WIDTH < TOKENS) {
      with_width<WIDTH + WIDTH_STEP>(tokens, use);
    }
  }

  // Overwrites the sums with those of a chain of `chunks`, at least one.
  // IN_FLIGHT steps run while the next is decoded into registers of its own. The compiler reserves
  // those registers in every copy of this loop at once, so several widths can afford only one.
  template <int IN_FLIGHT, int TILES>
  DEVICE void multiply(Sums<TILES>& sums, const typename Weights::Lane& lane, PipelineState& at, int chunks) {
    // A branch among the wgmmas would make the compiler wait for each one, so the release is predicated.
    const u32 empty = map_shared_rank(pipeline.empty, settings.multicasts ? lane_id() % 2 : cluster_rank());
    const bool reports = opaque(lane_id() <= settings.multicasts);
    const auto release = [&](int stage) {
      cluster_mbarrier_arrive_if(reports && stage >= 0, empty + stage * sizeof(Mbarrier));
    };
    int previous_stage = -1;
    pin(sums);
    __builtin_assume(chunks > 0);
#pragma unroll 1
    for (int left = chunks; left; left--, at.advance(settings.stages)) {
      pipeline.wait_full(at);
      const u64 x = k_major_descriptor(shared_address(stages[at.stage].x));
      Weights weights[WARP_TILES];
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++)
        weights[i].load(lane, at.stage * sizeof(Stage) + i * Weights::TILE_BYTES);
#pragma unroll
      for (int step = 0; step < CHUNK_STEPS; step++) {
        u32 a[WARP_TILES][4];
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++) weights[i].decode(step, a[i]);
        pin(a);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++) wgmma_rs<Half>(sums[i], a[i], x + 2 * step, step || previous_stage >= 0);
        wgmma_commit();
        wgmma_wait<IN_FLIGHT>();
        if (step == IN_FLIGHT - 1) release(previous_stage);
      }
      previous_stage = at.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous_stage);
  }
};

}  // namespace metrale::gemm
#endif
