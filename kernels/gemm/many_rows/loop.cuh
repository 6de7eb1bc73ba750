// y = x * w^T for many tokens, on Hopper's wgmma. Weights are decoded into registers as the
// A operand, and tokens are the columns, so a decoded weight serves up to 256 tokens.
//
// A block stays resident and takes one job after another from a schedule; a job is a patch of y.
// One warp copies weights into a ring of shared memory and another copies x. The warpgroups
// multiply, and leave the patch in shared memory. Two warps store it while the next job runs.
#pragma once
#include "common/cluster.cuh"
#include "common/wgmma.cuh"
#include "gemm/output.cuh"
#include "gemm/weights.cuh"

struct Job {
  int first_row, first_token, tokens, split;
  int weight_row;  // where first_row lies in the weights' tensor map and among their scales
};

// How blocks work together. With few patches, K is split too, and a block then runs one job.
enum Teamwork : int {
  ALONE,
  SHARE_X,     // the two blocks of a cluster take neighbouring rows, and each copies half of x to both
  HALVE_K,     // the two blocks of a cluster swap partial sums, and each finishes half of the tokens
  WORKSPACE,   // partial sums go to global memory, for add_splits.cu
};

// The copy engine is slow to make zeros for rows outside a matrix, so the last job in each
// direction uses a box that ends where the matrix does. Its sums past the end are dropped.
template <class Half> struct Operands {
  TensorMap x, weights, last_x, last_weights;
  Output<Half> output;
  float4* workspace;
  int tokens, rows, columns;
  int last_x_bytes, last_weight_bytes;
  int stages, splits, reads_weights_once;
  Teamwork teamwork;
};

template <class Half, class Stored, int TOKENS, int GROUPS, int WARP_TILES> struct ManyRows {
  using Weights = WeightTile<Stored, Half>;
  static constexpr int WARPS = GROUPS * GROUP_WARPS, MULTIPLIERS = WARPS * WARP, STORERS = 2 * WARP;
  static constexpr int THREADS = MULTIPLIERS + GROUP_THREADS;
  static constexpr int WARP_ROWS = WARP_TILES * TILE_ROWS, ROWS = WARPS * WARP_ROWS, TOKEN_TILES = TOKENS / MMA_COLUMNS;
  static constexpr int PATCH_PITCH = ROWS + 8;  // the padding spreads tokens over the banks
  static constexpr int HEAD_CHUNKS = 512 / ROWS + 1;  // more would delay the kernel that is ending
  using Sums = float[WARP_TILES][TOKEN_TILES][4];

  struct alignas(1024) Stage {
    u8 x[TOKENS * CHUNK_BYTES];
    u8 weights[WARPS * WARP_TILES][Weights::BYTES];
  };

  struct alignas(1024) Control {
    Ring ring;
    Barrier patch_filled, patch_stored, sums_landed;
  };

  // With HALVE_K, the peer's sums for this block's tokens. The patch lies in the idle ring then.
  using Inbox = float4[TOKEN_TILES / 2][WARP_TILES][MULTIPLIERS];

  const Operands<Half>& p;
  Control& control;
  Stage* stages;
  Half* patch;  // [token][PATCH_PITCH]

  DEVICE ManyRows(const Operands<Half>& p, u8* memory) : p(p), control(*reinterpret_cast<Control*>(memory)) {
    stages = reinterpret_cast<Stage*>(memory + sizeof(Control));
    patch = reinterpret_cast<Half*>(p.teamwork == HALVE_K ? stages : stages + p.stages);
  }

  template <class Schedule> DEVICE void run(Schedule schedule) {
    const int warp = warp_id();
    control.ring.init(p.stages, THREADS, 2, p.teamwork == SHARE_X ? 2 * WARPS : WARPS);
    if (warp == WARPS + 3 && is_elected()) {
      control.patch_filled.init(MULTIPLIERS);
      control.patch_stored.init(STORERS);
      control.sums_landed.init(1);
    }
    publish_barriers();
    const bool is_paired = p.teamwork == SHARE_X || p.teamwork == HALVE_K;
    if (is_paired) arrive_in_cluster();
    Job job;
    const bool has_job = schedule.next(job);
    if (has_job && warp == WARPS + 2 && is_elected()) prefetch(weights_of(job).map), prefetch(x_of(job).map);
    if (!Weights::IS_TILED && has_job && warp == WARPS + 1 && is_elected())
      for (int i = 0; i < 3; i++) prefetch_box(weights_of(job).map, weight_corner(job, first_chunk(job.split) + i));
    __syncthreads();
    if (is_paired) wait_for_cluster();
    if (threadIdx.x == 0) control.sums_landed.arrive_expecting(sizeof(Inbox));
    if (!has_job) return wait_for_earlier_kernels();

    constexpr bool NEEDS_REGISTERS = TOKENS * WARP_TILES > 128 && GROUPS > 1;
    static_assert(!NEEDS_REGISTERS || GROUPS <= 3, "the sums do not fit in registers");
    if (warp < WARPS) {
      if constexpr (NEEDS_REGISTERS) grow_registers<GROUPS == 3 ? 152 : 224>();
      multiply_jobs(schedule, job, warp);
    } else {
      if constexpr (NEEDS_REGISTERS) shrink_registers<56>();
      if (warp >= WARPS + 2) store_jobs(schedule, job);
      else if (warp == WARPS) copy_weights(schedule, job);
      else copy_x(schedule, job);
    }
  }

  DEVICE int first_chunk(int split) const { return ceil_div(u32(p.columns), CHUNK) * split / p.splits; }

  struct Source {
    const TensorMap& map;
    u32 bytes;
  };

  DEVICE Source x_of(const Job& job) const {
    const bool is_last = job.first_token + TOKENS >= p.tokens;
    return {is_last ? p.last_x : p.x, is_last ? u32(p.last_x_bytes) : u32(sizeof(Stage::x))};
  }

  DEVICE Source weights_of(const Job& job) const {
    const bool is_last = job.first_row + ROWS >= p.rows;
    return {is_last ? p.last_weights : p.weights, is_last ? u32(p.last_weight_bytes) : u32(sizeof(Stage::weights))};
  }

  DEVICE static int3 weight_corner(const Job& job, int chunk) {
    if (Weights::IS_TILED) return {0, int(u32(job.weight_row) / STRIP_ROWS), chunk};
    return {chunk * CHUNK, job.weight_row, 0};
  }

  // Calls copy(stage, map, chunk, barrier) for each chunk of each job, once its slot is free.
  // The first `early` chunks do not wait for earlier kernels.
  template <bool IS_X, class Schedule, class Copy>
  DEVICE RingPosition fill_ring(Schedule& schedule, Job& job, int early, Copy copy) {
    const int first = first_chunk(job.split), end = first_chunk(job.split + 1);
    RingPosition at;
    do {
      const Source source = IS_X ? x_of(job) : weights_of(job);
#pragma unroll 1
      for (int chunk = first; chunk < end; chunk++, at.advance(p.stages)) {
        if (early-- == 0) wait_for_earlier_kernels();
        control.ring.wait_until_free(at);
        if (is_elected()) {
          control.ring.filled[at.slot].arrive_expecting(source.bytes);
          copy(stages[at.slot], source.map, chunk, control.ring.filled[at.slot]);
        }
      }
    } while (schedule.next(job));
    return at;
  }

  // An earlier kernel may be writing plain weights, but not tiles (see publish_tiles).
  template <class Schedule> DEVICE void copy_weights(Schedule schedule, Job job) {
    const auto copy = [&](Stage& stage, const TensorMap& map, int chunk, Barrier& filled) {
      copy_box(shared_address(stage.weights), map, weight_corner(job, chunk), filled, p.reads_weights_once);
    };
    fill_ring<false>(schedule, job, Weights::IS_TILED ? HEAD_CHUNKS : 0, copy);
  }

  template <class Schedule> DEVICE void copy_x(Schedule schedule, Job job) {
    const int offset = p.teamwork == SHARE_X ? rank_in_cluster() * (TOKENS / 2) : 0;
    const auto copy = [&](Stage& stage, const TensorMap& map, int chunk, Barrier& filled) {
      const u32 destination = shared_address(stage.x + offset * CHUNK_BYTES);
      const int3 corner = {chunk * CHUNK, job.first_token + offset, 0};
      if (p.teamwork == SHARE_X) multicast_box(destination, map, corner, filled, 0b11);
      else copy_box(destination, map, corner, filled);
    };
    RingPosition at = fill_ring<true>(schedule, job, 0, copy);
    let_next_kernel_start();
    // The block must outlive its peer's last arrivals on its barriers.
    if (p.teamwork == SHARE_X)
      for (int i = 0; i < p.stages; i++, at.advance(p.stages)) control.ring.wait_until_free(at);
  }

  template <class Schedule> DEVICE void multiply_jobs(Schedule schedule, Job job, int warp) {
    const typename Weights::Lane lane(shared_address(stages[0].weights[warp * WARP_TILES]));
    const int chunks = first_chunk(job.split + 1) - first_chunk(job.split);
    RingPosition at;
    wait_for_earlier_kernels();
    for (u32 lap = 0;; lap ^= 1) {
      // Lane i loads for the warp's row i, and hands the terms out after the main loop.
      const auto loaded = p.output.load(job.weight_row + min(warp * WARP_ROWS + lane_id(), p.rows - 1 - job.first_row));
      Sums sums = {};
      multiply(sums, lane, at, chunks);
      if (p.teamwork == WORKSPACE) return store_partials(sums, job, warp);

      const RowTerms terms = p.output.terms(loaded, Weights::SHRINK);
      if (p.teamwork == HALVE_K) {
        job.split ? add_peer<1>(sums, terms, warp) : add_peer<0>(sums, terms, warp);
        job.first_token += job.split * (TOKENS / 2);
        job.tokens = min(job.tokens - job.split * (TOKENS / 2), TOKENS / 2);
      } else {
        control.patch_stored.wait(lap ^ 1);
        fill_patch<0, TOKEN_TILES>(sums, terms, warp);
      }

      const Job done = job;
      if (!schedule.next(job)) {  // with nothing to overlap, more threads store faster
        sync_threads(1, MULTIPLIERS);
        return store_patch<MULTIPLIERS>(done, threadIdx.x);
      }
      control.patch_filled.arrive();
    }
  }

  // Two steps stay in flight while the next is decoded into registers of its own.
  DEVICE void multiply(Sums& sums, const typename Weights::Lane& lane, RingPosition& at, int chunks) {
    // A branch among the wgmmas would make the compiler wait for each one.
    const int told = p.teamwork == SHARE_X ? lane_id() % 2 : rank_in_cluster();
    const u32 drained = address_in_block(control.ring.drained, told);
    const bool reports = opaque(lane_id() <= (p.teamwork == SHARE_X));
    const auto release = [&](int slot) { arrive_if(reports && slot >= 0, drained + slot * sizeof(Barrier)); };
    int previous_slot = -1;
    pin(sums);
#pragma unroll 1
    for (; chunks; chunks--, at.advance(p.stages)) {
      control.ring.wait_until_filled(at);
      const u64 x = describe_rows(shared_address(stages[at.slot].x));
      Weights weights[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        weights[tile].load(lane, at.slot * sizeof(Stage) + tile * Weights::BYTES);
#pragma unroll
      for (int step = 0; step < CHUNK_STEPS; step++) {
        u32 a[WARP_TILES][4];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) weights[tile].operand(step, a[tile]);
        pin(a);
        wgmma_fence();
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) wgmma<Half>(sums[tile], a[tile], x + 2 * step);
        wgmma_commit();
        wgmma_wait<2>();
        if (step == 1) release(previous_slot);
      }
      previous_slot = at.slot;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous_slot);
  }

  DEVICE static float4 as_vector(const float (&sum)[4]) { return {sum[0], sum[1], sum[2], sum[3]}; }

  DEVICE void store_partials(const Sums& sums, const Job& job, int warp) {
    const Partials partials(p.tokens, p.rows);
    const int row_tile = job.first_row / TILE_ROWS + warp * WARP_TILES;
    float4* first = p.workspace + partials.index(job.split, job.first_token / MMA_COLUMNS, row_tile);
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        if (t * MMA_COLUMNS < job.tokens && row_tile + tile < partials.row_tiles)
          first[(t * partials.row_tiles + tile) * WARP] = as_vector(sums[tile][t]);
  }

  // Each thread swaps half of its sums with the same thread of the other block.
  template <int SPLIT> DEVICE void add_peer(Sums& sums, RowTerms terms, int warp) {
    constexpr int HALF = TOKEN_TILES / 2;
    Inbox& inbox = *reinterpret_cast<Inbox*>(stages + p.stages);
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        const float4 theirs = as_vector(sums[tile][(1 - SPLIT) * HALF + t]);
        send_to_block(1 - SPLIT, &inbox[t][tile][threadIdx.x], theirs, control.sums_landed);
      }
    sync_threads(1, MULTIPLIERS);  // all warps have left the ring
    control.sums_landed.wait(0);
#pragma unroll
    for (int t = 0; t < HALF; t++)
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        const float4 other = inbox[t][tile][threadIdx.x];
        float(&sum)[4] = sums[tile][SPLIT * HALF + t];
        sum[0] += other.x, sum[1] += other.y, sum[2] += other.z, sum[3] += other.w;
      }
    fill_patch<SPLIT * HALF, HALF>(sums, terms, warp);
  }

  template <int FIRST, int COUNT> DEVICE void fill_patch(const Sums& sums, RowTerms terms, int warp) {
    const u32 corner = shared_address(patch + lane_id() % 8 * PATCH_PITCH + warp * WARP_ROWS + (lane_id() & 8));
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++) {
      const int row = tile * TILE_ROWS + lane_id() / 4;
      const RowTerms upper = terms.of_lane(row), lower = terms.of_lane(row + 8);
#pragma unroll
      for (int t = 0; t < COUNT; t++) {
        const float(&sum)[4] = sums[tile][FIRST + t];
        store_transposed(corner + (t * MMA_COLUMNS * PATCH_PITCH + tile * TILE_ROWS) * sizeof(Half),
                         round_to_pair<Half>(upper.apply(sum[0]), upper.apply(sum[1])),
                         round_to_pair<Half>(lower.apply(sum[2]), lower.apply(sum[3])));
      }
    }
  }

  // All jobs but the last.
  template <class Schedule> DEVICE void store_jobs(Schedule schedule, Job job) {
    u32 lap = 0;
    for (Job next; schedule.next(next); job = next, lap ^= 1) {
      control.patch_filled.wait(lap);
      store_patch<STORERS>(job, threadIdx.x % STORERS);
      control.patch_stored.arrive();
    }
  }

  template <int TEAM> DEVICE void store_patch(const Job& job, int member) {
    const int rows = min(ROWS, p.rows - job.first_row);
    Half* y = p.output.y + i64(job.first_token) * p.rows + job.first_row;
    if (p.rows % 8) {  // tokens start at any alignment
      for (int token = member / WARP; token < job.tokens; token += TEAM / WARP)
#pragma unroll
        for (int row = member % WARP; row < ROWS; row += WARP)
          if (row < rows) y[i64(token) * p.rows + row] = patch[token * PATCH_PITCH + row];
      return;
    }
    constexpr int PIECES = ROWS / 8, TOKENS_AT_ONCE = TEAM / PIECES;
    const int row = member % PIECES * 8;
    if (row >= rows || member >= TOKENS_AT_ONCE * PIECES) return;
#pragma unroll 4
    for (int token = member / PIECES; token < job.tokens; token += TOKENS_AT_ONCE)
      reinterpret_cast<uint4&>(y[i64(token) * p.rows + row]) =
          reinterpret_cast<const uint4&>(patch[token * PATCH_PITCH + row]);
  }
};
