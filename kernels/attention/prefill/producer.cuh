// Fills the slots with each tile's keys and then its values. Each of the four warps takes 32 of the tokens. The TMA
// brings plain rows straight there. Any other format goes through its Expander, which keeps the codes exact and leaves
// the scales beside them, so that the sums are those of decode attention.
#pragma once
#include "attention/prefill/shared.cuh"

namespace metrale::attention::prefill {

#if HOPPER
template <class C> class Producer {
  using F = typename C::Format;
  using Expander = typename F::Expander;
  using Loader = typename Expander::Loader;
  const PrefillParams& params;
  Shared<C>& shared;
  const int rank;
  PipelineState at;
  u32 landed_phases = 0;

  DEVICE int first_row() const { return rank * kv::WARP_TOKENS; }

  DEVICE void commit() {
    __syncwarp();
    if (elect_one()) shared.pipeline.full[at.stage].arrive();
    at.advance(C::SLOTS);
  }

  // For copies that this warp reads itself.
  template <class Load> DEVICE void start_own(kv::Side side, Load load) {
    load(shared.landed[rank][side]);
    __syncwarp();
    if (elect_one()) shared.landed[rank][side].arrive();
  }
  DEVICE void wait_for_own(kv::Side side) {
    shared.landed[rank][side].wait(landed_phases >> side & 1);
    landed_phases ^= 1 << side;
  }

  // A weight of zero does not hide a NaN or an infinity. So in a tile that some query does not see whole, such values
  // become zeros, and their rows are noted.
  template <class Half, bool HAS_RAW_VALUES, bool HAS_SCALES> DEVICE void zero_non_finite(Range unmasked) {
    using Piece = Vector<u32, 4>;
    u32 found = 0;
    __syncwarp();
#pragma unroll 1
    for (int row = 0; HAS_RAW_VALUES && row < kv::WARP_TOKENS; row += 8) {
      if (unmasked.covers(first_row() + row, 8)) continue;
      u32 zeros[2] = {};
      kv::for_own_pieces(shared.values(at.stage), first_row() + row, [&](int, u32 address) {
        const Piece piece = in_shared<Piece>(address);
#pragma unroll
        for (int i = 0; i < 4; ++i) zeros[i % 2] = fma_pairs<Half>(piece.at[i], 0, zeros[i % 2]);
      });
      if (!(zeros[0] | zeros[1])) continue;
      kv::for_own_pieces(shared.values(at.stage), first_row() + row,
                         [](int, u32 address) { in_shared<Piece>(address) = {}; });
      found |= 1u << row + lane_g();
    }
    if constexpr (HAS_SCALES)
      if (float& scale = shared.scales[at.stage].of_tokens[first_row() + lane_id()]; scale * 0.f != 0.f)
        scale = 0.f, found |= 1u << lane_id();
    found = __reduce_or_sync(ALL_LANES, found);
    if (lane_id() == 0) shared.non_finite[at.stage][rank] = found;
  }

  DEVICE Loader loader_of(const Work<C>& work, const kv::Sequence& sequence, int first) const {
    return {sequence, params.descriptors.sides, first + first_row(), work.wanted};
  }

  DEVICE void load_tiles(const Work<C>& work, int pass) {
    const kv::Sequence sequence = work.sequence(params.inputs);
#pragma unroll 1
    for (TileOrder<C::CHAINS> order = {work.tiles, work.first_part, work.end_chain()}; order.exists();
         order.advance()) {
      const Loader loader = loader_of(work, sequence, order.first_token());
      shared.pipeline.wait_empty(at);
      loader.load(shared.slots[at.stage], kv::KEYS, shared.pipeline.full[at.stage], false, first_row());
      commit();
      const auto load_values = [&](Mbarrier& full) {
        loader.load(shared.values(at.stage), kv::VALUES, full, false, first_row(), pass * C::Values::CHUNKS);
      };
      shared.pipeline.wait_empty(at);
      if (const Range unmasked = work.unmasked.shifted(-order.first_token()); unmasked.covers(0, TILE_TOKENS)) {
        load_values(shared.pipeline.full[at.stage]);
      } else {
        start_own(kv::VALUES, load_values);
        wait_for_own(kv::VALUES);
        zero_non_finite<typename F::Element, true, false>(unmasked);
        fence_proxy_async();
      }
      commit();
    }
  }

  // A side's stored bytes for the next tile are on their way while the other side is expanded.
  DEVICE void expand_tiles(const Work<C>& work) {
    const auto fetch = [&](const Loader& loader, kv::Side side) {
      start_own(side, [&](Mbarrier& landed) { loader.load(shared.expander.stored[rank][side], side, landed); });
    };
    TileOrder<C::CHAINS> next = {work.tiles, work.first_part, work.end_chain()};
#pragma unroll 1
    for (int first = -1; first >= 0 || next.exists();) {
      const kv::Sequence sequence = work.sequence(params.inputs);
      const Loader loader = loader_of(work, sequence, next.first_token());
#pragma unroll
      for (int side = kv::KEYS; side <= kv::VALUES; ++side) {
        if (first >= 0) {
          wait_for_own(kv::Side(side));
          shared.pipeline.wait_empty(at);
          Expander::expand(shared.expander, rank, kv::Side(side), shared.slots[at.stage], at.stage,
                           shared.scales[at.stage], sequence, params.inputs.factor);
          if (const Range unmasked = work.unmasked.shifted(-first); side && !unmasked.covers(0, TILE_TOKENS))
            zero_non_finite<BF16, F::Reader::HAS_RAW_VALUES, true>(unmasked);
          fence_proxy_async();
          commit();
        }
        if (next.exists()) fetch(loader, kv::Side(side));
      }
      first = next.first_token();
      if (next.exists()) next.advance();
    }
  }

  // The values' columns are put in the order that the rotated sums come back in.
  DEVICE void gather_exact(const Work<C>& work) {
    const Inputs& in = params.inputs;
    const kv::Sequence sequence = work.sequence(in);
#pragma unroll 1
    for (int tile = 0; tile < work.exact_tiles(); ++tile) {
      const Range first = work.visible_to(in, work.first_row_of_exact(tile));
      const Range seen = {first.begin, work.visible_to(in, work.first_row_of_exact(tile + 1) - 1).end};
      const kv::ExactLoader<F> loader = {
          {sequence}, params.descriptors.sides, {seen, first.end}, in.shortest(work.request)};
#pragma unroll 1
      for (int side = kv::KEYS; side <= kv::VALUES; ++side) {
        shared.pipeline.wait_empty(at);
        if (side == kv::KEYS) loader.template gather<kv::IN_ORDER>(shared.slots[at.stage], kv::KEYS, first_row());
        else loader.template gather<F::RUN>(shared.slots[at.stage], kv::VALUES, first_row());
        cp_async_wait_all();
        if (!loader.is_served()) {
          __syncwarp();
          kv::fill_rows_with_nan(shared.slots[at.stage], first_row(), kv::WARP_TOKENS);
        }
        if (side == kv::VALUES) zero_non_finite<typename F::Element, true, false>({});
        fence_proxy_async();
        commit();
      }
    }
  }

 public:
  DEVICE Producer(const PrefillParams& params, Shared<C>& shared, int rank)
      : params(params), shared(shared), rank(rank) {}

  // The first warp also finds the work, one item ahead.
  DEVICE void run(u32 block, u32 blocks) {
    if (rank == 0) shared.schedulers[lane_id()] = {params.inputs, block, params.teams};
#pragma unroll 1
    for (u32 wave = 0;; ++wave) {
      if (rank == 0) {
        Scheduler<C> scheduler = shared.schedulers[lane_id()];
        const Work<C> found = scheduler.next(params.inputs, block, blocks);
        shared.schedulers[lane_id()] = scheduler;
        shared.work_pipeline.producer_acquire(wave);
        if (elect_one()) shared.works[wave % WORK_STAGES] = found, shared.work_pipeline.producer_commit(wave);
      }
      if (!wave) continue;
      const Work<C>& work = shared.wait_for_work(wave - 1);
      if (!uniform(work.rows)) return;
      if constexpr (Expander::EXPANDS) {
        expand_tiles(work);
      } else {
#pragma unroll 1
        for (int pass = 0; pass < C::PASSES; ++pass) load_tiles(work, pass);
      }
      if constexpr (F::HAS_RING) gather_exact(work);
      shared.work_pipeline.consumer_release(wave - 1);
    }
  }
};
#endif

}  // namespace metrale::attention::prefill
