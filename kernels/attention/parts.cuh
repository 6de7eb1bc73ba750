// Attention over some of the tokens is a part: the largest score (`top`, in units of log 2), the total of the weights
// 2^(score - top), and the weighted sums of the values. This file joins parts, and turns the whole into a result.
#pragma once
#include "common/exponential.cuh"
#include "common/lanes.cuh"
#include "common/pipeline.cuh"

// The top of no tokens. It is finite, so that a masked score of minus infinity can be subtracted from it.
constexpr float NO_TOP = -0x1.fffffep127f;
#define MASKED (-__uint_as_float(INFINITY_BITS))

DEVICE float weight_of(float score, float top) { return exp2_of_negative(score - top); }

struct alignas(8) Tally {
  float top, total;

  // Returns the factor by which the sums must shrink.
  DEVICE float raise(float higher) {
    const float shrink = weight_of(top, higher);
    top = higher, total *= shrink;
    return shrink;
  }

  DEVICE float count(float score) {
    const float weight = weight_of(score, top);
    total += weight;
    return weight;
  }

  // A step of the online softmax, shared by the lanes that differ in the bits FIRST to LAST. Each counts its own
  // scores, which become weights. Returns the factor by which the sums must shrink.
  template <int FIRST, int LAST, int COUNT> DEVICE float weigh(float (&scores)[COUNT]) {
    constexpr float SLACK = 8.f;  // by which a score may exceed the top, so that the sums seldom have to shrink
    float largest = top;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, score);
    largest = max_across<FIRST, LAST>(largest);
    const float shrink = raise(largest > top + SLACK ? largest : top);
#pragma unroll
    for (float& score : scores) score = count(score);
    return shrink;
  }

  DEVICE float inverse() const { return total == 0.f ? 0.f : 1.f / total; }
};

// For sums with a row for each query, as the tensor core leaves them.
template <int TILES> DEVICE void shrink_rows(float (&sums)[TILES][4], const float (&shrinks)[2]) {
  if (__all_sync(ALL_LANES, shrinks[0] == 1.f && shrinks[1] == 1.f)) return;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) sums[i / 4][i % 4] *= shrinks[i % 4 / 2];
}

// Four neighbouring sums of a part.
struct Quad {
  static constexpr int COLUMNS = 4;
  using Sums = Vector<float, COLUMNS>;
  Tally tally = {NO_TOP, 0.f};
  Sums sums = {};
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
    const float shrink = whole.tally.raise(top);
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

template <class Float>
DEVICE void store_quad(void* outputs, int columns, i64 query, int column, const Quad::Sums& values) {
  struct alignas(Quad::COLUMNS * sizeof(Float)) Rounded { Float at[Quad::COLUMNS]; } rounded;
  Float* const first = static_cast<Float*>(outputs) + query * columns + column;
#pragma unroll
  for (int i = 0; i < Quad::COLUMNS; ++i) rounded.at[i] = round_to<Float>(values.at[i]);
  if (columns % Quad::COLUMNS == 0) {
    *reinterpret_cast<Rounded*>(first) = rounded;
  } else {
#pragma unroll
    for (int i = 0; i < Quad::COLUMNS; ++i)
      if (column + i < columns) first[i] = rounded.at[i];
  }
}

enum FloatType { BF16_TYPE, F16_TYPE, F32_TYPE };

// outputs[query][columns], and the log-sum-exp of each query unless `lses` is null.
struct Results {
  void* outputs;
  float* lses;
  int columns;
  FloatType type;

  DEVICE void write_sums(i64 query, int column, const Quad::Sums& values) const {
    if (type == BF16_TYPE) store_quad<BF16>(outputs, columns, query, column, values);
    else if (type == F16_TYPE) store_quad<F16>(outputs, columns, query, column, values);
    else store_quad<float>(outputs, columns, query, column, values);
  }

  DEVICE void write_lse(i64 query, Tally tally) const {
    if (!lses) return;
    const float lse = fmaf(tally.total, 0.f, log_of_scaled(tally.total, tally.top));  // keeps a NaN
    lses[query] = tally.total == 0.f ? MASKED : lse;
  }

  DEVICE void write(i64 query, int column, Quad whole) const {
    const float inverse = whole.tally.inverse();
#pragma unroll
    for (float& sum : whole.sums.at) sum *= inverse;
    if (column < columns) write_sums(query, column, whole.sums);
    if (column == 0) write_lse(query, whole.tally);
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

// Waits for earlier kernels, and joins a query's first `count` parts.
template <int LANES> DEVICE Quad join_stored(Share<LANES> share, int count, const Parts& parts, int width) {
  const Slot first = parts.slot(share.query, 0, width);
  const float* sums = first.sums + min(share.column, width - Quad::COLUMNS);
  count = uniform(count);  // also makes sure that it is known before the wait
  wait_for_earlier_kernels();
  return join_parts<LANES>(count, [&](int part) {
    return Quad{(&first.tally)[part], *reinterpret_cast<const Quad::Sums*>(sums + part * width)};
  });
}
