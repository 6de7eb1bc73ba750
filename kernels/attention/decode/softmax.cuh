// Four warps turn a tile's products into weights. They keep the softmax states of the chain and of the partial, and
// store the latter. A query has LANES lanes, each with four scores of each of its STEPS steps of 16 tokens.
#pragma once
#include "attention/decode/consumer.cuh"

namespace metrale::attention::decode {

template <class C> class SoftmaxWarp : public Consumer<C> {
  using F = typename C::Format;
  static constexpr int ROWS = C::ROWS, STEPS = ROWS / TILE_WARPS, LANES = WARP / STEPS, SCORES = 4 * STEPS;
  SoftmaxState chain = SoftmaxState::empty(), total = SoftmaxState::empty();

  DEVICE int row() const { return this->rank + lane_id() / LANES * TILE_WARPS; }
  static DEVICE bool leads_row() { return lane_id() % LANES == 0; }

  // Every other quad swaps neighbouring steps, which avoids bank conflicts and changes no pairwise sum.
  static DEVICE int step_of(int own) {
    const int quad = lane_id() % LANES / 4;
    return quad * STEPS + (STEPS > 1 ? own ^ quad % 2 : own);
  }

  // A bit for each of its scores.
  template <class Seen> static DEVICE u32 hidden_from(Seen seen) {
    u32 hidden = 0;
#pragma unroll
    for (int i = 0; i < SCORES; ++i) hidden |= u32(!seen.contains(kv::quad_token(step_of(i / 4), i % 4))) << i;
    return hidden;
  }

  // Returns the column that this lane's query has in them.
  template <class Reader> DEVICE int store_weights(ScoreBuffer<ROWS>& buffer, const float (&weights)[SCORES]) const {
    __syncwarp();
#pragma unroll
    for (int own = 0; own < STEPS; ++own) {
      const int step = step_of(own);
      const float* const four = weights + 4 * own;
      const uint2 pairs = {round_to_pair<typename Reader::Value>(four[0], four[1]),
                           round_to_pair<typename Reader::Value>(four[2], four[3])};
      if constexpr (C::template USES_WGMMA<Reader>) {
        u32* const matrices = buffer.weight_matrices(this->rank, step);
        matrices[lane_id()] = pairs.x, matrices[WARP + lane_id()] = pairs.y;
      } else {
        buffer.weights(row())[step / WARP_STEPS * 4 + lane_t()].at[step % WARP_STEPS] = pairs;
      }
    }
    return C::template USES_WGMMA<Reader> ? this->rank * MMA_COLUMNS + lane_g() : row();
  }

  DEVICE void store_header(const Work<C>& work, u32 partial) {
    const Partials& partials = this->params.partials;
    if (leads_row() && row() < work.rows)
      partials.at<F::WIDTH>(partial).header = work.header_of(this->params.inputs, partials, row(), total);
    total = SoftmaxState::empty();
  }

 public:
  using Consumer<C>::Consumer;

  // A unit has a first partial even if it has no tiles.
  DEVICE void start(const Work<C>& work, u32, const typename F::Reader&) {
    if (uniform(work.tiles.count())) return;
    const u32 partial = work.query_at(this->params.inputs, row());
    store_header(work, partial);
#pragma unroll 1
    for (int column = lane_id() % LANES; column < F::WIDTH && row() < work.rows; column += LANES)
      this->params.partials.template at<F::WIDTH>(partial).sums[column] = 0.f;
  }

  // A weight of minus zero marks a token that the query does not see.
  template <class Tile, class Reader> DEVICE void attend(const Work<C>& work, const Tile& tile, const Reader& reader) {
    const Inputs& in = this->params.inputs;
    u32 hidden = tile.is_masked ? hidden_from(tile.seen_by(in, work, row())) : 0;
    u32 partial = tile.ends_partial && row() < work.rows ? tile.partial_of(this->params, work, row())
                                                         : ScoreBuffer<ROWS>::NO_PARTIAL;
    pin(hidden), pin(partial);  // before the wait
    ScoreBuffer<ROWS>& buffer = this->acquire(HAS_PRODUCTS);
    if (!Reader::HAS_ONE_STAGE) this->next_stage();
    if (Reader::HAS_STORED_SCALES && !this->QK_AWAITS_VALUES) this->shared.pipeline.wait_full(this->at);
    const auto& stage = this->shared.template stage<Reader>(this->at);
    this->next_stage();

    float scores[SCORES];
    const float* const biases = buffer.biases[row()];
    const auto hide = [&](float value) {
#pragma unroll
      for (int i = 0; i < SCORES; ++i) scores[i] = hidden >> i & 1 ? value : scores[i];
    };
#pragma unroll
    for (int own = 0; own < STEPS; ++own) {
      const int step = step_of(own);
      const auto products = reinterpret_cast<const Vector<float, 4>*>(buffer.products[row()])[4 * step + lane_t()];
      const kv::QuadScales scales = reader.scales(stage, kv::KEYS, step, in.factor);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float product = products.at[i % 2 * 2 + i / 2];
        const float score =
            Reader::HAS_BIASES ? fmaf(product, scales.at[i], biases[step / WARP_STEPS]) : product * scales.at[i];
        scores[4 * own + i] = C::HAS_CAP ? in.cap(score) : score;
      }
    }
    if (tile.is_masked) hide(MASKED);
    const float rescale =
        chain.update<LANES, SCORES, typename Reader::Value>([&](int i) -> float& { return scores[i]; });
#pragma unroll
    for (int own = 0; own < STEPS; ++own) {
      const kv::QuadScales scales = reader.scales(stage, kv::VALUES, step_of(own), in.factor);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[4 * own + i] *= scales.at[i];
    }
    if (tile.is_masked) hide(-0.f);
    const int column = store_weights<Reader>(buffer, scores);
    if (leads_row()) buffer.rescales[column] = rescale;
    if (tile.ends_chain) {
      const MergeFactors factors = total.merge(chain.gathered());
      chain = SoftmaxState::empty();
      if (leads_row()) buffer.merges[column] = factors, buffer.partials[column] = partial;
    }
    if constexpr (C::template USES_WGMMA<Reader>) fence_proxy_async();
    this->pass_on(HAS_WEIGHTS);
    if (tile.ends_partial) store_header(work, partial);
  }
};

}  // namespace metrale::attention::decode
