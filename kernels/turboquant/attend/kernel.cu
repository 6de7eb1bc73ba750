// Attention straight from the cache. It leaves each query a part for each split, which finish.cu joins.
//
// A block has WARPS warps in teams of TEAM, and one more if HAS_SPARE_WARP. A paged cache's exact tokens are cut into
// EXACT_SPLITS splits of their own, each for a single warp.
#include "turboquant/attend/team.cuh"

constexpr int RING_STEPS = RING_TOKENS / MMA_ROWS;
constexpr int EARLY_STEPS = 2;  // of each warp, drawn into the L2 cache before the wait

// The ring's steps go round the first four splits, and the sinks to the next.
DEVICE void attend_to_exact(const Task& task, const Chunk<Half>& chunk, const Partials& parts) {
  wait_then_let_finish_start();
  const Job job(task, task.read_span());
  if (job.rows <= 0) return;
  constexpr int SHARERS = EXACT_SPLITS < RING_STEPS ? EXACT_SPLITS : RING_STEPS;
  static_assert((SHARERS & SHARERS - 1) == 0, "the first step is found with a mask");
  const int longest = job.longest(), oldest = 2 * pages_at(job.tokens_seen_by(0));
  const Steps ring = {oldest + (job.split - oldest & SHARERS - 1), ceil_div(longest - SINKS, MMA_ROWS), SHARERS};
  const bool has_sinks = job.split == RING_STEPS % max(EXACT_SPLITS, 1), has_ring = job.split < SHARERS;
  Running<ExactReader> running;
  ExactReader reader(job, chunk);
#pragma unroll 1
  for (int is_ring = !has_sinks; is_ring <= has_ring; ++is_ring) {
    reader.origin = is_ring ? SINKS : 0, reader.limit = is_ring ? longest : SINKS;
    walk(running, reader, job, is_ring ? ring : Steps{0, longest > 0, 1});
  }
  running.settle();
  put<ExactReader>(running, job, [&](int row) { return parts.slot(job.query_at(row), job.split, WIDTH); });
}

DEVICE void prefetch_exact(const Task& task, const Chunk<Half>& chunk) {
  if (task.split || task.first_row || !elect_one()) return;
  for (int side = KEYS; side <= VALUES; ++side) {
    const ExactRows rows(task.cache, chunk, Side(side), task.request, task.head, 0);
    prefetch_range(rows.held, (SINKS + RING_TOKENS) * WIDTH * sizeof(Half));
  }
}

// Prefetches the start of a job, and returns its steps, for a length that earlier kernels may yet change.
DEVICE Steps guess_steps(const Task& task, const Chunk<Half>& chunk, const Plan& plan, const Team& team,
                         Shared& shared) {
  const Job job(task, task.read_span());
  if (job.rows <= 0) return task.no_steps();
  const Reader reader = shared.reader(job, chunk, team);
  const Steps steps = job.steps(plan), own = steps.share(team.rank, TEAM);
  reader.prefetch_start(team, steps);
#pragma unroll 1
  for (int step = own.first; step < min(own.first + EARLY_STEPS * own.stride, own.end); step += own.stride)
    reader.prefetch(step);
  return IS_PLAIN ? task.no_steps() : steps;  // where a plain step ends depends on the exact length
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    attend(const __grid_constant__ Cache cache, const __grid_constant__ Chunk<Half> chunk,
           const __grid_constant__ Queries queries, const Plan plan, const Partials parts) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  const int warp = warp_id();
  const Team team = {warp / TEAM, warp % TEAM};
  const bool is_spare = HAS_SPARE_WARP && warp == WARPS;

  // Tiles of one head share a block and its L1 cache; other jobs are spread over the SMs. Each round shifts the jobs
  // along the teams, so that different teams take a long request's rounds.
  const u32 slots = gridDim.x * TEAMS;
  const u32 slot = tiles_of(queries) > 1 ? blockIdx.x * TEAMS + team.index : team.index * gridDim.x + blockIdx.x;
  auto place_in = [&](int round) {
    const u32 index = round ? (slot + round * ceil_div(slots, plan.rounds)) % slots : slot;
    Place place(cache, queries, index, plan.round_splits);
    place.split += round * plan.round_splits;
    return place;
  };
  // Exact splits start from the last teams, which are the ones that may be idle.
  const u32 exact_index = HAS_SPARE_WARP ? gridDim.x - 1 - blockIdx.x : (slots - 1 - slot) * TEAM + team.rank;
  const Task exact = {{cache, queries, exact_index, u32(max(EXACT_SPLITS, 1))}, cache, queries};
  const bool has_exact = HAS_PAGES && is_spare == HAS_SPARE_WARP && exact.exists();

  if (has_exact) prefetch_exact(exact, chunk);
  Place place = place_in(0);
  Steps guess = {};
  if (const Task task = {place, cache, queries}; !is_spare && task.exists())
    guess = guess_steps(task, chunk, plan, team, shared);
  shared.fill(cache);

  if (has_exact) attend_to_exact(exact, chunk, parts);
  if (is_spare) return;
#pragma unroll 1
  for (u32 rounds_left = 1;;) {
    if (const Task task = {place, cache, queries}; task.exists())
      attend_as_team(task, guess, chunk, plan, team, shared, parts);
    if (!HAS_ROUNDS) break;
    if (rounds_left & 1) {  // each lane looks at one round
      wait_then_let_finish_start();
      const Task later = {place_in(lane_id()), cache, queries};
      const bool exists = lane_id() < plan.rounds && later.exists();
      rounds_left |= __ballot_sync(ALL_LANES, exists && Job(later, later.read_span()).is_needed(plan));
    }
    if (!(rounds_left &= rounds_left - 1)) break;
    place = place_in(__ffs(rounds_left) - 1);
    guess = place.no_steps();
  }
}
