// A warpgroup attends for 64 of a work item's queries, of which a lane has two, eight apart. It holds the sums of one
// chain, and the total of the chains before.
#pragma once
#include "attention/prefill/epilogue.cuh"

namespace metrale::attention::prefill {

#if HOPPER
template <class C> class Consumer {
  using F = typename C::Format;
  using Element = typename F::Element;
  using Expander = typename F::Expander;
  static constexpr int STEPS = TILE_TOKENS / MMA_DEPTH, SUMS = sizeof(Accumulators<C>) / sizeof(float);
  using Products = float[TILE_TOKENS / MMA_COLUMNS][4];
  using Weights = u32[STEPS][4];

  // The two kinds of tile.
  struct StoredTiles : TileOrder<C::CHAINS> {
    using Key = typename F::Reader::Key;
    using Value = typename F::Reader::Value;
    static constexpr bool HAS_SCALES = Expander::EXPANDS, IS_ROTATED = F::IS_ROTATED, HAS_CHAINS = true;

    DEVICE bool is_masked(const Work<C>& work) const { return !work.unmasked.covers(this->first_token(), TILE_TOKENS); }
    DEVICE Range seen_by(const Inputs& in, const Work<C>& work, int row) const {
      return work.template stored_for<F>(in, row).shifted(-this->first_token());
    }
  };

  struct ExactTiles {
    using Key = Element;
    using Value = Element;
    static constexpr bool HAS_SCALES = false, IS_ROTATED = false, HAS_CHAINS = false;
    int count, tile = 0;

    DEVICE bool exists() const { return tile < count; }
    DEVICE bool starts_chain() const { return tile == 0; }
    DEVICE void advance() { ++tile; }
    DEVICE bool is_masked(const Work<C>&) const { return true; }
    DEVICE kv::ExactRange seen_by(const Inputs& in, const Work<C>& work, int row) const {
      const Range seen = work.visible_to(in, row);
      return {work.exact_tile_of(row) == tile ? seen : Range{}, seen.end};
    }
  };

  const PrefillParams& params;
  Shared<C>& shared;
  const int warp;
  bool is_alone = false;  // whether the work has rows for the first warpgroup only
  PipelineState at;
  SoftmaxState chain[2], total[2];
  Accumulators<C> sums, totals;

  DEVICE int warpgroup() const { return warp / WARPGROUP_WARPS; }
  DEVICE int row_of(int half) const { return warp * MMA_ROWS + 8 * half + lane_g(); }

  // Alone, it only waits for its own warps.
  DEVICE void take_turn() const {
    named_barrier_sync_unaligned(is_alone ? 3 : 1 + warpgroup(), (is_alone ? 1 : CONSUMERS) * WARPGROUP_THREADS);
  }
  DEVICE void pass_turn() const {
    if (!is_alone) named_barrier_arrive(2 - warpgroup(), CONSUMERS * WARPGROUP_THREADS);
  }

  DEVICE int next_slot() {
    const int slot = at.stage;
    shared.pipeline.wait_full(at);
    at.advance(C::SLOTS);
    return slot;
  }

  DEVICE void release(int slot) { shared.pipeline.empty[slot].arrive(); }

  DEVICE void copy_queries(const Work<C>& work) {
    if (!uniform(work.rows)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      kv::gather_row<Expander::QUERY_RUN>(shared.queries[0][warpgroup()], warp % WARPGROUP_WARPS * MMA_ROWS + 8 * half,
                                          work.template query<F>(params.inputs, row_of(half)), true);
  }

  DEVICE void rotate_queries(const Work<C>& work) {
    const kv::Sequence sequence = work.sequence(params.inputs);
    __syncwarp();
    Expander::rotate_queries(shared.queries[1][warpgroup()], shared.queries[0][warpgroup()], row_of(0) % WARPGROUP_ROWS,
                             sequence, params.inputs.factor);
  }

  template <class Kind> DEVICE void start_scoring(Products& products, float (&biases)[1][4], int slot) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < F::SLICES; ++step)
      wgmma_ss<typename Kind::Key>(products, shared.queries[Kind::IS_ROTATED][warpgroup()].step(step),
                                   shared.slots[slot].tile.step(step), step > 0);
    if constexpr (Kind::IS_ROTATED) {
#pragma unroll
      for (int step = 0; step < F::SLICES; ++step)
        wgmma_ss<Element>(biases, shared.queries[0][warpgroup()].step(step), shared.slots[slot].means.step(step),
                          step > 0);
    }
    wgmma_commit();
  }

  template <class Kind> DEVICE void start_adding(const Weights& weights, int slot, bool starts_chain) {
    const auto& tile = shared.slots[slot].tile;
    const u64 first = mn_major_descriptor(shared_address(&tile), sizeof(tile.chunks[0]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u64 values = advanced(first, step * CHUNK_BYTES);
      wgmma_rs<typename Kind::Value, true>(sums, weights[step], values, step > 0 || !starts_chain);
    }
    wgmma_commit();
  }

  template <class Kind> DEVICE kv::QuadScales scales_of(int slot, int step, float otherwise) const {
    if constexpr (!Kind::HAS_SCALES) return {otherwise, otherwise, otherwise, otherwise};
    else return shared.slots[slot].scales[step][lane_t()];
  }

  // A lane's column i % 2 of the biases is the group 2t + i % 2.
  template <class Kind> DEVICE void score(Products& products, float (&biases)[1][4], int slot) const {
    const float factor = params.inputs.factor;
    float bias[2];
    if constexpr (Kind::IS_ROTATED)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        biases[0][i] = biases[0][i] * shared.slots[slot].mean_steps[lane_t() % 2 * 2 + i % 2] * factor;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const kv::QuadScales scales = scales_of<Kind>(slot, step, factor);
#pragma unroll
      for (int half = 0; Kind::IS_ROTATED && step % 2 == 0 && half < 2; ++half)
        bias[half] = __shfl_sync(ALL_LANES, biases[0][2 * half + step / 2 % 2], step / 4, 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = products[2 * step + i / 4][i % 4];
        const float scale = scales.at[i / 4 * 2 + i % 2];
        value = Kind::IS_ROTATED ? fmaf(value, scale, bias[i % 4 / 2]) : value * scale;
        if (C::HAS_CAP) value = params.inputs.cap(value);
      }
    }
  }

  template <class Kind> DEVICE void apply_mask(Products& scores, const Work<C>& work, const Kind& tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto seen = tile.seen_by(params.inputs, work, row_of(half));
#pragma unroll
      for (int i = 0; i < 4 * STEPS; ++i)
        if (!seen.contains(i / 2 * MMA_COLUMNS + i % 2, 2 * lane_t())) scores[i / 2][2 * half + i % 2] = MASKED;
    }
  }

  // A query that sees a value that the producer removed gives NaN. Each lane of a quad looks at 32 tokens.
  template <class Kind> DEVICE void poison_rows(const Work<C>& work, const Kind& tile, int slot) {
#pragma unroll 1
    for (u32 left = shared.non_finite[slot][lane_t()]; left; left &= left - 1)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (tile.seen_by(params.inputs, work, row_of(half)).contains(WARP * lane_t() + __ffs(left) - 1))
          chain[half].sum = NOT_A_NUMBER;
  }

  template <class Kind> DEVICE void round_weights(Weights& weights, const Products& exact, int slot) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const kv::QuadScales scales = scales_of<Kind>(slot, step, 1.f);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *const pair = exact[2 * step + i / 2] + i % 2 * 2, *const own = scales.at + i / 2 * 2;
        weights[step][i] = round_to_pair<typename Kind::Value>(pair[0] * own[0], pair[1] * own[1]);
      }
    }
  }

  DEVICE void merge_chain() {
    const MergeFactors factors[2] = {total[0].merge(chain[0].gathered()), total[1].merge(chain[1].gathered())};
    chain[0] = chain[1] = SoftmaxState::empty();
#pragma unroll
    for (int i = 0; i < SUMS; ++i)
      totals[i / 4][i % 4] = factors[i % 4 / 2].merged(totals[i / 4][i % 4], sums[i / 4][i % 4]);
  }

  // It has no branch, so that the work on the sums fills the time that the exponentials take.
  template <class Kind, bool ENDED_CHAIN> DEVICE void softmax(Weights& weights, Products& scores, int values) {
    if (ENDED_CHAIN) merge_chain();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float rescale = chain[half].template update<4, 4 * STEPS, typename Kind::Value>(
          [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; });
#pragma unroll
      for (int i = 0; !ENDED_CHAIN && i < SUMS / 2; ++i) sums[i / 2][2 * half + i % 2] *= rescale;
    }
    round_weights<Kind>(weights, scores, values);
    pin(weights), pin(sums), pin(totals);
  }

  // It calls after_last_products() once the queries are no longer needed.
  template <class Kind, class Then> DEVICE void mainloop(const Work<C>& work, Kind next, Then after_last_products) {
    Products products;
    float biases[1][4];
    int slot = next_slot();
    take_turn();
    start_scoring<Kind>(products, biases, slot);
    pass_turn();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const Kind tile = next;
      next.advance();
      const bool is_masked = uniform(tile.is_masked(work)), starts_chain = uniform(tile.starts_chain());
      const bool is_last = !uniform(next.exists());
      wgmma_wait<0>();
      pin(products), pin(sums);
      if constexpr (Kind::IS_ROTATED) pin(biases);
      if (!Kind::HAS_SCALES) release(slot);
      score<Kind>(products, biases, slot);
      if (Kind::HAS_SCALES) release(slot);
      if (is_masked) apply_mask(products, work, tile);
      const int values = next_slot();
      Weights weights;
      if (Kind::HAS_CHAINS && starts_chain && !is_first) softmax<Kind, true>(weights, products, values);
      else softmax<Kind, false>(weights, products, values);
      if (is_masked) poison_rows(work, tile, values);
      take_turn();
      start_adding<Kind>(weights, values, starts_chain);
      if (is_last) {
        pass_turn();
        after_last_products();
        wgmma_wait<0>();
        pin(sums);
        release(values);
        return merge_chain();
      }
      slot = next_slot();
      wgmma_wait<0>();  // the products need the registers of the weights
      release(values);
      start_scoring<Kind>(products, biases, slot);
      pass_turn();
    }
  }

  DEVICE void start_total() {
    chain[0] = chain[1] = total[0] = total[1] = SoftmaxState::empty();
#pragma unroll
    for (int i = 0; i < SUMS; ++i) totals[i / 4][i % 4] = 0.f;
  }

  // It calls after_last_products() once the queries are no longer needed.
  template <class Then> DEVICE void attend(const Work<C>& work, Then after_last_products) {
    const Inputs& in = params.inputs;
    const bool is_whole = !C::SPLITS || uniform(work.is_whole());
    const bool has_exact = F::HAS_RING && (is_whole || uniform(work.has_exact()));
    Epilogue<C> epilogue = {params, work, row_of(0)};
#pragma unroll 1
    for (int pass = 0; pass < C::PASSES; ++pass) {
      const int first = C::SPLITS ? uniform(work.first_part) : 0, end = uniform(work.end_chain());
#pragma unroll 1
      for (int part = first, stop; part < end || !part; part = max(stop, 1)) {
        stop = first ? part + 1 : end;
        const auto after = [&] { if (!has_exact && stop == end && pass + 1 == C::PASSES) after_last_products(); };
        start_total();
        if (part < stop) mainloop(work, StoredTiles{{work.tiles, part, stop}}, after);
        else after();
        if (is_whole) break;
        epilogue.store_partial(pass, total, totals, false,
                               [&](int row) { return work.partial_of(in, params.partials, row, part); });
      }
      if constexpr (F::HAS_RING) {
        if (is_whole) turboquant::rotate_rows_back<F>(totals, in.view.sign_bits[0]);
        else start_total();
        if (has_exact) mainloop(work, ExactTiles{work.exact_tiles()}, after_last_products);
        if (has_exact && !is_whole)
          epilogue.store_partial(pass, total, totals, true,
                                 [&](int row) { return params.partials.of_exact(work.query_at(in, row)); });
      }
      if (is_whole) epilogue.write(pass, total, totals);
    }
  }

  DEVICE void pass_over(const Work<C>& work) {
    int tiles = F::HAS_RING ? work.exact_tiles() : 0;
#pragma unroll 1
    for (int part = work.first_part; part < work.end_chain(); ++part)
      tiles += C::PASSES * ceil_div(u32(work.tiles.end - work.tiles.first_of_chain(part)), C::CHAINS);
#pragma unroll 1
    for (int slots = uniform(2 * tiles); slots; --slots) release(next_slot());
  }

 public:
  DEVICE Consumer(const PrefillParams& params, Shared<C>& shared, int warp)
      : params(params), shared(shared), warp(warp) {}

  DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    copy_queries(shared.wait_for_work(0));
#pragma unroll 1
    for (u32 number = 0;; ++number) {
      const Work<C>& work = shared.works[number % WORK_STAGES];
      const int rows = uniform(work.rows);
      is_alone = C::SPLITS && rows && rows <= WARPGROUP_ROWS;
      if (!rows) break;
      const auto copy_next = [&] { copy_queries(shared.wait_for_work(number + 1)); };
      cp_async_wait_all();
      if (is_alone && warpgroup()) {
        pass_over(work), copy_next();
      } else {
        if constexpr (F::IS_ROTATED) rotate_queries(work);
        fence_proxy_async();
        attend(work, copy_next);
      }
      shared.work_pipeline.consumer_release(number);
    }
    if (warpgroup() == 0) take_turn();
  }
};
#endif

}  // namespace metrale::attention::prefill
