// The online softmax of one warp, whose scores and sums have a column for each query.
//
// As mma.sync leaves them, lane 4g + t holds rows g and g + 8 of the queries 2t and 2t + 1 in each set of eight.
// A row is a token in a tile of scores, and a dimension in a tile of sums.
#pragma once
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "ptx/mma.cuh"

// If FOLDED there are only four queries, and the last four columns hold further tokens of theirs.
template <int SETS, int SUM_TILES, bool FOLDED> struct Softmax {
  static constexpr int FIRST_SHARER = FOLDED ? 2 : 4;
  SoftmaxState states[SETS][2];  // until `settle`, a total holds only this lane's tokens
  float sums[SUM_TILES][SETS][4] = {};

  DEVICE Softmax() {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) states[query / 2][query % 2] = {EMPTY_MAX, 0.f};
  }

  // Turns scores into weights, and counts them.
  template <int TILES> DEVICE void weigh(float (&scores)[TILES][SETS][4]) {
    float tops[SETS][2];
    bool rises = false;
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      float& top = tops[set][odd] = states[set][odd].max;
#pragma unroll
      for (auto& tile : scores) top = fmaxf(top, fmaxf(tile[set][odd], tile[set][2 + odd]));
      rises |= top > states[set][odd].max;
    }
    if (__any_sync(ALL_LANES, rises)) raise(tops);
#pragma unroll
    for (auto& tile : scores)
#pragma unroll
      for (int i = 0; i < 4 * SETS; ++i) tile[i / 4][i % 4] = states[i / 4][i % 2].add(tile[i / 4][i % 4]);
  }

  // Completes the totals. One becomes NaN if any of its query's sums is not finite.
  DEVICE void settle() {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      float &total = states[set][odd].sum, zeros[2] = {};
#pragma unroll
      for (auto& tile : sums)
        zeros[0] = fmaf(tile[set][odd], 0.f, zeros[0]), zeros[1] = fmaf(tile[set][2 + odd], 0.f, zeros[1]);
      if (!FOLDED || lane_t() < 2) total += zeros[0] + zeros[1];
      total = sum_across<FIRST_SHARER, 16>(total);
    }
  }

  // To the largest of these tops among the lanes that share a query.
  DEVICE void raise(const float (&tops)[SETS][2]) {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      const float shrink = states[set][odd].raise_max(max_across<FIRST_SHARER, 16>(tops[set][odd]));
#pragma unroll
      for (auto& tile : sums) tile[set][odd] *= shrink, tile[set][2 + odd] *= shrink;
    }
  }
};
