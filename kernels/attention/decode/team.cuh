// A team of four warps attends to one tile after another, through the Reader of any KV format. Tokens are the A operand
// of mma.sync and queries its columns, so one read serves all the query heads of a KV head. A tile has three phases,
// with the team's barrier between them. The warps share the first by token, the second by query and the third by
// dimension, which changes no sum: the products, the softmax, and the weighted sums.
#pragma once
#include "attention/stream_k.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::attention::decode {

using kv::TEAM_WARPS, kv::WARP_STEPS, kv::WARP_TOKENS;
constexpr int WORK_STAGES = 2;

template <class Traits> struct Config : Traits {
  static constexpr Route ROUTE = Route::DECODE;
  static constexpr int UNIT_ROWS = Traits::ROWS, OTHER_TILES = 1 + Traits::Format::HAS_RING;
};
template <class C> using Work = UnitParts<C>;

// A team's own loads would wait behind the tiles, so these come with its work. Its first work has no tiles before it.
template <class F, int ROWS> struct GivenQueries {
  static constexpr bool FITS = ROWS <= 8;
  alignas(FITS ? 16 : 2) typename F::Element rows[FITS ? ROWS : 1][FITS ? F::WIDTH : 1];
  u8 gains[FITS ? F::WIDTH : 1];  // in a format with a ring

  static DEVICE bool come_with(u32 work) { return FITS && work > 0; }
};

// The padding of the rows spreads them over the banks.
template <class C> struct TeamShared {
  using F = typename C::Format;
  using Queries = kv::QueryOperands<C::ROWS, F::SLICES>;
  struct alignas(1024) Stage { u8 bytes[C::STAGE_BYTES]; };

  Stage stages[C::STAGES];
  Queries queries[F::Reader::PRODUCTS + F::HAS_RING];
  alignas(16) float2 products[C::ROWS][TILE_TOKENS / 2 + 2];  // of the tokens g and g + 8 of each step
  Vector<uint2, 2> weights[C::ROWS][TILE_TOKENS / 8 + 4];     // as B operands: [quarter][t], and then the step
  float biases[C::ROWS][TEAM_WARPS];
  alignas(8) float rescales[C::ROWS];
  alignas(16) Shares shares[C::ROWS];
  GivenQueries<F, C::ROWS> given[WORK_STAGES];
  Work<C> works[WORK_STAGES];
  Pipeline pipeline;
  FixedPipeline<WORK_STAGES> work_pipeline;

  template <class Reader> DEVICE auto& stage(PipelineState at) {
    static_assert(sizeof(typename Reader::Stage) <= C::STAGE_BYTES, "the host counts too few bytes for a stage");
    return reinterpret_cast<typename Reader::Stage&>(stages[at.stage]);
  }
};

template <class C> class Team {
  using F = typename C::Format;
  using MainReader = typename F::Reader;
  using Queries = typename TeamShared<C>::Queries;
  static constexpr int ROWS = C::ROWS, SETS = Queries::SETS, OWN_ROWS = ROWS / TEAM_WARPS;
  template <class Reader> using Sums = float[Reader::OWN_SLICES][SETS][4];

  const Inputs& in;
  const Partials& partials;
  TeamShared<C>& shared;
  const int barrier, rank;  // a fifth warp finds the biases
  PipelineState at;
  SoftmaxState chain[OWN_ROWS];
  SoftmaxState total;  // lane i has that of the warp's row i

  DEVICE bool finds_biases() const { return MainReader::HAS_BIASES && rank == TEAM_WARPS; }
  DEVICE int own_row(int i) const { return rank + i * TEAM_WARPS; }
  // The tensor core's columns: a lane has two rows of each set of eight. Four rows are there twice.
  static DEVICE int first_column(int set) { return (8 * set + 2 * lane_t()) % ROWS; }
  DEVICE void sync() const { named_barrier_sync(barrier, WARPS * WARP); }

  DEVICE void release() {
    __syncwarp();
    if (!finds_biases() && (ARRIVALS == WARP || elect_one())) shared.pipeline.empty[at.stage].arrive();
    at.advance(C::STAGES);
  }

  template <class Reader>
  DEVICE void multiply_keys(const Reader& reader, const typename Reader::Stage& stage, const Queries* queries) {
    float products[Reader::PRODUCTS][WARP_STEPS][SETS][4] = {};
#pragma unroll
    for (int pair = 0; pair < Queries::PAIRS; ++pair)
#pragma unroll
      for (int product = 0; product < Reader::PRODUCTS; ++product) {
        kv::Operands a[2];
        reader.load_keys(a, stage, pair, product);
#pragma unroll
        for (int set = 0; set < SETS; ++set) {
          const Vector<u32, 4> b = queries[product](set, pair);
#pragma unroll
          for (int i = 0; i < 2 * WARP_STEPS; ++i)
            if (2 * pair + i / 2 < F::SLICES)
              mma<typename Reader::Key>(products[product][i % 2][set], a[i / 2][i % 2], b.at[i / 2 * 2],
                                        b.at[i / 2 * 2 + 1]);
        }
      }
#pragma unroll
    for (int step = 0; step < WARP_STEPS; ++step) {
      const int first = rank * WARP_TOKENS + step * MMA_ROWS;
#pragma unroll
      for (int i = 0; i < 2 * SETS; ++i) {
        const auto of_token = [&](int half) {
          const float product = products[0][step][i / 2][2 * half + i % 2];
          if constexpr (Reader::PRODUCTS == 1) return product;
          else
            return fmaf(products[1][step][i / 2][2 * half + i % 2],
                        reader.second_scale(stage, first + 8 * half + lane_g()), product);
        };
        if (2 * lane_t() < ROWS)
          shared.products[first_column(i / 2) + i % 2][first / 2 + lane_g()] = {of_token(0), of_token(1)};
      }
    }
  }

  // A weight of minus zero marks a token that the query does not see.
  template <class Reader, class SeenBy>
  DEVICE void softmax(const kv::TokenScales& scales, bool is_masked, SeenBy seen_by) {
    float scores[OWN_ROWS][4], rescale;
    u32 hidden = 0;
    const auto for_each_score = [&](auto use) {
#pragma unroll
      for (int i = 0; i < 4 * OWN_ROWS; ++i) use(scores[i / 4][i % 4], i / 4, i % 4);
    };
    for_each_score([&](float& score, int i, int j) {
      const float product =
          reinterpret_cast<const attention::Sums*>(shared.products[own_row(i)])[lane_id()].at[j % 2 * 2 + j / 2];
      score = Reader::HAS_BIASES ? fmaf(product, scales.keys[j], shared.biases[own_row(i)][lane_id() / 8])
                                 : product * scales.keys[j];
    });
    if (C::HAS_CAP) for_each_score([&](float& score, int, int) { score = in.cap(score); });
    if (is_masked)
      for_each_score([&](float& score, int i, int j) {
        if (!seen_by(own_row(i)).contains(kv::softmax_token(j))) score = MASKED, hidden |= 1u << 4 * i + j;
      });
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const float own =
          chain[i].template update<WARP, 4, typename Reader::Value>([&](int j) -> float& { return scores[i][j]; });
      if (i == 0 || lane_id() == i) rescale = own;
    }
    for_each_score([&](float& weight, int, int j) { weight *= scales.values[j]; });
    if (is_masked)
      for_each_score([&](float& weight, int i, int j) { weight = hidden >> 4 * i + j & 1 ? -0.f : weight; });
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const auto pair = [&](int j) { return round_to_pair<typename Reader::Value>(scores[i][j], scores[i][j + 1]); };
      shared.weights[own_row(i)][lane_id() / 8 * 4 + lane_t()].at[lane_g() % 2] = {pair(0), pair(2)};
    }
    if (lane_id() < OWN_ROWS) shared.rescales[own_row(lane_id())] = rescale;
  }

  DEVICE void merge_states() {
    SoftmaxState own;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const SoftmaxState whole = chain[i].gathered();
      if (i == 0 || lane_id() == i) own = whole;
      chain[i] = SoftmaxState::empty();
    }
    const Shares shares = total.merge(own);
    if (lane_id() < OWN_ROWS) shared.shares[own_row(lane_id())] = shares;
  }

  // Calls use(sums, a, b) for each step of each of the warp's slices, in 32 tokens of a tile.
  template <class Reader, class Use>
  DEVICE void for_each_step(Sums<Reader>& sums, const Reader& reader, const typename Reader::Stage& stage, int quarter,
                            Use use) {
    kv::Operands a[Reader::OWN_SLICES];
    reader.load_values(a, stage, quarter);
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      const Vector<uint2, 2> b = shared.weights[(8 * set + lane_g()) % ROWS][4 * quarter + lane_t()];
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

  // Calls use(slice, set, i) for each of a lane's sums.
  template <class Reader, class Use> static DEVICE void for_each_sum(Use use) {
#pragma unroll
    for (int i = 0; i < 4 * SETS * Reader::OWN_SLICES; ++i) use(i / 4 / SETS, i / 4 % SETS, i % 4);
  }

  template <class Reader>
  DEVICE void add_values(Sums<Reader>& sums, const Reader& reader, const typename Reader::Stage& stage,
                         bool is_masked) {
    Sums<Reader> earlier;
    for_each_sum<Reader>([&](int slice, int set, int i) {
      earlier[slice][set][i] = sums[slice][set][i] *= shared.rescales[first_column(set) + i % 2];
    });
#pragma unroll
    for (int quarter = 0; quarter < TEAM_WARPS; ++quarter)
      for_each_step(sums, reader, stage, quarter, [](auto&... operands) { add_step<Reader>(operands...); });
    if (!Reader::HAS_RAW_VALUES || !is_masked) return;
    float zero = 0.f;
    for_each_sum<Reader>([&](int slice, int set, int i) { zero = fmaf(sums[slice][set][i], 0.f, zero); });
    if (__all_sync(ALL_LANES, zero == 0.f)) return;
    for_each_sum<Reader>([&](int slice, int set, int i) { sums[slice][set][i] = earlier[slice][set][i]; });
#pragma unroll 1
    for (int quarter = 0; quarter < TEAM_WARPS; ++quarter)
      for_each_step(sums, reader, stage, quarter, [](auto&... operands) { add_step_with_care<Reader>(operands...); });
  }

  // seen_by(row) says which of the tile's tokens that query sees.
  template <class Reader, class SeenBy>
  DEVICE void attend_to_tile(Sums<Reader>& sums, const Reader& reader, const Queries* queries, bool is_masked,
                             SeenBy seen_by, bool ends_chain) {
    if (Reader::HAS_BIASES || !finds_biases()) shared.pipeline.wait_full(at);  // no one would wait for an idle warp
    const auto& keys = shared.template stage<Reader>(at);
    kv::TokenScales scales;
    if (!finds_biases()) {
      multiply_keys(reader, keys, queries);
      scales = reader.scales(keys, in.factor);
    } else if constexpr (Reader::HAS_BIASES) {
      reader.find_biases(shared.biases, keys, queries, in.factor);
    }
    if (!Reader::HAS_ONE_STAGE) release();
    sync();
    if (!finds_biases()) {
      softmax<Reader>(scales, is_masked, seen_by);
      if (ends_chain) merge_states();
    }
    sync();
    if (!finds_biases()) {
      if (!Reader::HAS_ONE_STAGE) shared.pipeline.wait_full(at);
      if (rank * Reader::OWN_SLICES < F::SLICES) add_values(sums, reader, shared.template stage<Reader>(at), is_masked);
    }
    release();
  }

  // Stores a partial of each query as number_of(row), and starts a new one.
  template <class Reader, class NumberOf>
  DEVICE void store(Sums<Reader>& sums, const Work<C>& work, NumberOf number_of) {
    if (finds_biases()) return;
    if (const int row = own_row(lane_id()); lane_id() < OWN_ROWS && row < work.rows)
      partials.at<F::WIDTH>(number_of(row)).header = work.header_of(in, partials, row, total);
    total = SoftmaxState::empty();
#pragma unroll
    for (int column = 0; column < 2 * SETS; ++column) {
      const int row = column / 2 * 8 + 2 * lane_t() + column % 2;
      float* const stored = partials.at<F::WIDTH>(number_of(row)).sums;
#pragma unroll
      for (int i = 0; i < 2 * Reader::OWN_SLICES; ++i) {
        float& sum = sums[i / 2][column / 2][i % 2 * 2 + column % 2];
        if (const int slice = rank * Reader::OWN_SLICES + i / 2; row < work.rows && slice < F::SLICES)
          stored[Reader::dimension(slice, i % 2)] = sum;
        sum = 0.f;
      }
    }
  }

  DEVICE void attend_to_chains(const Work<C>& work, const MainReader& reader) {
    const Range unmasked = work.template stored_for_all<F>(in);
    const int end = uniform(work.end_chain()), end_tile = uniform(work.tiles.end);
    const bool has_first = uniform(work.first_part == 0);
    Sums<MainReader> totals = {};
#pragma unroll 1
    for (int part = uniform(work.first_part); part < end || (has_first && !part); ++part) {
      Sums<MainReader> sums = {};
      if (part < end) {
#pragma unroll 1
        for (int tile = uniform(work.tiles.first_of_chain(part)); tile < end_tile; tile += C::CHAINS) {
          const int first = tile * TILE_TOKENS;
          const auto seen_by = [&](int row) { return work.template stored_for<F>(in, row).shifted(-first); };
          attend_to_tile(sums, reader, shared.queries, !unmasked.covers(first, TILE_TOKENS), seen_by,
                         tile + C::CHAINS >= end_tile);
        }
        if (!finds_biases())
          for_each_sum<MainReader>([&](int slice, int set, int i) {
            totals[slice][set][i] =
                shared.shares[first_column(set) + i % 2].merged(totals[slice][set][i], sums[slice][set][i]);
          });
      }
      if (has_first && part + 1 < end) continue;
      store<MainReader>(totals, work, [&](int row) { return work.partial_of(in, partials, row, part); });
    }
  }

  DEVICE void attend_to_exact(const Work<C>& work, const kv::Sequence& sequence) {
    using Reader = kv::ExactReader<F>;
    Sums<Reader> sums = {};
    const auto seen_by = [&](int row) {
      return kv::ExactRange(work.visible_to(in, row), work.visible_to(in, row).end);
    };
    attend_to_tile(sums, Reader(0, sequence, rank), shared.queries + 1, true, seen_by, true);
    store<Reader>(sums, work, [&](int row) { return partials.of_exact(work.query_at(in, row)); });
  }

 public:
  static constexpr int WARPS = TEAM_WARPS + MainReader::HAS_BIASES;
  // compute-sanitizer cannot follow one lane that speaks for its warp to a cp.async producer.
  static constexpr int ARRIVALS = HOPPER ? 1 : WARP;

  DEVICE Team(const Inputs& in, const Partials& partials, TeamShared<C>& shared, int barrier, int rank)
      : in(in), partials(partials), shared(shared), barrier(barrier), rank(rank), total(SoftmaxState::empty()) {
#pragma unroll
    for (SoftmaxState& state : chain) state = SoftmaxState::empty();
  }

  DEVICE void run(const typename MainReader::Shared& tables) {
#pragma unroll 1
    for (u32 number = 0;; ++number) {
      shared.work_pipeline.consumer_wait(number);
      const Work<C>& work = shared.works[number % WORK_STAGES];
      if (!uniform(work.rows)) return;
      const kv::Sequence sequence = work.sequence(in);
      const MainReader reader(tables, sequence, rank);
      const auto& given = shared.given[number % WORK_STAGES];
      const bool is_given = given.come_with(number);
      const u8* const gains = is_given || !F::HAS_RING ? given.gains : kv::Slot<F>{sequence}.gains();
#pragma unroll(OWN_ROWS < 4 ? OWN_ROWS : 4)
      for (int i = 0; i < OWN_ROWS && !finds_biases(); ++i) {
        const auto* const query = is_given ? given.rows[own_row(i)] : work.template query<F>(in, own_row(i));
        reader.prepare_query(shared.queries, own_row(i), query, gains, in.view, in.factor);
      }
      sync();
      attend_to_chains(work, reader);
      if constexpr (F::HAS_RING)
        if (uniform(work.has_exact())) attend_to_exact(work, sequence);
      shared.work_pipeline.consumer_release(number);
    }
  }
};

}  // namespace metrale::attention::decode
