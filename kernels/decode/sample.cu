// Chooses a token from each row of logits, or -1 if it has none above minus infinity, or has a bad setting.
// A token's weight is an integer, so no sum depends on its order. Top-k and top-p raise the lowest rank that is kept.
//
// Shapes: logits[row][vocabulary] of Traits::Element, and ids[row]. Only if Traits::HAS_ARRAYS may a row have
//   settings of its own.
// Grid: a block of 32 warps for each row. They all do the same, and meet at __syncthreads for each reduction.
#pragma once
#include "common/exponential.cuh"
#include "decode/select.cuh"
#include "decode/settings.cuh"
#include "ptx/pdl.cuh"

namespace metrale::decode {

template <class Element> struct SampleParams {
  int* ids;
  const Element* logits;
  u32 vocabulary;
  Sampling sampling;
  SettingArrays arrays;
  const int* positions;  // `position_stride` apart; may be null
  int position_stride;
};

DEVICE u64 splitmix64(u64 state) {
  state += 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

template <class Row> DEVICE u32 first_best(const Row& row) {
  u64 best = 0;
  row.for_pieces(threadIdx.x * PIECE, row.size, SAMPLE_THREADS, [&](const auto& piece, u32 id) {
    best = max(best, u64(piece.top_rank()) << 32 | ~id);
  });
  best = max_across_block(best);
  const u32 id = min(~u32(best) + lane_id() % PIECE, row.size - 1);
  return ~u32(best) + __ffs(__ballot_sync(ALL_LANES, row.rank(id) == best >> 32)) - 1;
}

// The token at which the running total of the weights passes `random` / 2^64 of the whole.
// Each warp weighs a span of the ids, and then the span that holds that token is shared out in the same way.
template <class Row, class Weight> DEVICE u32 draw(const Row& row, u64 random, u32 lowest, Weight weight) {
  u32 first = 0, end = row.size;
  u64 left = 0;
#pragma unroll 1
  for (bool is_whole = true; is_whole || end - first > PIECE; is_whole = false) {
    const u32 span = ceil_div(end - first, WARP * PIECE) * PIECE, start = first + threadIdx.x / WARP * span;
    u64 own = 0;
    row.for_pieces(start + lane_id() * PIECE, min(start + span, end), WARP, [&](const auto& piece, u32) {
      if (piece.top_rank() < lowest) return;
#pragma unroll
      for (int i = 0; i < PIECE; ++i) own += piece.rank(i) >= lowest ? weight(piece.rank(i)) : 0;
    });
    const u64 of_span = of_warps(sum_across<1, WARP / 2>(own)), spans = inclusive_scan(of_span);
    if (is_whole) left = __umul64hi(__shfl_sync(ALL_LANES, spans, WARP - 1), random);
    const int chosen = __popc(__ballot_sync(ALL_LANES, spans <= left));
    left -= __shfl_sync(ALL_LANES, spans - of_span, chosen);
    first += chosen * span, end = min(first + span, end);
  }
  const u32 rank = first + lane_id() < end ? row.rank(first + lane_id()) : 0;
  return first + __popc(__ballot_sync(ALL_LANES, inclusive_scan(rank >= lowest ? weight(rank) : 0) <= left));
}

// counter() picks one of the seed's random numbers. It is called only if the row needs one.
template <class Row, class Counter> DEVICE int choose(const Row& row, const Sampling& sampling, Counter counter) {
  const u32 best = first_best(row);
  const float top = to_float(row.logits[best]), infinity = __uint_as_float(INFINITY_BITS);
  if (!(top > -infinity)) return -1;
  if (sampling.factor == 0.f || top == infinity) return best;

  auto weight = [&](u32 rank) {
    return u64(exp2_of_negative((Row::logit_of(rank) - top) * sampling.factor) * 0x1p40f);
  };
  Selector<Row> selector(row, row.rank(best));
  u32 lowest = 1;
  if (sampling.top_k) lowest = selector.reach(sampling.top_k, lowest, [](u32) { return 1ull; }).rank;
  if (sampling.top_p) {
    const u64 whole = selector.reach(~0ull, lowest, weight).total;
    lowest = selector.reach(__umul64hi(whole, sampling.top_p) + 1, lowest, weight).rank;
  }
  return draw(row, splitmix64(splitmix64(sampling.seed) + counter()), lowest, weight);
}

template <class Traits>
__global__ void __launch_bounds__(SAMPLE_THREADS) sample_tokens(const SampleParams<typename Traits::Element> params) {
  pdl_launch_dependents();
  pdl_wait();
  const u32 size = params.vocabulary;
  const LogitRow<typename Traits::Element> row = {params.logits + i64(blockIdx.x) * size, size};
  auto counter = [&] {
    const u32 position = params.positions ? params.positions[i64(blockIdx.x) * params.position_stride] : 0;
    // A row with a seed of its own draws as it would alone, where its number is 0.
    const u32 number = Traits::HAS_ARRAYS && params.arrays.seed.stride ? 0 : blockIdx.x;
    return u64(number) << 32 | position;
  };
  Sampling sampling = params.sampling;
  const bool is_valid = !Traits::HAS_ARRAYS || params.arrays.read(blockIdx.x, size, sampling);
  const int id = is_valid ? choose(row, sampling, counter) : -1;
  if (threadIdx.x == 0) params.ids[blockIdx.x] = id;
}

}  // namespace metrale::decode
