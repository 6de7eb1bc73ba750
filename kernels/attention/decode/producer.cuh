// The decode kernel's producer warps. Each finds the block's work, they fill the stages in turn, and the first tells
// the consumers of it.
//
// The first work is guessed before pdl_wait, which only draws the first tiles into the L2 cache. The same code then
// runs again, and finds itself in the instruction cache.
#pragma once
#include "attention/decode/shared.cuh"

namespace metrale::attention::decode {

template <class C, class Scheduler> class Producer {
  using F = typename C::Format;
  const DecodeParams& params;
  Shared<C>& shared;
  const int rank;
  Scheduler started;  // as it was before the first work
  PipelineState at;
  u32 published = 0;
  int early_stages = HOPPER ? C::EARLY_STAGES : 0;
  bool is_guess = HOPPER, is_checked = !HOPPER, is_published;
  Change change = Change::COSTS;  // since the guess

  DEVICE void publish(const Work<C>& work) {
    constexpr int PIECES = F::WIDTH / 8;
    const Inputs& in = params.inputs;
    auto& staged = shared.staged[published % WORK_STAGES];
    shared.work_pipeline.producer_acquire(published);
    if (work.rows && staged.come_with(published)) {
#pragma unroll 4
      for (int i = lane_id(); i < C::ROWS * PIECES; i += WARP)
        cp_async<16>(shared_address(staged.rows) + 16 * i,
                     reinterpret_cast<const u8*>(work.template query<F>(in, i / PIECES) + i % PIECES * 8));
      if constexpr (F::HAS_RING)
        if (const int first = 16 * lane_id(); first < F::WIDTH)
          cp_async<16>(shared_address(staged.gains + first), kv::Slot<F>{work.sequence(in)}.gains() + first);
    }
    cp_async_mbarrier_arrive(shared.work_pipeline.full[published % WORK_STAGES]);
    if (elect_one()) shared.works[published % WORK_STAGES] = work, shared.work_pipeline.producer_commit(published);
    ++published, is_published = true;
  }

  // Asked as late as possible, so that the first lookups are in flight beside its own loads.
  DEVICE bool guessed_right() {
    if (is_checked) return true;
    is_checked = true, change = started.refresh(params.inputs);
    if (change != Change::NOTHING) at = {};
    return change == Change::NOTHING;
  }

  // These two return whether to go on.
  template <class Reader, class LoaderOf> DEVICE bool load_tile(const Work<C>& work, LoaderOf loader_of) {
    const auto owns_stage = [&] { return at.stage % C::PRODUCERS == rank; };
    if (Reader::HAS_ONE_STAGE && !owns_stage()) return at.advance(C::STAGES), true;
    const auto loader = loader_of();
    const bool once = work.request.count * C::GQA_RATIO <= C::ROWS;
    if (!is_guess && !guessed_right()) return false;
    if (!is_guess && !is_published) publish(work);
#pragma unroll 1
    for (int side = kv::KEYS; side < (Reader::HAS_ONE_STAGE ? 1 : 2); ++side, at.advance(C::STAGES)) {
      if (!owns_stage()) continue;
      if (is_guess) {
        if (loader.prefetch(kv::Side(side)); !--early_stages) return false;
        continue;
      }
      Mbarrier& full = shared.pipeline.full[at.stage];
      shared.pipeline.wait_empty(at);
      loader.load(shared.template stage<Reader>(at), kv::Side(side), full, once);
      if (F::Reader::USES_CP_ASYNC) cp_async_mbarrier_arrive(full);
      __syncwarp();
      if (elect_one()) full.arrive();
    }
    return true;
  }

  DEVICE bool produce(const Work<C>& work) {
    const Inputs& in = params.inputs;
    const kv::Sequence sequence = work.sequence(in);
    const Range wanted = work.template stored_for_any<F>(in);
    is_published = rank > 0;
#pragma unroll 1
    for (TileOrder<C::CHAINS> order = {work.tiles, work.first_part, work.end_chain()}; order.exists();
         order.advance()) {
      const auto loader_of = [&] {
        return typename F::Reader::Loader(sequence, params.descriptors.sides, order.first_token(), wanted);
      };
      if (!load_tile<typename F::Reader>(work, loader_of)) return false;
    }
    if constexpr (F::HAS_RING) {
      const auto loader_of = [&] {
        const Range first = work.visible_to(in, 0), seen = {first.begin, work.visible_to(in, work.rows - 1).end};
        return kv::ExactLoader<F>{{sequence}, params.descriptors.sides, {seen, first.end}, in.shortest(work.request)};
      };
      if (work.has_exact() && !load_tile<kv::ExactReader<F>>(work, loader_of)) return false;
    }
    if (is_guess || !guessed_right()) return false;
    if (!is_published) publish(work);
    return work.rows;
  }

 public:
  DEVICE Producer(const DecodeParams& params, Shared<C>& shared, int rank)
      : params(params), shared(shared), rank(rank) {}

  template <class Wait> DEVICE void run(u32 block, u32 blocks, Wait wait) {
    Scheduler scheduler;
    Work<C> work;
    if (!is_guess) wait();
#pragma unroll 1
    while (true) {
      const Change since = change;
      change = Change::NOTHING;
      if (since == Change::COSTS) started.start(params.inputs, params.partials, block, blocks);
      if (since != Change::NOTHING) scheduler = started;
#pragma unroll 1
      for (bool is_known = since == Change::NOTHING;; is_known = false) {
        if (!is_known) work = scheduler.next(params.inputs);
        if (!produce(work)) break;
      }
      if (is_guess) at = {}, is_guess = false, wait();
      else if (change == Change::NOTHING) return;
    }
  }
};

}  // namespace metrale::attention::decode
