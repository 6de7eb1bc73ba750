// From a head's sums to its output: the sink, the division, and the inverse RoPE if Traits::HAS_INVERSE_ROPE.
#pragma once
#include "fp8kv/attention/task.cuh"
#include "ptx/mma.cuh"

namespace metrale::fp8kv {

// In shared memory.
template <class Traits> struct Epilogue {
  using Format = typename Traits::Format;
  static constexpr int ANGLES = Format::ROPE_DIMS / 2;
  float4 factors[Traits::HEADS];  // from `finish`
  float2 turns[ANGLES + 1];

  DEVICE void load_angles(const Task<Traits>& task, int thread, int threads) {
    const auto& params = task.params;
    const u32 position = params.rope_positions.value(task.query, task.query);
    for (int angle = thread; Traits::HAS_INVERSE_ROPE && angle < ANGLES; angle += threads) {
      const i64 at = i64(position) * ANGLES + angle;
      const bool is_known = position < params.angle_rows;
      turns[angle] = is_known ? float2{params.cosines[at], params.sines[at]} : float2{NOT_A_NUMBER, 0.f};
    }
  }

  static DEVICE float load_sink(const Task<Traits>& task, int head) {
    return task.params.sinks && head < task.heads ? task.params.sinks[task.first_head + head] : MASKED;
  }

  // Merges the sink into a gathered state. Returns the shares of that merge, and the inverse of the sum.
  static DEVICE float4 finish(SoftmaxState& state, float sink) {
    const attention::MergeFactors shares = state.merge(SoftmaxState::of_sink(sink));
    return {shares.own, shares.other, state.inverse_sum()};
  }

  // Of two neighbouring columns.
  DEVICE float2 outputs(int head, int column, float first, float second) const {
    const auto [own, of_sink, inverse, unused] = factors[head];
    const attention::MergeFactors shares = {own, of_sink};
    const float a = attention::normalized(shares.merged(first, 0.f), inverse);
    const float b = attention::normalized(shares.merged(second, 0.f), inverse);
    if (!Traits::HAS_INVERSE_ROPE || column < Format::CODE_DIMS) return {a, b};
    const auto [cosine, sine] = turns[(column - Format::CODE_DIMS) / 2];
    return {fmaf(a, cosine, b * sine), fmaf(b, cosine, -a * sine)};
  }
};

// A block's sums on their way through shared memory, from wgmma's accumulators to whole rows of the output.
template <int HEADS, int DIMS> struct StagedSums {
  alignas(16) float sums[HEADS][DIMS + 8];  // the padding spreads the stores over the banks

  // A thread has the heads `upper_head` and 8 later.
  template <int PARTS, int TILES> DEVICE void put(const float (&own)[PARTS][TILES][4], int upper_head, int first) {
#pragma unroll
    for (int i = 0; i < 2 * PARTS * TILES; ++i) {
      const int tile = i / 2, half = i % 2, column = first + MMA_COLUMNS * tile + 2 * lane_t();
      const float* const pair = own[tile / TILES][tile % TILES] + 2 * half;
      reinterpret_cast<float2&>(sums[upper_head + 8 * half][column]) = {pair[0], pair[1]};
    }
  }

  // To the output's columns from `first` on.
  template <int THREADS, class Traits>
  DEVICE void store(const Task<Traits>& task, const Epilogue<Traits>& epilogue, int first) const {
    using Element = typename Traits::Element;
    constexpr int HEAD_DIMS = Traits::Format::HEAD_DIMS, VECTORS = DIMS / attention::VECTOR_COLUMNS;
    Element* const outputs = static_cast<Element*>(task.params.output.outputs) + task.output_row(0) * HEAD_DIMS;
    const int own = threadIdx.x % VECTORS * attention::VECTOR_COLUMNS, column = first + own;
#pragma unroll 4
    for (int head = threadIdx.x / VECTORS; head < task.heads; head += THREADS / VECTORS) {
      const float4 four = reinterpret_cast<const float4&>(sums[head][own]);
      const float2 low = epilogue.outputs(head, column, four.x, four.y);
      const float2 high = epilogue.outputs(head, column + 2, four.z, four.w);
      attention::store_columns<Element>(outputs, HEAD_DIMS, head, column, {low.x, low.y, high.x, high.y});
    }
  }
};

}  // namespace metrale::fp8kv
