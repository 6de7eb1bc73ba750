// Fills the slots with each tile's keys and then its values. Each of the four warps takes 32 of the tokens. The TMA
// brings plain rows straight there. Any other format goes through its Expander, which keeps the codes exact and leaves
// the scales beside them, so that the sums are those of decode attention.
// A tile that expand.cu has done is only copied.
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
    __syncwarp();  // one lane's next copy may overwrite what the others have read
    shared.pipeline.full[at.stage].arrive();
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
      if (float& scale = shared.slots[at.stage].scale(first_row() + lane_id()); scale * 0.f != 0.f)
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
      loader.load(shared.slots[at.stage].tile, kv::KEYS, shared.pipeline.full[at.stage], false, first_row());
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

  DEVICE void copy_expanded(const Work<C>& work, const kv::Sequence& sequence, int first, kv::Side side) {
    shared.pipeline.wait_empty(at);
    if (rank == 0 && elect_one()) {
      Mbarrier& full = shared.pipeline.full[at.stage];
      const auto& source = params.expanded.at<F>(sequence, u32(first) / TILE_TOKENS - work.expanded_tiles.begin, side);
      full.expect_tx(sizeof(source));
      bulk_load(shared_address(&shared.slots[at.stage]), &source, sizeof(source), full, false);
    }
    commit();
  }

  DEVICE void expand(const Work<C>& work, const kv::Sequence& sequence, int first, kv::Side side) {
    wait_for_own(side);
    shared.pipeline.wait_empty(at);
    Expander::expand(shared.slots[at.stage], shared.stored[rank][side], shared.tables, rank, side, sequence,
                     params.inputs.factor);
    if (const Range unmasked = work.unmasked.shifted(-first); side && !unmasked.covers(0, TILE_TOKENS))
      zero_non_finite<BF16, F::Reader::HAS_RAW_VALUES, true>(unmasked);
    fence_proxy_async();
    commit();
  }

  // A side's stored bytes for the next tile are on their way while the other side is expanded.
  DEVICE void expand_tiles(const Work<C>& work) {
    TileOrder<C::CHAINS> next = {work.tiles, work.first_part, work.end_chain()};
#pragma unroll 1
    for (int first = -1; first >= 0 || next.exists();) {
      const kv::Sequence sequence = work.sequence(params.inputs);
      const bool is_copied = uniform(first >= 0 && work.finds_expanded(first));
      const bool fetches = uniform(next.exists() && !work.finds_expanded(next.first_token()));
      const Loader loader = loader_of(work, sequence, fetches ? next.first_token() : -TILE_TOKENS);
#pragma unroll
      for (int number = kv::KEYS; number <= kv::VALUES; ++number) {
        const kv::Side side = kv::Side(number);
        if (is_copied) copy_expanded(work, sequence, first, side);
        else if (first >= 0) expand(work, sequence, first, side);
        if (fetches) start_own(side, [&](Mbarrier& landed) { loader.load(shared.stored[rank][side], side, landed); });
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
    for (int number = 0; number < work.exact_tiles(); ++number) {
      const Range first = work.visible_to(in, work.first_row_of_exact(number));
      const Range seen = {first.begin, work.visible_to(in, work.first_row_of_exact(number + 1) - 1).end};
      const kv::ExactLoader<F> loader = {
          {sequence}, params.descriptors.sides, {seen, first.end}, in.shortest(work.request)};
#pragma unroll 1
      for (int side = kv::KEYS; side <= kv::VALUES; ++side) {
        shared.pipeline.wait_empty(at);
        auto& tile = shared.slots[at.stage].tile;
        if (side == kv::KEYS) loader.template gather<kv::IN_ORDER>(tile, kv::KEYS, first_row());
        else loader.template gather<F::RUN>(tile, kv::VALUES, first_row());
        cp_async_wait_all();
        if (!loader.is_served()) {
          __syncwarp();
          kv::fill_rows_with_nan(tile, first_row(), kv::WARP_TOKENS);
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
    if (rank == 0) shared.schedulers[lane_id()] = {params.inputs, params.partials, block, params.resident};
#pragma unroll 1
    for (u32 wave = 0;; ++wave) {
      if (rank == 0) {
        Scheduler<C> scheduler = shared.schedulers[lane_id()];
        const Work<C> found = scheduler.next(params.inputs, params.expanded, block, blocks);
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
