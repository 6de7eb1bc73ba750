// The main loop for many tokens, on Hopper's wgmma. Weights are decoded into registers as the
// A operand, and tokens are the columns, so a decoded weight serves up to 256 tokens.
//
// A block stays resident and takes one job after another; a job is a patch of the result. One warp
// copies weights into a ring of shared memory and another copies x. The warpgroups multiply.
//
// A Schedule says what the jobs are: next(job), and x_of(job) and weights_of(job) for their boxes.
// Every thread asks for its first job before earlier kernels have ended, so a schedule that reads
// their results must wait for them itself. With VARIES_WIDTH, short jobs use narrower instructions.
// With GATHERS_X, tokens are any rows of its `x`, which x_row(job, token) names, and nobody assists.
//
// A Finisher turns sums into results: load(job, warp) comes before a job's sums and finish(...)
// after them. Its init() and start() frame the barrier that opens the block, and two spare warps
// run its assist(schedule, job).
#pragma once
#include "ptx/cluster.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "gemm/weights.cuh"

struct Job {
  int first_row, first_token, tokens;
  int weight_row;  // where first_row lies in the weights' tensor map
};

// Hidden from the compiler, which would keep each row's product in two registers.
DEVICE const u8* row_of(const u8* matrix, u32 row, u32 row_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(matrix) : "r"(row), "r"(row_bytes));
  return matrix;
}

struct Source {
  const TmaDescriptor& map;
  u32 bytes;  // of one box
};

// What stays the same for all jobs of a block.
struct Setting {
  int stages, first_chunk, end_chunk;
  bool reads_weights_once;
  bool is_paired;  // a cluster of two
  bool shares_x;   // each of the pair copies half of x to both
};

template <class Activation, class Stored, int MOST_TOKENS, int GROUPS, int TILES_OF_WARP> struct ManyRows {
  using Half = Activation;
  using Weights = WeightTile<Stored, Half>;
  static constexpr int TOKENS = MOST_TOKENS, TOKEN_TILES = TOKENS / MMA_COLUMNS, WARP_TILES = TILES_OF_WARP;
  static constexpr int WARPS = GROUPS * WARPGROUP_WARPS, MULTIPLIERS = WARPS * WARP, THREADS = MULTIPLIERS + WARPGROUP_THREADS;
  static constexpr int WARP_ROWS = WARP_TILES * TILE_ROWS, ROWS = WARPS * WARP_ROWS;
  static constexpr int WIDTH_STEP = 16;
  static constexpr int HEAD_CHUNKS = 512 / ROWS + 1;  // more would delay the kernel that is ending
  template <int TILES> using Sums = float[WARP_TILES][TILES][4];

  struct alignas(1024) Stage {
    u8 x[TOKENS * CHUNK_BYTES];
    u8 weights[WARPS * WARP_TILES][Weights::BYTES];
  };

  Pipeline& ring;
  Stage* stages;
  Setting setting;

  template <class Schedule, class Finisher> DEVICE void run(Schedule schedule, Finisher finisher) {
    const int warp = warp_id();
    ring.init(setting.stages, THREADS, Schedule::GATHERS_X ? 1 + WARP : 2, setting.shares_x ? 2 * WARPS : WARPS);
    if (warp == WARPS + 3 && elect_one()) finisher.init();
    fence_mbarrier_init();
    if (setting.is_paired) cluster_arrive();
    Job job;
    const bool has_job = schedule.next(job);
    if (has_job && warp == WARPS + 2 && elect_one()) prefetch_for(schedule, job);
    __syncthreads();
    if (setting.is_paired) cluster_wait();
    finisher.start();
    if (!has_job) return pdl_wait();

    constexpr bool NEEDS_REGISTERS = TOKENS * WARP_TILES > 128 && GROUPS > 1;
    static_assert(!NEEDS_REGISTERS || GROUPS <= 3, "the sums do not fit in registers");
    if (warp < WARPS) {
      if constexpr (NEEDS_REGISTERS) setmaxnreg_inc<GROUPS == 3 ? 152 : 224>();
      multiply_jobs(schedule, finisher, job, warp);
    } else {
      if constexpr (NEEDS_REGISTERS) setmaxnreg_dec<56>();
      if (warp == WARPS) copy_weights(schedule, job);
      else if constexpr (Schedule::GATHERS_X) gather_x(schedule, job, warp - WARPS - 1);
      else if (warp >= WARPS + 2) finisher.assist(schedule, job);
      else copy_x(schedule, job);
    }
  }

  DEVICE static int3 weight_corner(const Job& job, int chunk) {
    if (Weights::IS_TILED) return {0, int(u32(job.weight_row) / STRIP_ROWS), chunk};
    return {chunk * CHUNK, job.weight_row, 0};
  }

  template <class Schedule> DEVICE void prefetch_for(const Schedule& schedule, const Job& job) {
    const TmaDescriptor& weights = schedule.weights_of(job).map;
    prefetch(weights);
    prefetch(schedule.x_of(job).map);
    if (!Weights::IS_TILED)
      for (int i = 0; i < 3; i++) tma_prefetch(weights, weight_corner(job, setting.first_chunk + i));
  }

  // Calls copy(stage, map, chunk, barrier) for each chunk of each job, once its slot is free.
  // The first `early` chunks do not wait for earlier kernels.
  template <bool IS_X, class Schedule, class Copy>
  DEVICE PipelineState fill_ring(Schedule& schedule, Job& job, int early, Copy copy) {
    PipelineState at;
    do {
      const Source source = IS_X ? schedule.x_of(job) : schedule.weights_of(job);
#pragma unroll 1
      for (int chunk = setting.first_chunk; chunk < setting.end_chunk; chunk++, at.advance(setting.stages)) {
        if (early-- == 0) pdl_wait();
        ring.wait_empty(at);
        if (elect_one()) {
          ring.full[at.stage].arrive_expect_tx(source.bytes);
          copy(stages[at.stage], source.map, chunk, ring.full[at.stage]);
        }
      }
    } while (schedule.next(job));
    return at;
  }

  // An earlier kernel may be writing plain weights, but not tiles (see publish_tiles).
  template <class Schedule> DEVICE void copy_weights(Schedule schedule, Job job) {
    const auto copy = [&](Stage& stage, const TmaDescriptor& map, int chunk, Mbarrier& filled) {
      tma_load(shared_address(stage.weights), map, weight_corner(job, chunk), filled, setting.reads_weights_once);
    };
    fill_ring<false>(schedule, job, Weights::IS_TILED ? HEAD_CHUNKS : 0, copy);
  }

  template <class Schedule> DEVICE void copy_x(Schedule schedule, Job job) {
    const int offset = setting.shares_x ? cluster_rank() * (TOKENS / 2) : 0;
    const auto copy = [&](Stage& stage, const TmaDescriptor& map, int chunk, Mbarrier& filled) {
      const u32 destination = shared_address(stage.x + offset * CHUNK_BYTES);
      const int3 corner = {chunk * CHUNK, job.first_token + offset, 0};
      if (setting.shares_x) tma_load_multicast(destination, map, corner, filled, 0b11);
      else tma_load(destination, map, corner, filled);
    };
    PipelineState at = fill_ring<true>(schedule, job, 0, copy);
    pdl_launch_dependents();
    // The block must outlive its peer's last arrivals on its barriers.
    if (setting.shares_x)
      for (int i = 0; i < setting.stages; i++, at.advance(setting.stages)) ring.wait_empty(at);
  }

  // Three warps take the chunks in turn, which needs three stages or more. Eight lanes copy a token's chunk.
  template <class Schedule> DEVICE void gather_x(Schedule schedule, Job job, int turn) {
    const u32 piece = lane_id() % 8, own = lane_id() / 8, row_bytes = schedule.columns * sizeof(Half);
    PipelineState at;
    pdl_wait();
    do {
      u32 rows[TOKENS / 4];  // found once a job, since each instruction here holds up the tensor cores
#pragma unroll
      for (int first = 0; first < TOKENS; first += WARP) {
        const int row = schedule.x_row(job, first + lane_id());
#pragma unroll
        for (int i = 0; i < WARP / 4; i++) rows[first / 4 + i] = __shfl_sync(ALL_LANES, row, 4 * i + own);
      }
#pragma unroll 1
      for (int chunk = setting.first_chunk; chunk < setting.end_chunk; chunk++, at.advance(setting.stages)) {
        if (turn--) continue;
        turn = 2;
        ring.wait_empty(at);
        const u32 stage = shared_address(stages[at.stage].x), byte = chunk * CHUNK_BYTES + piece * 16;
        const u32 valid_rows = byte < row_bytes ? schedule.x_rows : 0;
#pragma unroll
        for (int first = 0; first < TOKENS; first += 4) {
          if (first % WIDTH_STEP == 0 && first >= job.tokens) break;
          const u32 place = stage + swizzled_offset(first % 8 + own, piece) + first / 8 * 8 * CHUNK_BYTES;
          const u32 row = rows[first / 4];
          cp_async_16(place, row_of(schedule.x + byte, row, row_bytes), 0, row < valid_rows);
        }
        cp_async_wait_all();
        fence_proxy_async();
        ring.full[at.stage].arrive();
      }
    } while (schedule.next(job));
    pdl_launch_dependents();
  }

  template <class Schedule, class Finisher>
  DEVICE void multiply_jobs(Schedule schedule, Finisher& finisher, Job job, int warp) {
    const typename Weights::Lane lane(shared_address(stages[0].weights[warp * WARP_TILES]));
    PipelineState at;
    pdl_wait();
    for (bool is_last = false; !is_last;) {
      const Job current = job;
      const auto loaded = finisher.load(current, warp);
      with_width<Schedule::VARIES_WIDTH ? WIDTH_STEP : TOKENS>(current.tokens, [&](auto& sums) {
        multiply<Schedule::VARIES_WIDTH ? 1 : 2>(sums, lane, at);
        is_last = !schedule.next(job);
        finisher.finish(sums, loaded, current, is_last, warp);
      });
    }
  }

  // Calls use(zeroed sums) for the first width from WIDTH on that holds the tokens.
  template <int WIDTH, class Use> DEVICE static void with_width(int tokens, Use use) {
    if constexpr (!is_wgmma_width(WIDTH)) {
      with_width<WIDTH + WIDTH_STEP>(tokens, use);
    } else if (WIDTH == TOKENS || tokens <= WIDTH) {
      Sums<WIDTH / MMA_COLUMNS> sums = {};
      use(sums);
    } else if constexpr (WIDTH < TOKENS) {
      with_width<WIDTH + WIDTH_STEP>(tokens, use);
    }
  }

  // IN_FLIGHT steps run while the next is decoded into registers of its own. The compiler reserves
  // those registers in every copy of this loop at once, so several widths can afford only one.
  template <int IN_FLIGHT, int TILES>
  DEVICE void multiply(Sums<TILES>& sums, const typename Weights::Lane& lane, PipelineState& at) {
    // A branch among the wgmmas would make the compiler wait for each one.
    const u32 drained = map_shared_rank(ring.drained, setting.shares_x ? lane_id() % 2 : cluster_rank());
    const bool reports = opaque(lane_id() <= setting.shares_x);
    const auto release = [&](int slot) { cluster_mbarrier_arrive_if(reports && slot >= 0, drained + slot * sizeof(Mbarrier)); };
    int previous_slot = -1;
    pin(sums);
#pragma unroll 1
    for (int left = setting.end_chunk - setting.first_chunk; left; left--, at.advance(setting.stages)) {
      ring.wait_full(at);
      const u64 x = k_major_descriptor(shared_address(stages[at.stage].x));
      Weights weights[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        weights[tile].load(lane, at.stage * sizeof(Stage) + tile * Weights::BYTES);
#pragma unroll
      for (int step = 0; step < CHUNK_STEPS; step++) {
        u32 a[WARP_TILES][4];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) weights[tile].operand(step, a[tile]);
        pin(a);
        wgmma_fence();
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) wgmma_rs<Half>(sums[tile], a[tile], x + 2 * step);
        wgmma_commit();
        wgmma_wait<IN_FLIGHT>();
        if (step == IN_FLIGHT - 1) release(previous_slot);
      }
      previous_slot = at.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous_slot);
  }
};
