// Four warps add up a tile's weighted values, each for some slices of 16 dimensions. They keep the sums of the chain
// and of the partial, and store the latter.
#pragma once
#include "attention/decode/consumer.cuh"

namespace metrale::attention::decode {

template <class C> class PvWarp : public Consumer<C> {
  using F = typename C::Format;
  static constexpr int ROWS = C::ROWS, SETS = Shared<C>::Queries::SETS;
  using Accumulators = float[F::Reader::OWN_SLICES][SETS][4];  // exact tokens need no more
  Accumulators sums = {}, totals = {};

  // Calls use(slice, set, i) for each of a lane's sums.
  template <class Reader, class Use> static DEVICE void for_each_sum(Use use) {
#pragma unroll
    for (int i = 0; i < 4 * SETS * Reader::OWN_SLICES; ++i) use(i / 4 / SETS, i / 4 % SETS, i % 4);
  }

  // Calls use(sums, a, b) for each step of each of the warp's slices, in 32 tokens of a tile.
  template <class Reader, class Use>
  DEVICE void for_each_step(ScoreBuffer<ROWS>& buffer, const Reader& reader, int quarter, Use use) {
    kv::Operands a[Reader::OWN_SLICES];
    reader.load_values(a, this->shared.template stage<Reader>(this->at), quarter);
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      const Vector<uint2, 2> b = buffer.weights((8 * set + lane_g()) % ROWS)[4 * quarter + lane_t()];
#pragma unroll
      for (int step = 0; step < WARP_STEPS; ++step)
#pragma unroll
        for (int slice = 0; slice < Reader::OWN_SLICES; ++slice) use(sums[slice][set], a[slice][step], b.at[step]);
    }
  }

  template <class Reader> static DEVICE void add_step(float (&sum)[4], const u32 (&values)[4], uint2 weights) {
    mma<typename Reader::Value>(sum, values, weights.x, weights.y);
  }

  // A weight of zero does not hide a NaN or an infinity. So such a value counts as zero, and a second product finds the
  // queries that see it.
  template <class Reader>
  static DEVICE void add_step_with_care(float (&sum)[4], const u32 (&values)[4], uint2 weights) {
    using Half = typename Reader::Value;
    const u32 ones = round_to_pair<Half>(1.f, 1.f), exponents = round_to_pair<Half>(MASKED, MASKED) & 0x7FFF7FFF;
    u32 finite[4], flags[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 is_non_finite = __vcmpeq2(values[i] & exponents, exponents);
      finite[i] = values[i] & ~is_non_finite, flags[i] = ones & is_non_finite;
    }
    float seen[4] = {};
    mma<Half>(seen, flags, ones & __vcmpne2(weights.x, 0x80008000), ones & __vcmpne2(weights.y, 0x80008000));
    add_step<Reader>(sum, finite, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] = seen[i] > 0.f ? NOT_A_NUMBER : sum[i];
  }

  template <class Reader> DEVICE void add_with_wgmma(ScoreBuffer<ROWS>& buffer, const Reader& reader) {
    pin(sums);
#pragma unroll
    for (int quarter = 0; quarter < TILE_WARPS; ++quarter) {
      kv::Operands a[Reader::OWN_SLICES];
      reader.load_values(a, this->shared.template stage<Reader>(this->at), quarter);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < WARP_STEPS; ++step)
#pragma unroll
        for (int slice = 0; slice < Reader::OWN_SLICES; ++slice)
          wgmma_rs<typename Reader::Value>(sums[slice], a[slice][step],
                                           buffer.weights_descriptor(quarter * WARP_STEPS + step));
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
    pin(sums);
  }

  template <class Reader> DEVICE void add_with_mma(ScoreBuffer<ROWS>& buffer, const Reader& reader, bool is_masked) {
    Accumulators earlier;
    for_each_sum<Reader>([&](int slice, int set, int i) { earlier[slice][set][i] = sums[slice][set][i]; });
#pragma unroll
    for (int quarter = 0; quarter < TILE_WARPS; ++quarter)
      for_each_step(buffer, reader, quarter, [](auto&... operands) { add_step<Reader>(operands...); });
    if (!Reader::HAS_RAW_VALUES || !is_masked) return;
    float zero = 0.f;
    for_each_sum<Reader>([&](int slice, int set, int i) { zero = fmaf(sums[slice][set][i], 0.f, zero); });
    if (__all_sync(ALL_LANES, zero == 0.f)) return;
    for_each_sum<Reader>([&](int slice, int set, int i) { sums[slice][set][i] = earlier[slice][set][i]; });
#pragma unroll 1
    for (int quarter = 0; quarter < TILE_WARPS; ++quarter)
      for_each_step(buffer, reader, quarter, [](auto&... operands) { add_step_with_care<Reader>(operands...); });
  }

  template <class Reader> DEVICE void store(const ScoreBuffer<ROWS>& buffer) const {
#pragma unroll
    for (int column = 0; column < 2 * SETS; ++column) {
      const u32 partial = buffer.partials[this->first_column(column / 2) + column % 2];
      float* const stored = this->params.partials.template at<F::WIDTH>(partial).sums;
#pragma unroll
      for (int i = 0; i < 2 * Reader::OWN_SLICES; ++i)
        if (const int slice = this->rank * Reader::OWN_SLICES + i / 2;
            partial != buffer.NO_PARTIAL && 2 * lane_t() < ROWS && slice < F::SLICES)
          stored[Reader::dimension(slice, i % 2)] = totals[i / 2][column / 2][i % 2 * 2 + column % 2];
    }
  }

  static DEVICE void clear(Accumulators& accumulators) {
    for_each_sum<typename F::Reader>([&](int slice, int set, int i) { accumulators[slice][set][i] = 0.f; });
  }

 public:
  using Consumer<C>::Consumer;

  DEVICE void start(const Work<C>&, u32, const typename F::Reader&) {}

  template <class Tile, class Reader> DEVICE void attend(const Work<C>&, const Tile& tile, const Reader& reader) {
    // Exact tokens start from nothing, which the compiler cannot know.
    if (!is_same<Reader, typename F::Reader>) clear(sums), clear(totals);
    ScoreBuffer<ROWS>& buffer = this->acquire(HAS_WEIGHTS);
    if (!Reader::HAS_ONE_STAGE) this->next_stage();
    if (!this->QK_AWAITS_VALUES) this->shared.pipeline.wait_full(this->at);
    if (SETS == 1 || !tile.starts_chain)
      for_each_sum<Reader>(
          [&](int slice, int set, int i) { sums[slice][set][i] *= buffer.rescales[this->first_column(set) + i % 2]; });
    if constexpr (C::template USES_WGMMA<Reader>) add_with_wgmma(buffer, reader);
    else if (this->rank * Reader::OWN_SLICES < F::SLICES) add_with_mma(buffer, reader, tile.is_masked);
    this->release_stage(), this->next_stage();
    if (tile.ends_chain) {
      for_each_sum<Reader>([&](int slice, int set, int i) {
        float& total = totals[slice][set][i];
        total = buffer.merges[this->first_column(set) + i % 2].merged(total, sums[slice][set][i]);
      });
      clear(sums);
    }
    if (tile.ends_partial) store<Reader>(buffer), clear(totals);
    this->pass_on(EMPTY);
  }
};

}  // namespace metrale::attention::decode
