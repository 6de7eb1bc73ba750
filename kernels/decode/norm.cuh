// RMSNorm. reference/decode.py has the same order of sums.
#pragma once
#include "common/warp.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::decode {

// The factor that gives `count` values, with this sum of squares, a root mean square of one.
DEVICE float inverse_rms(float squares, int count, float eps) { return 1.f / sqrtf(squares / count + eps); }

// One warp's part in the norm of a row. The row's pieces of eight are dealt in turn to the lanes of SHARES warps, which
// fixes the order of the sums. There may be fewer real WARPS, and each then takes several shares.
template <class Half, class Gain, int COLUMNS, int SHARES, int WARPS> class RowNorm {
  static constexpr int PIECE = 8, ROUNDS = ceil_div(COLUMNS, SHARES * WARP * PIECE), TURNS = ceil_div(SHARES, WARPS);
  static constexpr bool IS_WHOLE = COLUMNS % PIECE == 0;
  const int warp;
  Floats<Half, PIECE> values[TURNS * ROUNDS];
  Floats<Gain, PIECE> gains[TURNS * ROUNDS];

  DEVICE int share_in(int turn) const { return turn * WARPS + warp; }
  DEVICE int first_of(int piece) const {
    const int share = share_in(piece / ROUNDS);
    return share < SHARES ? ((piece % ROUNDS * SHARES + share) * WARP + lane_id()) * PIECE : COLUMNS;
  }

  // Zeros follow the end of the row.
  template <class Float> DEVICE void load(Floats<Float, PIECE> (&pieces)[TURNS * ROUNDS], const Float* row) const {
#pragma unroll
    for (int piece = 0; piece < TURNS * ROUNDS; ++piece) {
      const int first = first_of(piece);
      auto value = [&](int i) { return first + i < COLUMNS ? to_float(row[first + i]) : 0.f; };
      pieces[piece] = {};
      if (IS_WHOLE && first < COLUMNS) pieces[piece] = reinterpret_cast<const Floats<Float, PIECE>&>(row[first]);
#pragma unroll
      for (int i = 0; i < PIECE; i += 2)
        if (!IS_WHOLE) pieces[piece].set_pair(i / 2, value(i), value(i + 1));
    }
  }

  // Neighbours are added first, as lanes add them in `sum_across`.
  template <int COUNT, class Term> static DEVICE float sum_in_pairs(Term term, int first = 0) {
    if constexpr (COUNT == 1) return term(first);
    else return sum_in_pairs<COUNT / 2>(term, first) + sum_in_pairs<COUNT / 2>(term, first + COUNT / 2);
  }

 public:
  using Squares = Vector<float, SHARES>;

  DEVICE explicit RowNorm(int warp) : warp(warp) {}

  DEVICE void prefetch_gains(const Gain* row) const {
#pragma unroll
    for (int piece = 0; piece < TURNS * ROUNDS; ++piece) prefetch_line(row + min(first_of(piece), COLUMNS - 1));
  }

  DEVICE void load_gains(const Gain* row) { load(gains, row); }
  DEVICE void load_values(const Half* row) { load(values, row); }

  // `squares` is in shared memory, and the warps meet between this call and `store`.
  DEVICE void add_squares(Squares& squares) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      float sum = 0.f;
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const auto& piece = values[turn * ROUNDS + round];
        sum += sum_in_pairs<PIECE>([&](int i) { return piece.get(i) * piece.get(i); });
      }
      sum = sum_across<1, WARP / 2>(sum);
      if (lane_id() == 0 && share_in(turn) < SHARES) squares.at[share_in(turn)] = sum;
    }
  }

  DEVICE void store(Half* row, const Squares squares, float eps) const {
    const float factor = inverse_rms(sum_in_pairs<SHARES>([&](int i) { return squares.at[i]; }), COLUMNS, eps);
#pragma unroll
    for (int piece = 0; piece < TURNS * ROUNDS; ++piece) {
      const int first = first_of(piece);
      if (first >= COLUMNS) continue;
      auto normed = [&](int i) { return values[piece].get(i) * factor * gains[piece].get(i); };
      Floats<Half, PIECE> result;
#pragma unroll
      for (int i = 0; i < PIECE; ++i) {
        if (IS_WHOLE && i % 2) result.set_pair(i / 2, normed(i - 1), normed(i));
        if (!IS_WHOLE && first + i < COLUMNS) row[first + i] = round_to<Half>(normed(i));
      }
      if (IS_WHOLE) reinterpret_cast<decltype(result)&>(row[first]) = result;
    }
  }
};

}  // namespace metrale::decode
