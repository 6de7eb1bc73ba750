// Attention over some of the tokens is a part: the largest score (`top`, in units of log 2), the total of the weights
// 2^(score - top), and the weighted sums of the values. This file joins parts, and turns the whole into a result.
#pragma once
#include "common/exponential.cuh"
#include "common/lanes.cuh"
#include "common/pipeline.cuh"

// The top of no tokens. It is finite, so that a masked score of minus infinity can be subtracted from it.
constexpr float NO_TOP = -0x1.fffffep127f;

struct alignas(8) Tally { float top, total; };

DEVICE float weight_of(float score, float top) { return exp2_of_negative(score - top); }

// Four neighbouring sums of a part.
struct Quad {
  static constexpr int COLUMNS = 4;
  Tally tally = {NO_TOP, 0.f};
  Vector<float, COLUMNS> sums = {};
};

// Each run of LANES lanes joins the quads quad_of(0 .. parts - 1). The lanes take the parts in turn.
template <int LANES, class QuadOf> DEVICE Quad join_parts(int parts, QuadOf quad_of) {
  constexpr int AHEAD = 4;  // loads in flight
  Quad whole;
#pragma unroll 1
  for (int first = 0; first < parts; first += LANES * AHEAD) {
    Quad loaded[AHEAD];
    float top = whole.tally.top;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (const int part = first + i * LANES + lane_id() % LANES; part < parts) loaded[i] = quad_of(part);
#pragma unroll
    for (const Quad& quad : loaded) top = fmaxf(top, quad.tally.top);
    top = max_across<1, LANES / 2>(top);
    const float shrink = weight_of(whole.tally.top, top);
    whole.tally = {top, whole.tally.total * shrink};
#pragma unroll
    for (float& sum : whole.sums.at) sum *= shrink;
#pragma unroll
    for (const Quad& quad : loaded) {
      const float weight = weight_of(quad.tally.top, top);
      whole.tally.total = fmaf(weight, quad.tally.total, whole.tally.total);
#pragma unroll
      for (int i = 0; i < Quad::COLUMNS; ++i) whole.sums.at[i] = fmaf(weight, quad.sums.at[i], whole.sums.at[i]);
    }
  }
  whole.tally.total = sum_across<1, LANES / 2>(whole.tally.total);
#pragma unroll
  for (float& sum : whole.sums.at) sum = sum_across<1, LANES / 2>(sum);
  return whole;
}

// Where one part of one query is kept.
struct Slot {
  Tally& tally;
  float* sums;
};

// Parts in global memory: tallies[query][part] and sums[query][part][width].
struct Parts {
  Tally* tallies;
  float* sums;
  int most;  // for each query

  DEVICE Slot slot(i64 query, int part, int width) const {
    return {tallies[query * most + part], sums + (query * most + part) * width};
  }
};

enum FloatType { BF16_TYPE, F16_TYPE, F32_TYPE };

// outputs[query][columns], and the log-sum-exp of each query unless `lses` is null.
struct Results {
  void* outputs;
  float* lses;
  int columns;
  FloatType type;

  DEVICE void write(i64 query, int column, const Quad& whole) const {
    const float total = whole.tally.total, inverse = total == 0.f ? 0.f : 1.f / total;
    auto store = [&](auto type) {
      auto* row = static_cast<decltype(type)*>(outputs) + query * columns;
#pragma unroll
      for (int i = 0; i < Quad::COLUMNS; ++i)
        if (column + i < columns) row[column + i] = round_to<decltype(type)>(whole.sums.at[i] * inverse);
    };
    type == BF16_TYPE ? store(BF16{}) : type == F16_TYPE ? store(F16{}) : store(float{});
    if (column || !lses) return;
    const float lse = fmaf(total, 0.f, log_of_scaled(total, whole.tally.top));  // keeps a NaN
    lses[query] = total == 0.f ? -__uint_as_float(INFINITY_BITS) : lse;
  }
};

// In a kernel where each run of LANES lanes joins one quad: which one.
template <int LANES> struct Share {
  u32 query;
  int column;

  DEVICE Share(int columns) {
    const u32 warps = ceil_div(columns * LANES, Quad::COLUMNS * WARP), warp = thread_in_grid() / WARP;
    query = warp / warps, column = (warp % warps * WARP + lane_id()) / LANES * Quad::COLUMNS;
  }
};

// The end of a kernel that waits for a query's first `count` parts, and writes its result.
template <int LANES>
DEVICE void join_stored(Share<LANES> share, int count, const Parts& parts, int width, const Results& results) {
  const Slot first = parts.slot(share.query, 0, width);
  const float* sums = first.sums + min(share.column, width - Quad::COLUMNS);
  count = uniform(count);  // also makes sure that it is known before the wait
  wait_for_earlier_kernels();
  const Quad whole = join_parts<LANES>(count, [&](int part) {
    return Quad{(&first.tally)[part], *reinterpret_cast<const Vector<float, Quad::COLUMNS>*>(sums + part * width)};
  });
  if (lane_id() % LANES == 0) results.write(share.query, share.column, whole);
}
