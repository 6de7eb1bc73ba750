// Four warps multiply 32 of a tile's keys each by the queries. Tokens are the tensor core's A operand and queries its
// columns, so one read serves all the query heads of a KV head. In a format that HAS_BIASES, a fifth warp finds those.
#pragma once
#include "attention/decode/consumer.cuh"

namespace metrale::attention::decode {

template <class C> class QkWarp : public Consumer<C> {
  using F = typename C::Format;
  using MainReader = typename F::Reader;
  using Queries = typename Shared<C>::Queries;
  using Operand = Vector<u32, 4>;
  static constexpr int ROWS = C::ROWS, SETS = Queries::SETS, PAIRS = Queries::PAIRS, OWN_ROWS = ROWS / TILE_WARPS;
  static constexpr int OPERANDS = MainReader::PRODUCTS * SETS * PAIRS;
  static constexpr bool USES_WGMMA = C::template USES_WGMMA<MainReader>;
  // Queries in registers spare shared memory's bandwidth.
  static constexpr bool HOLDS_QUERIES = !USES_WGMMA && 4 * OPERANDS <= C::REGISTERS / 3;
  Operand held[HOLDS_QUERIES ? OPERANDS : 1];

  DEVICE bool finds_biases() const { return MainReader::HAS_BIASES && this->rank == TILE_WARPS; }
  DEVICE void sync() const { named_barrier_sync(QUERIES, C::QK_WARPS * WARP); }

  template <class Reader> DEVICE Operand query_operand(int product, int set, int pair) const {
    if constexpr (!is_same<Reader, MainReader>) return this->shared.queries[1](set, pair);
    else if constexpr (HOLDS_QUERIES) return held[(product * SETS + set) * PAIRS + pair];
    else return this->shared.queries[product](set, pair);
  }

  // Two slices of the warp's keys.
  template <class Reader>
  DEVICE void multiply_pair(float (&sums)[WARP_STEPS][SETS][4], const kv::Operands (&a)[2], int product,
                            int pair) const {
    const int count = min(2, F::SLICES - 2 * pair) * WARP_STEPS;
    if constexpr (C::template USES_WGMMA<Reader>) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < count; ++i)
        wgmma_rs<typename Reader::Key>(sums[i % 2], a[i / 2][i % 2],
                                       this->shared.queries[product].descriptor(2 * pair + i / 2), pair || i / 2);
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int set = 0; set < SETS; ++set) {
        const Operand b = query_operand<Reader>(product, set, pair);
#pragma unroll
        for (int i = 0; i < count; ++i)
          mma<typename Reader::Key>(sums[i % 2][set], a[i / 2][i % 2], b.at[i / 2 * 2], b.at[i / 2 * 2 + 1]);
      }
    }
  }

  template <class Reader>
  DEVICE void multiply(ScoreBuffer<ROWS>& buffer, const Reader& reader, const typename Reader::Stage& stage) const {
    float products[Reader::PRODUCTS][WARP_STEPS][SETS][4] = {};
    if constexpr (C::template USES_WGMMA<Reader>) pin(products);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair)
#pragma unroll
      for (int product = 0; product < Reader::PRODUCTS; ++product) {
        kv::Operands a[2];
        reader.load_keys(a, stage, pair, product);
        multiply_pair<Reader>(products[product], a, product, pair);
      }
    if constexpr (C::template USES_WGMMA<Reader>) wgmma_wait<0>(), pin(products);
#pragma unroll
    for (int step = 0; step < WARP_STEPS; ++step) {
      const int first = this->rank * WARP_TOKENS + step * MMA_ROWS;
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
          buffer.products[this->first_column(i / 2) + i % 2][first / 2 + lane_g()] = {of_token(0), of_token(1)};
      }
    }
  }

  DEVICE void prepare_queries(const Work<C>& work, const StagedQueries<F, ROWS>* staged) {
    const Inputs& in = this->params.inputs;
    const u8* const gains = !F::HAS_RING ? nullptr : staged ? staged->gains : kv::Slot<F>{work.sequence(in)}.gains();
#pragma unroll(OWN_ROWS < 4 ? OWN_ROWS : 4)
    for (int i = 0; i < OWN_ROWS && !finds_biases(); ++i) {
      const int row = this->rank + i * TILE_WARPS;
      const auto* const query = staged ? staged->rows[row] : work.template query<F>(in, row);
      MainReader::prepare_query(this->shared.queries, row, query, gains, in.view, in.factor);
    }
    if constexpr (USES_WGMMA) fence_proxy_async();
  }

 public:
  // A wrong guess seldom has other queries.
  DEVICE QkWarp(const DecodeParams& params, Shared<C>& shared, int rank) : Consumer<C>(params, shared, rank) {
    if (HOPPER && uniform(shared.guess.rows)) prepare_queries(shared.guess, nullptr);
  }

  DEVICE void start(const Work<C>& work, u32 number, const MainReader&) {
    Shared<C>& shared = this->shared;
    if (!HOPPER || number || !uniform(work.has_queries_of(shared.guess))) {
      const auto& staged = shared.staged[number % WORK_STAGES];
      shared.staged_full[number % WORK_STAGES].wait(number / WORK_STAGES % 2);
      sync();
      prepare_queries(work, staged.come_with(number) ? &staged : nullptr);
    }
    sync();
#pragma unroll
    for (int i = 0; HOLDS_QUERIES && i < OPERANDS; ++i)
      held[i] = this->shared.queries[i / PAIRS / SETS](i / PAIRS % SETS, i % PAIRS);
  }

  template <class Tile, class Reader> DEVICE void attend(const Work<C>&, const Tile&, const Reader& reader) {
    Pipeline& pipeline = this->shared.pipeline;
    ScoreBuffer<ROWS>& buffer = this->acquire(EMPTY);
    const auto& keys = this->shared.template stage<Reader>(this->at);
    // An idle fifth warp might miss the phase. That is a work item's last tile, so `start` then keeps it in step.
    if (Reader::HAS_BIASES || !finds_biases()) pipeline.wait_full(this->at);
    if (!finds_biases()) multiply(buffer, reader, keys);
    else if constexpr (Reader::HAS_BIASES)
      reader.find_biases(buffer.biases, keys, this->shared.queries, this->params.inputs.factor);
    if constexpr (!Reader::HAS_ONE_STAGE) {
      if (!finds_biases()) this->release_stage();
      this->next_stage();
      if (this->QK_AWAITS_VALUES) pipeline.wait_full(this->at);
    }
    this->next_stage();
    this->pass_on(HAS_PRODUCTS);
  }
};

}  // namespace metrale::attention::decode
