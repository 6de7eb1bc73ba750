// The decode kernel's producer warps, which fill the stages in turn.
//
// On Hopper they go through the guessed work before pdl_wait, which only draws its first tiles into the L2 cache. They
// then start on it again, so that the first lookups are in flight while the scheduler checks its guess.
#pragma once
#include "attention/decode/shared.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention::decode {

template <class C> class ProducerWarp {
  using F = typename C::Format;
  enum class Pass { PREFETCH, SPECULATE, LOAD };
  const DecodeParams& params;
  Shared<C>& shared;
  const int rank;
  PipelineState at;
  int early_stages = C::EARLY_STAGES;
  Pass pass = HOPPER ? Pass::PREFETCH : Pass::LOAD;

  DEVICE bool is_work_right() {
    if (pass != Pass::SPECULATE) return true;
    shared.work_pipeline.consumer_wait(0);
    pass = Pass::LOAD;
    return uniform(shared.is_guess_right);
  }

  // These two return whether they got to the end.
  template <class Reader, class LoaderOf> DEVICE bool load_tile(const Work<C>& work, LoaderOf loader_of) {
    const auto owns_stage = [&] { return at.stage % C::PRODUCERS == rank; };
    if (Reader::HAS_ONE_STAGE && !owns_stage()) return at.advance(C::STAGES), true;
    const auto loader = loader_of();
    const bool once = work.request.count * C::GQA_RATIO <= C::ROWS;
    if (!is_work_right()) return false;
#pragma unroll 1
    for (int side = kv::KEYS; side < (Reader::HAS_ONE_STAGE ? 1 : 2); ++side, at.advance(C::STAGES)) {
      if (!owns_stage()) continue;
      if (pass == Pass::PREFETCH) {
        loader.prefetch(kv::Side(side));
        __syncwarp();
        if (!--early_stages) return false;
        continue;
      }
      Mbarrier& full = shared.pipeline.full[at.stage];
      shared.pipeline.wait_empty(at);
      loader.load(shared.template stage<Reader>(at), kv::Side(side), full, once);
      if (F::Reader::USES_CP_ASYNC) cp_async_mbarrier_arrive(full);
      __syncwarp();
      if (elect_one()) full.arrive();
      __syncwarp();  // or the compiler takes the whole loop for divergent
    }
    return true;
  }

  DEVICE bool produce(const Work<C> work) {
    const Inputs& in = params.inputs;
    const kv::Sequence sequence = work.sequence(in);
    const Range wanted = work.template stored_for_any<F>(in);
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
    return is_work_right();
  }

 public:
  DEVICE ProducerWarp(const DecodeParams& params, Shared<C>& shared, int rank)
      : params(params), shared(shared), rank(rank) {}

  DEVICE void run() {
#pragma unroll 1
    for (u32 number = 0;;) {
      if (pass == Pass::LOAD) shared.work_pipeline.consumer_wait(number);
      const Work<C>& work = pass == Pass::LOAD ? shared.works[number % WORK_STAGES] : shared.guess;
      const bool is_done = produce(work);
      if (pass == Pass::PREFETCH) {
        at = {}, pass = Pass::SPECULATE;
        pdl_wait();
      } else if (!is_done) {
        at = {};
      } else if (uniform(work.rows)) {
        shared.work_pipeline.consumer_release(number++);
      } else {
        return;
      }
    }
  }
};

}  // namespace metrale::attention::decode
