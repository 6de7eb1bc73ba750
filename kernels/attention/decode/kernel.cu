// Split-KV decode attention for few queries, straight from the stored bytes of any KV format. For queries
// [request][token][head][WIDTH] it leaves partials [query][split][WIDTH], which merge_splits.cu merges.
//
// Traits: Format, Splits (split_kv.cuh), GQA_RATIO, the ROWS of a query tile, whether tokens are READ_ONCE,
//   SEGMENT_STEPS and HAS_SEGMENTS (worker.cuh), REGISTERS, SHARED_BYTES, and the CARVEOUT of an SM's shared memory,
//   which CUDA keeps with the function and not with the launch.
// Grid: a block for each SM, or more if one wave needs them.
// Warps: WARPS, in workers of KV_WARPS that each do one work item a wave. A format's exact prefix and ring are
//   EXACT_SPLITS further splits, each for a single warp: the block's extra one if it HAS_SPARE_WARP. (A lone warp takes
//   about 2.5 ns an instruction on an H100, so they would otherwise hold up a worker.)
// Barriers: __syncthreads once the reader's tables are filled, and then a named barrier for each worker.
#pragma once
#include "attention/decode/worker.cuh"
#include "formats/kv/format.cuh"

namespace metrale::attention::decode {

template <class Splits> struct DecodeParams {
  Inputs inputs;
  SplitPlan<Splits> plan;
  Partials partials;
};

template <class Traits> struct Config : Traits {
  using Plan = SplitPlan<typename Traits::Splits>;
  using Work = decode::Work<Config>;
  static constexpr int WIDTH = Traits::Format::WIDTH, SETS = ceil_div(Traits::ROWS, MMA_COLUMNS);
  static constexpr int WORKERS = Traits::WARPS / Traits::KV_WARPS;
};

// The ring's steps go round the first four splits, and the prefix to the next.
template <class C> DEVICE void attend_to_exact(const Task<C>& task, const Partials& partials) {
  constexpr int RING_STEPS = kv::RING_TOKENS / MMA_ROWS, PREFIX = kv::EXACT_PREFIX;
  constexpr int SHARERS = C::EXACT_SPLITS < RING_STEPS ? C::EXACT_SPLITS : RING_STEPS;
  static_assert((SHARERS & SHARERS - 1) == 0, "the first step is found with a mask");
  pdl_wait_then_launch_merge();
  const Work<C> work(task, task.read_span());
  if (work.rows <= 0) return;
  const int longest = work.longest(), oldest = 2 * kv::groups_at(work.visible_to(0).end);
  const Steps ring = {oldest + (work.split - oldest & SHARERS - 1), ceil_div(longest - PREFIX, MMA_ROWS), SHARERS};
  const bool has_prefix = work.split == RING_STEPS % C::EXACT_SPLITS, has_ring = work.split < SHARERS;
  Mainloop<C, kv::ExactReader<C>> mainloop;
  kv::ExactReader<C> reader(work);
#pragma unroll 1
  for (int is_ring = !has_prefix; is_ring <= has_ring; ++is_ring) {
    reader.origin = is_ring ? PREFIX : 0, reader.limit = is_ring ? longest : PREFIX;
    mainloop.run(reader, work, is_ring ? ring : Steps{0, longest > 0, 1});
  }
  mainloop.softmax.finalize();
  mainloop.store(work, [&](int row) { return partials.slot(work.query_at(row), work.split, C::WIDTH); });
}

template <class C> DEVICE void prefetch_exact(const Task<C>& task) {
  if (task.split || task.first_row || !elect_one()) return;
  for (int side = kv::KEYS; side <= kv::VALUES; ++side) {
    const auto rows = task.in.template exact_rows<typename C::Format>(kv::Side(side), task.request, task.head, 0);
    prefetch_range(rows.held, (kv::EXACT_PREFIX + kv::RING_TOKENS) * C::WIDTH * sizeof(*rows.held));
  }
}

// Prefetches the start of a work item, and returns its steps, for a length that earlier kernels may yet change.
template <class C>
DEVICE Steps guess_steps(const Task<C>& task, const typename C::Plan& plan, const Worker<C>& worker,
                         Shared<C>& shared) {
  constexpr int EARLY_STEPS = 2;  // of each warp
  const Work<C> work(task, task.read_span());
  if (work.rows <= 0) return task.no_steps();
  const ReaderOf<C> reader(work, shared.reader, worker);
  const Steps steps = work.steps(plan), own = worker.share_of(steps);
  reader.prefetch_start(worker, steps);
#pragma unroll 1
  for (int step = own.first; step < min(own.first + EARLY_STEPS * own.stride, own.end); step += own.stride)
    reader.prefetch(step);
  return ReaderOf<C>::NEEDS_LENGTH ? task.no_steps() : steps;
}

template <class Traits>
__global__ void __maxnreg__(Traits::REGISTERS)
    decode_attention(const __grid_constant__ DecodeParams<typename Traits::Splits> params) {
  using C = Config<Traits>;
  static_assert(sizeof(Shared<C>) <= C::SHARED_BYTES, "the launch gives too little shared memory");
  extern __shared__ Shared<C> decode_memory[];  // dynamic_shared's wider alignment changes the generated code
  Shared<C>& shared = decode_memory[0];
  const Inputs& in = params.inputs;
  const auto plan = params.plan;  // a reference costs a plain cache's mainloop 30 instructions at 16 rows
  const int warp = warp_id();
  const Worker<C> worker = {warp / C::KV_WARPS, warp % C::KV_WARPS};
  const bool is_spare = C::HAS_SPARE_WARP && warp == C::WARPS;

  // Tiles of one head share a block and its L1 cache; other items are spread over the SMs. Each wave shifts the items
  // along the workers, so that different workers take a long request's waves.
  const u32 slots = gridDim.x * C::WORKERS;
  const u32 slot =
      query_tiles<C>(in.batch) > 1 ? blockIdx.x * C::WORKERS + worker.index : worker.index * gridDim.x + blockIdx.x;
  auto item_in = [&](int wave) {
    const u32 index = wave ? (slot + wave * ceil_div(slots, plan.waves)) % slots : slot;
    Coordinates item = coordinates_of<C>(in, index, plan.wave_splits);
    item.split += wave * plan.wave_splits;
    return item;
  };
  // Exact splits start from the last workers, which are the ones that may be idle.
  const u32 exact_index =
      C::HAS_SPARE_WARP ? gridDim.x - 1 - blockIdx.x : (slots - 1 - slot) * C::KV_WARPS + worker.rank;
  const Task<C> exact = {coordinates_of<C>(in, exact_index, max(C::EXACT_SPLITS, 1)), in};
  const bool has_exact = is_spare == C::HAS_SPARE_WARP && exact.exists();

  if constexpr (C::Format::HAS_RING)
    if (has_exact) prefetch_exact(exact);
  Coordinates item = item_in(0);
  Steps guess = {};
  if (const Task<C> task = {item, in}; !is_spare && task.exists()) guess = guess_steps(task, plan, worker, shared);
  shared.reader.fill(in.view);

  if constexpr (C::Format::HAS_RING)
    if (has_exact) attend_to_exact(exact, params.partials);
  if (is_spare) return;
#pragma unroll 1
  for (u32 waves_left = 1;;) {
    if (const Task<C> task = {item, in}; task.exists())
      attend_as_worker(task, guess, plan, worker, shared, params.partials);
    if (!C::Splits::HAS_WAVES) break;
    if (waves_left & 1) {  // each lane looks at one wave
      pdl_wait_then_launch_merge();
      const Task<C> later = {item_in(lane_id()), in};
      const bool exists = lane_id() < plan.waves && later.exists();
      waves_left |= __ballot_sync(ALL_LANES, exists && Work<C>(later, later.read_span()).is_needed(plan));
    }
    if (!(waves_left &= waves_left - 1)) break;
    item = item_in(__ffs(waves_left) - 1);
    guess = item.no_steps();
  }
}

}  // namespace metrale::attention::decode
