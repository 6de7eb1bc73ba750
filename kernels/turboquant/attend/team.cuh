// A team does one job: its warps take the split's steps in turn, add their parts in shared memory, and rotate the sums
// back.
#pragma once
#include "turboquant/attend/exact.cuh"
#include "turboquant/attend/walk.cuh"
#if QJL
#include "turboquant/attend/regions.cuh"
using Reader = RegionReader;
#elif BITS < 16
#include "turboquant/attend/pages.cuh"
using Reader = PageReader;
#else
using Reader = ExactReader;
#endif

constexpr int TEAMS = WARPS / TEAM;

struct Shared {
#if BITS < 16
  LevelTable table;
  Reader::TeamShared teams[TEAMS];
#endif
  Signs signs;
  float tops[WARPS][ROWS];
  SoftmaxState states[WARPS][ROWS];
  alignas(16) float sums[WARPS][ROWS][WIDTH + 4];  // the padding spreads a warp's stores over the banks

  DEVICE void fill(const Cache& cache) {
#if BITS < 16
    table.fill();
    signs.fill(cache);
    __syncthreads();
#endif
  }

  DEVICE Reader reader(const Job& job, const Chunk<Half>& chunk, const Team& team) {
#if BITS < 16
    return {job, table, teams[team.index]};
#else
    return {job, chunk};
#endif
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// After this the warps have the same top for each query, so their parts only need adding.
DEVICE void agree_on_tops(Running<Reader>& running, const Team& team, Shared& shared) {
  float(*const tops)[ROWS] = shared.tops + team.index * TEAM;
#pragma unroll
  for (int query = 0; query < 2 * SETS; ++query)
    if (lane_id() < 4 && column_of(query) < ROWS)
      tops[team.rank][column_of(query)] = running.states[query / 2][query % 2].max;
  running.settle();
  team.sync();
  if (TEAM == 1) return;
  float found[SETS][2];
#pragma unroll
  for (int query = 0; query < 2 * SETS; ++query) {
    const int row = column_of(query) % ROWS;
    found[query / 2][query % 2] = fmaxf(tops[min(lane_g(), TEAM - 1)][row], tops[min(lane_g() + 8, TEAM - 1)][row]);
  }
  running.raise_max(found);
}

// One warp adds a query's parts. Its halves take the even and the odd warps'.
DEVICE void add_parts(const Shared& shared, const Team& team, int row, SoftmaxState& state, float* destination) {
  const int first = team.index * TEAM;
  const SoftmaxState own = lane_id() < TEAM ? shared.states[first + lane_id()][row] : SoftmaxState{};
  WarpRow sums = {};
#pragma unroll
  for (int even = 0; even < TEAM; even += 2)
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
      if (const int rank = even + lane_id() / 16; even + 1 < TEAM || rank < TEAM)
        sums.at[group][0] += shared.sums[first + rank][row][16 * group + sums.k()];
#pragma unroll
  for (auto& sum : sums.at) sum[0] = sum_across<16, 16>(sum[0]);
  const float total = sum_across<1, 8>(own.sum);
  if constexpr (!IS_PLAIN) {
    sums.rotate_back(shared.signs, [&](int dimension, float sum) { destination[dimension] = sum; });
  } else if (lane_id() < 16) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) destination[16 * group + sums.k()] = sums.at[group][0];
  }
  if (lane_id() == 0) state = {own.max, total};
}

// Shared memory has room for the biases of one leg.
DEVICE Steps first_leg(Steps steps) {
  return {steps.first, HAS_LEGS ? min(steps.first + MOST_STEPS * steps.stride, steps.end) : steps.end, steps.stride};
}

// The work starts from a guess at the steps, while the length is on its way.
DEVICE void attend_as_team(const Task& task, const Steps guess, const Chunk<Half>& chunk, const Plan& plan,
                           const Team& team, Shared& shared, const Partials& parts) {
  Job job(task);
  Reader reader = shared.reader(job, chunk, team);
  auto prepare = [&](Steps steps) {
    reader.prepare(team, first_leg(steps));
    load_first(reader, steps.share(team.rank, TEAM));
  };
  Steps steps = guess;
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    // Within the loop, so that the compiler works out the addresses before the wait.
    wait_then_let_finish_start();
    const Span span = task.read_span();
#pragma unroll 1
    for (int row = TEAM - 1 - team.rank; is_guess && row < ROWS; row += TEAM) reader.prepare_query(row, shared.signs);
    prepare(steps);
    if (!is_guess) break;
    job.measure(span);
    if (!job.is_needed(plan)) return;
    steps = job.steps(plan);
    if (steps.end == guess.end && steps.stride == guess.stride) break;
  }

  Running<Reader> running;
#pragma unroll 1
  for (;;) {
    reader.start(team);
    walk(running, reader, job, first_leg(steps).share(team.rank, TEAM));
    if (first_leg(steps).end == steps.end) break;
    steps.first = first_leg(steps).end;
    team.sync();
    prepare(steps);
  }

  agree_on_tops(running, team, shared);
  const int warp = team.index * TEAM + team.rank;
  put<Reader>(running, job, [&](int row) { return Slot{shared.states[warp][row], shared.sums[warp][row]}; });
  team.sync();
#pragma unroll 1
  for (int row = team.rank; row < job.rows; row += TEAM) {
    const Slot slot = parts.slot(job.query_at(row), EXACT_SPLITS + job.split, WIDTH);
    add_parts(shared, team, row, slot.state, slot.sums);
  }
}
