// What is applied to a head's sums on their way out: its sink, and the inverse RoPE if it TURNS_BACK.
#pragma once
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "fp8kv/attend/selection.cuh"

constexpr int ANGLES = ROPE_DIMS / 2;

struct Ending {
  Output results;
  const float *sinks, *cosines, *sines;  // [head], and [angle_rows][ANGLES]; sinks may be null
  Ints positions;                        // the row of angles for each query; without them, the query's number
  int angle_rows;
};

// A block's share of those, fetched while it waits for its first rows.
struct OwnEnding {
  float sinks[HEADS];  // scores that have no value
  float2 turns[ANGLES + 1];

  DEVICE void fetch(const Job& job, const Ending& ending, int thread, int threads) {
    const u32 position = value_for<POSITION>(ending.positions, job.query, job.query);
    for (int head = thread; head < HEADS; head += threads) {
      const bool has_sink = ending.sinks && head < job.heads;
      sinks[head] = has_sink ? min_or_nan(ending.sinks[job.first_head + head] * LOG2_E, -EMPTY_MAX) : MASKED;
    }
    for (int angle = thread; TURNS_BACK && angle < ANGLES; angle += threads) {
      const i64 at = i64(position) * ANGLES + angle;
      const bool is_known = position < ending.angle_rows;
      turns[angle] = is_known ? float2{ending.cosines[at], ending.sines[at]} : float2{__uint_as_float(~0u), 0.f};
    }
  }

  DEVICE void turn_back(int column, Partial::Sums& sums) const {
#pragma unroll
    for (int i = 0; TURNS_BACK && i < Partial::COLUMNS; i += 2) {
      if (column + i < CODE_DIMS || column + i >= HEAD_DIMS) continue;
      const auto [cosine, sine] = turns[(column + i - CODE_DIMS) / 2];
      const float a = sums.at[i], b = sums.at[i + 1];
      sums.at[i] = fmaf(a, cosine, b * sine), sums.at[i + 1] = fmaf(b, cosine, -a * sine);
    }
  }
};
