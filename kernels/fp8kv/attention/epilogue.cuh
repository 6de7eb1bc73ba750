// What is applied to a head's sums before they are stored: its sink, and the inverse RoPE if Traits::HAS_INVERSE_ROPE.
#pragma once
#include "fp8kv/attention/task.cuh"

namespace metrale::fp8kv {

// In shared memory. A block loads it while it waits for its first rows.
template <class Traits> struct Epilogue {
  using Format = typename Traits::Format;
  static constexpr int ANGLES = Format::ROPE_DIMS / 2;
  float sinks[Traits::HEADS];  // scores that have no value
  float2 turns[ANGLES + 1];

  DEVICE void load(const Task<Traits>& task, int thread, int threads) {
    const auto& params = task.params;
    const u32 position = params.rope_positions.value(task.query, task.query);
    for (int head = thread; head < Traits::HEADS; head += threads) {
      const bool has_sink = params.sinks && head < task.heads;
      sinks[head] =
          has_sink ? min_or_nan(params.sinks[task.first_head + head] * LOG2_E, -attention::EMPTY_MAX) : MASKED;
    }
    for (int angle = thread; Traits::HAS_INVERSE_ROPE && angle < ANGLES; angle += threads) {
      const i64 at = i64(position) * ANGLES + angle;
      const bool is_known = position < params.angle_rows;
      turns[angle] = is_known ? float2{params.cosines[at], params.sines[at]} : float2{__uint_as_float(~0u), 0.f};
    }
  }

  DEVICE void apply_inverse_rope(int column, attention::Partial::Sums& sums) const {
#pragma unroll
    for (int i = 0; Traits::HAS_INVERSE_ROPE && i < attention::Partial::COLUMNS; i += 2) {
      if (column + i < Format::CODE_DIMS || column + i >= Format::HEAD_DIMS) continue;
      const auto [cosine, sine] = turns[(column + i - Format::CODE_DIMS) / 2];
      const float a = sums.at[i], b = sums.at[i + 1];
      sums.at[i] = fmaf(a, cosine, b * sine), sums.at[i + 1] = fmaf(b, cosine, -a * sine);
    }
  }
};

}  // namespace metrale::fp8kv
