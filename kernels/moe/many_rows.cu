// One projection of the experts, for many tokens each: the loop of gemm/many_rows, with a schedule
// that runs through groups of sorted rows.
#include "gemm/many_rows/loop.cuh"
#include "moe/quads.cuh"
#include "moe/routing.cuh"

using Loop = ManyRows<ELEMENT, WEIGHTS, PLAN_TOKENS, 2, STRIP_TILES>;
using Output = QuadOutput<ELEMENT, PLAN_OUTCOME, PLAN_IS_GATED>;

struct Boxes {
  TmaDescriptor weights, x[Loop::TOKENS / Loop::WIDTH_STEP];  // a box of x for each width
};

// Neighbouring blocks take the same group, and so share its x in the L2 cache.
struct GroupSchedule {
  static constexpr bool VARIES_WIDTH = true, GATHERS_X = PLAN_GATHERS;
  const Boxes& boxes;
  const Group* groups;
  u32 most_groups, expert_rows;
  const u8* x;
  Indices token_ids;
  int x_rows, columns;
  u32 index = blockIdx.x;
  Group coming;  // read one job ahead, to hide the wait

  DEVICE u32 row_blocks() const { return ceil_div(expert_rows, Loop::ROWS); }
  DEVICE void look_ahead() { coming = index / row_blocks() < most_groups ? groups[index / row_blocks()] : Group{}; }

  DEVICE bool next(Job& job) {
    const Group group = {int(uniform(coming.expert)), int(uniform(coming.first_row)), int(uniform(coming.rows))};
    if (group.rows == 0) return false;
    const int first_row = index % row_blocks() * Loop::ROWS;
    job = {first_row, group.first_row, group.rows, int(group.expert * expert_rows) + first_row};
    index += gridDim.x;
    look_ahead();
    return true;
  }

  DEVICE Source x_of(const Job& job) const {
    const u32 steps = ceil_div(job.tokens, Loop::WIDTH_STEP);
    return {boxes.x[steps - 1], steps * Loop::WIDTH_STEP * CHUNK_BYTES};
  }

  DEVICE int x_row(const Job& job, int token) const {
    return token < job.tokens ? token_ids.within(job.first_token + token, 0, x_rows) : -1;
  }

  DEVICE Source weights_of(const Job&) const { return {boxes.weights, sizeof(Loop::Stage::weights)}; }
};

struct QuadFinisher {
  const Output& output;

  DEVICE void init() {}
  DEVICE void start() {}
  DEVICE void assist(GroupSchedule, Job) {}

  DEVICE static int quad_of(const Job& job, int warp) { return job.first_row / 4 + warp * STRIP_QUADS + lane_id() / 4; }

  DEVICE Output::Loaded load(const Job& job, int warp) const {
    return output.load(u32(job.weight_row) / (output.expert_strips * STRIP_ROWS), quad_of(job, warp));
  }

  template <int TILES>
  DEVICE void finish(const Loop::Sums<TILES>& sums, const Output::Loaded& loaded, const Job& job, bool,
                     int warp) const {
    const Quad multipliers = output.multipliers(loaded, Loop::Weights::SHRINK);
    const int quad = quad_of(job, warp);
    // Hidden from the compiler, which would keep a register for each token across the main loop.
    const int first = opaque(job.first_token + lane_id() % 4 * 2), count = job.first_token + job.tokens - first;

#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const int t = i / 2, odd = i % 2, token = t * MMA_COLUMNS + odd;
      if (i % 4 == 0 && t * MMA_COLUMNS >= job.tokens) break;  // also bounds the registers in use
      const Quad rows = {sums[0][t][odd], sums[0][t][odd + 2], sums[1][t][odd], sums[1][t][odd + 2]};
      output.store(first + token, quad, Output::scaled(rows, multipliers), token < count && output.exists(quad));
    }
  }
};

extern "C" __global__ void __launch_bounds__(Loop::THREADS, 1)
    experts_many_rows(const __grid_constant__ Boxes boxes, const __grid_constant__ Output output, const Group* groups,
                      const u8* x, const Indices token_ids, int x_rows, int most_groups, int columns, int stages,
                      int reads_weights_once) {
  extern __shared__ Loop::Stage stage_memory[];
  Pipeline& ring = *reinterpret_cast<Pipeline*>(stage_memory + stages);
  const u32 expert_rows = output.expert_strips * STRIP_ROWS;
  GroupSchedule schedule = {boxes, groups, u32(most_groups), expert_rows, x, token_ids, x_rows, columns};
  pdl_wait();
  schedule.look_ahead();
  const Setting setting = {stages, 0, ceil_div(columns, CHUNK), bool(reads_weights_once), false, false};
  Loop{ring, stage_memory, setting}.run(schedule, QuadFinisher{output});
}
