// Decode attention for few queries of each request, straight from the stored bytes of any KV format. For queries
// [token][head][WIDTH] it leaves partials (attention/partials.cuh), which merge_partials.cu merges.
//
// Traits: Format, CHAINS, GQA_RATIO, HAS_CAP, the ROWS of a query tile, a block's TEAMS, each with STAGES of
//   STAGE_BYTES, REGISTERS and SHARED_BYTES; the EARLY_STAGES to prefetch, and the PARTIAL_TILES that a partial costs.
// Grid: any number of blocks that are all resident. Their teams share the work as attention/stream_k.cuh says.
// Warps: each team's (team.cuh), and then a producer for each team, which finds its work and loads its tiles.
// Barriers: a pipeline of work and one of tiles for each team, its named barrier, and one more once they are set up.
#pragma once
#include "attention/decode/team.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention::decode {

struct DecodeParams {
  Descriptors descriptors;
  Inputs inputs;
  Partials partials;
};

template <class C> struct Shared {
  TeamShared<C> teams[C::TEAMS];
  typename C::Format::Reader::Shared tables;
};

// Its first work is guessed before pdl_wait, which only draws the first tiles into the L2 cache. The same code then
// runs again, and finds itself in the instruction cache.
template <class C> class Producer {
  using F = typename C::Format;
  const DecodeParams& params;
  TeamShared<C>& shared;
  StreamK<C> started;  // as it was before the first work
  PipelineState at;
  u32 published = 0;
  int early_stages = HOPPER ? C::EARLY_STAGES : 0;
  bool is_guess = HOPPER, is_checked = !HOPPER, is_published;
  Change change = Change::COSTS;  // since the guess

  DEVICE void publish(const Work<C>& work) {
    constexpr int PIECES = F::WIDTH / 8;
    const Inputs& in = params.inputs;
    auto& given = shared.given[published % WORK_STAGES];
    shared.work_pipeline.producer_acquire(published);
    if (work.rows && given.come_with(published)) {
#pragma unroll 4
      for (int i = lane_id(); i < C::ROWS * PIECES; i += WARP)
        cp_async<16>(shared_address(given.rows) + 16 * i,
                     reinterpret_cast<const u8*>(work.template query<F>(in, i / PIECES) + i % PIECES * 8));
      if constexpr (F::HAS_RING)
        if (const int first = 16 * lane_id(); first < F::WIDTH)
          cp_async<16>(shared_address(given.gains + first), kv::Slot<F>{work.sequence(in)}.gains() + first);
      cp_async_mbarrier_hold(shared.work_pipeline.full[published % WORK_STAGES]);
    }
    __syncwarp();
    if (elect_one()) shared.works[published % WORK_STAGES] = work, shared.work_pipeline.producer_commit(published);
    ++published, is_published = true;
  }

  // Asked as late as possible, so that the first lookups are in flight beside its own loads.
  DEVICE bool guessed_right() {
    if (is_checked) return true;
    is_checked = true, change = started.refresh(params.inputs);
    return change == Change::NOTHING;
  }

  // These two return whether to go on.
  template <class Reader, class Loader> DEVICE bool load_tile(const Work<C>& work, const Loader& loader) {
    const bool once = work.request.count * C::GQA_RATIO <= C::ROWS;
    if (!is_guess && !guessed_right()) return false;
    if (!is_guess && !is_published) publish(work);
#pragma unroll 1
    for (int side = kv::KEYS; side < (Reader::HAS_ONE_STAGE ? 1 : 2); ++side) {
      if (is_guess) {
        if (loader.prefetch(kv::Side(side)); !--early_stages) return false;
        continue;
      }
      Mbarrier& full = shared.pipeline.full[at.stage];
      shared.pipeline.wait_empty(at);
      loader.load(shared.template stage<Reader>(at), kv::Side(side), full, once);
      __syncwarp();
      if (elect_one()) full.arrive();
      at.advance(C::STAGES);
    }
    return true;
  }

  DEVICE bool produce(const Work<C>& work) {
    const Inputs& in = params.inputs;
    const kv::Sequence sequence = work.sequence(in);
    const Range wanted = work.template stored_for_any<F>(in);
    is_published = false;
#pragma unroll 1
    for (int part = work.first_part; part < work.end_chain(); ++part)
#pragma unroll 1
      for (int tile = work.tiles.first_of_chain(part); tile < work.tiles.end; tile += C::CHAINS) {
        const typename F::Reader::Loader loader(sequence, params.descriptors.sides, tile * TILE_TOKENS, wanted);
        if (!load_tile<typename F::Reader>(work, loader)) return false;
      }
    if constexpr (F::HAS_RING)
      if (work.has_exact()) {
        const Range first = work.visible_to(in, 0), seen = {first.begin, work.visible_to(in, work.rows - 1).end};
        const int shortest = in.shortest(work.request);
        const kv::ExactLoader<F> loader = {{sequence}, params.descriptors.sides, {seen, first.end}, shortest};
        if (!load_tile<kv::ExactReader<F>>(work, loader)) return false;
      }
    if (is_guess || !guessed_right()) return false;
    if (!is_published) publish(work);
    return work.rows;
  }

 public:
  DEVICE Producer(const DecodeParams& params, TeamShared<C>& shared) : params(params), shared(shared) {}

  template <class Wait> DEVICE void run(u32 team, u32 teams, Wait wait) {
    StreamK<C> scheduler;
    Work<C> work;
    if (!is_guess) wait();
#pragma unroll 1
    while (true) {
      const Change since = change;
      change = Change::NOTHING;
      if (since == Change::COSTS) started.start(params.inputs, team, teams);
      if (since != Change::NOTHING) scheduler = started;
#pragma unroll 1
      for (bool is_known = since == Change::NOTHING;; is_known = false) {
        if (!is_known) work = scheduler.next(params.inputs);
        if (!produce(work)) break;
      }
      if (is_guess) wait(), is_guess = false;
      else if (change == Change::NOTHING) return;
    }
  }
};

template <class Traits>
__global__ void __maxnreg__(Traits::REGISTERS) decode_attention(const __grid_constant__ DecodeParams params) {
  using C = Config<Traits>;
  constexpr int CONSUMERS = C::TEAMS * Team<C>::WARPS, THREADS = (CONSUMERS + C::TEAMS) * WARP, READY = 1 + C::TEAMS;
  static_assert(sizeof(Shared<C>) <= C::SHARED_BYTES, "the launch gives too little shared memory");
  Shared<C>& shared = dynamic_shared<Shared<C>>();
  const int warp = warp_id();

  if (warp >= CONSUMERS) {
    const int team = warp - CONSUMERS;
#if HOPPER
    if (C::Format::HAS_RING && lane_id() < 2) tma_prefetch_descriptor(params.descriptors.sides[lane_id()]);
#endif
    return Producer<C>(params, shared.teams[team]).run(blockIdx.x * C::TEAMS + team, C::TEAMS * gridDim.x, [] {
      named_barrier_sync_unaligned(READY, THREADS);
      pdl_wait();
      pdl_launch_dependents();  // in this order, because merge_partials reads the batch before its own wait
    });
  }

  const int team = warp / Team<C>::WARPS, rank = warp % Team<C>::WARPS;
  TeamShared<C>& own = shared.teams[team];
  for (TeamShared<C>& each : shared.teams) {
    each.pipeline.init(C::STAGES, CONSUMERS * WARP, 1, TEAM_WARPS * Team<C>::ARRIVALS);
    each.work_pipeline.init(WORK_STAGES, CONSUMERS * WARP, 1, Team<C>::WARPS * WARP);
  }
  shared.tables.fill(threadIdx.x, CONSUMERS * WARP);
  // Rows that are not loaded would otherwise look like NaN at times, which only costs time.
  for (int i = rank * WARP + lane_id(); C::Format::Reader::HAS_RAW_VALUES && i < sizeof(own.stages) / 16;
       i += Team<C>::WARPS * WARP)
    reinterpret_cast<uint4*>(own.stages)[i] = {};
#if HOPPER
  fence_mbarrier_init(), fence_proxy_async();
#endif
  named_barrier_sync_unaligned(READY, THREADS);
  pdl_wait();
  Team<C>(params.inputs, params.partials, own, 1 + team, rank).run(shared.tables);
}

}  // namespace metrale::attention::decode
