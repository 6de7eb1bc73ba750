// Reads pages, one a step. walk.cuh describes a reader.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "turboquant/attend/job.cuh"
#include "turboquant/attend/levels.cuh"
#include "turboquant/page.cuh"

class PageReader : public ScaledValues {
 public:
  struct TeamShared {
    SharedQueries queries;
    alignas(8) float biases[MOST_STEPS][ROWS];  // each page's mean times each query
  };

 private:
  const Task& task;
  const Levels levels;
  TeamShared& shared;
  const i64 first_page;
  Row queries[SETS];
  Codes keys, values;
  Floats<BF16, 8> scales;
  const float* biases;  // this lane's, for the next step

  DEVICE const Page& page(int step) const { return reinterpret_cast<const Page*>(task.cache.pages)[first_page + step]; }

  DEVICE void operand_of(u32 (&operand)[4], const Codes& codes, int index) const {
    if constexpr (BITS == 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        levels.look_up_half(operand, half, codes.words[index / 2], index % 2 * 2 + half);
    } else {
      levels.look_up(operand, codes.fragment(index));
    }
  }

  // For 16 of the steps. The means are not rotated, so a large one meets the query unrounded, as an exact key does.
  DEVICE void find_biases(Steps steps, int first) {
    ByteRow means[2];
    float mean_steps[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = steps.first + (first + lane_g() + 8 * half) * steps.stride;
      const i64 index = first_page + min(step, steps.end - 1);
      means[half].load(task.cache.means + index * WIDTH);
      mean_steps[half] = task.cache.mean_steps[index];
    }
    Row plain[SETS];
    task.load_queries(plain);
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      float sums[4] = {};
#pragma unroll
      for (int group = 0; group < GROUPS; ++group)
        multiply<Half>(sums, means, group, plain[set].low(group), plain[set].high(group));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (const int row = column_of(2 * set + i % 2); row < ROWS)
          shared.biases[first + lane_g() + i / 2 * 8][row] = sums[i] * mean_steps[i / 2] * task.queries.factor;
    }
  }

 public:
  DEVICE PageReader(const Task& task, const LevelTable& table, TeamShared& shared)
      : task(task), levels(table), shared(shared), first_page(task.cache.first_page(task.request, task.head)) {}

  static DEVICE int position(int step, int) { return step; }
  static DEVICE bool is_seen(int step, int length) { return step < pages_at(length); }
  static DEVICE Steps seen_by_all(int shortest, int) { return {0, pages_at(shortest)}; }

  DEVICE void prefetch(int step) const {
    if (elect_one()) prefetch_range(&page(step), sizeof(Page));
  }

  // The means for the first biases that this warp finds.
  DEVICE void prefetch_start(const Team& team, Steps steps) const {
    const int step = steps.first + (team.rank * MMA_ROWS + lane_id() / 2) * steps.stride;
    if (step >= steps.end) return;
    prefetch_line(task.cache.means + (first_page + step) * WIDTH + lane_id() % 2 * WIDTH / 2);
    prefetch_line(task.cache.mean_steps + first_page + step);
  }

  DEVICE void load_keys(int step) {
    keys.load<READ_ONCE>(page(step).codes[KEYS]);
    scales = reinterpret_cast<const Floats<BF16, 8>*>(page(step).scales)[lane_g()];
  }

  DEVICE void load_values(int step) { values.load<READ_ONCE>(page(step).codes[VALUES]); }

  DEVICE void prepare_query(int row, const Signs& signs) const {
    rotate_query(shared.queries.rows[row], task.query(row), signs.bits[0], task.queries.factor);
  }

  DEVICE void prepare(const Team& team, Steps steps) {
#pragma unroll 1
    for (int first = team.rank * MMA_ROWS; steps.first + first * steps.stride < steps.end; first += TEAM * MMA_ROWS)
      find_biases(steps, first);
  }

  DEVICE void start(const Team& team) {
    team.sync();
    shared.queries.get(queries);
    biases = &shared.biases[team.rank][2 * lane_t() % ROWS];
  }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        u32 operand[4];
        operand_of(operand, keys, tile * GROUPS + group);
#pragma unroll
        for (int set = 0; set < SETS; ++set)
          mma<BF16>(scores[tile][set], operand, queries[set].low(group), queries[set].high(group));
      }
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      const float bias = biases[8 * set + odd];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        float& score = scores[i / 2][set][i % 2 * 2 + odd];
        score = fmaf(score, scales.get(i), bias);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) value_scales[i / 2][i % 2] = scales.get(2 * TILES + i);
    biases += TEAM * ROWS;
  }

  DEVICE void value_operand(u32 (&operand)[4], int tile, int group) const {
    operand_of(operand, values, tile * GROUPS + group);
  }

  static DEVICE void store_sums(const u32 (&sums)[2 * GROUPS], float* row) { store_turns<8, 1>(sums, row, lane_g()); }
};
