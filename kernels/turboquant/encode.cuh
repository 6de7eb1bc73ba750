// A warp encodes the keys or the values of one quantisation group. F::CELL_GAIN takes the coordinates of a unit vector
// to the range from -1/2 to 1/2 that the levels span.
#pragma once
#include "turboquant/codes.cuh"
#include "turboquant/levels.cuh"
#include "turboquant/rotation.cuh"

namespace metrale::turboquant {

// The range of the levels is cut into equal cells. Each has its nearest level's code and, above that, its square.
template <class F> struct Cells {
  static constexpr int COUNT = 256, CODE_BITS = 10;  // room for the sum of a lane's codes
  u32 entries[COUNT];

  DEVICE void fill(int thread, int threads) {
    for (int cell = thread; cell < COUNT; cell += threads) {
      int code = 0;
#pragma unroll
      for (int i = 1; i < 1 << F::BITS; ++i) code += level_of<F>(i - 1) + level_of<F>(i) < 2 * (2 * cell - (COUNT - 1));
      entries[cell] = u32(level_of<F>(code) * level_of<F>(code)) << CODE_BITS | code;
    }
  }

  // The cells' middles run from 0 to 1. A subnormal's bits are an integer.
  DEVICE u32 at(float place) const { return entries[__float_as_uint(__saturatef(place) * __uint_as_float(COUNT - 1))]; }
};

template <class F> DEVICE void load_step(kv::Row<F> (&rows)[2], const kv::ExactTokens<F>& tokens, int first) {
  rows[0].load(tokens.at(first + lane_g()));
  rows[1].load(tokens.at(first + lane_g() + 8));
}

// The mean of a group's keys, as signed bytes times a step.
template <class F> struct Mean {
  using Half = typename F::Element;
  static constexpr int SLICES = F::SLICES;
  kv::ByteRow<F> codes;
  float step;

  DEVICE void find(const kv::ExactTokens<F>& tokens, int first) {
    const u32 share = round_to_pair<Half>(0.125f, 0.125f), quarter = round_to_pair<Half>(0.25f, 0.25f);
    kv::Row<F> keys[GROUP_STEPS][2];
#pragma unroll
    for (int i = 0; i < GROUP_STEPS; ++i) load_step(keys[i], tokens, first + i * MMA_ROWS);
    float means[4 * SLICES], largest = 0.f;
#pragma unroll
    for (int pair = 0; pair < 2 * SLICES; ++pair) {
      // Any mean will do, so a lane's four tokens are averaged in 16 bits.
      u32 own = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) own = fma_pairs<Half>(keys[i / 2][i % 2].pairs[pair], quarter, own);
      float sums[4] = {};
      mma<Half>(sums, {share, share, share, share}, movmatrix_trans(own), 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A key that is not finite must not spoil its neighbours.
        means[2 * pair + i] = fabsf(sums[i]) < __uint_as_float(INFINITY_BITS) ? sums[i] : 0.f;
        largest = fmaxf(largest, fabsf(means[2 * pair + i]));
      }
    }
    // Half the step must be a 16-bit float too. Dividing by 126 leaves room for its rounding.
    constexpr float LEAST = is_same<Half, BF16> ? 0x1p-100f : 0x1p-14f;
    step = 2 * to_float(round_to<Half>(fmaxf(max_across<1, 2>(largest) * (0.5f / 126), LEAST)));
    const float inverse = 1.f / step;
#pragma unroll
    for (int i = 0; i < 4 * SLICES; ++i) {
      const u32 rounded = __float_as_uint(fmaf(means[i], inverse, 0x1.8p23f));  // ends in the nearest integer
      codes.fours[i / 4] = __funnelshift_r(i % 4 ? codes.fours[i / 4] : 0, rounded, 8);
    }
  }

  // Leaves half the difference, which cannot overflow.
  DEVICE void subtract_from(kv::Row<F> (&rows)[2]) const {
    const u32 half = round_to_pair<Half>(0.5f, 0.5f), half_step = round_to_pair<Half>(-0.5f * step, -0.5f * step);
#pragma unroll
    for (int pair = 0; pair < 2 * SLICES; ++pair) {
      const u32 code = pair % 2 ? codes.high(pair / 2) : codes.low(pair / 2);
#pragma unroll
      for (kv::Row<F>& row : rows)
        row.pairs[pair] = fma_pairs<Half>(code, half_step, multiply_pairs<Half>(row.pairs[pair], half));
    }
  }

  DEVICE void store(const StoredGroup<F>& group) const {
    if (lane_g()) return;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      group.mean(kv::dimension_of<F::RUN>(slice, 2 * lane_t())) = codes.fours[slice];
    HalfGroup<F>& half = group.side(kv::Side(lane_t() % 2));
    if (lane_t() < 2) half.mean_step = step;
#pragma unroll
    for (u32& word : half.padding)
      if (lane_t() >= 2) word = 0;
  }
};

// Quantises 16 rotated tokens. Each gets the scale that gives its levels its own norm.
template <kv::Side SIDE, class F, int SLICES>
DEVICE void quantize_step(u32* fragments, HalfGroup<F>& stored, int step, float (&rotated)[SLICES][8],
                          const Cells<F>& cells) {
  constexpr bool IS_KEYS = SIDE == kv::KEYS;
  // A lane has parts of two keys or four values, and shares each with the lanes that differ in these bits.
  constexpr int OWN = IS_KEYS ? 2 : 4, FIRST = IS_KEYS ? 1 : 4, LAST = IS_KEYS ? 2 : 16;
  auto owner = [](int i) { return IS_KEYS ? i / 2 % 2 : i / 4 * 2 + i % 2; };

  // If a token's squares leave float32's range, it is scaled and summed again.
  float powers[OWN], inverses[OWN], squares[OWN];
#pragma unroll
  for (float& power : powers) power = 1.f;
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    bool is_in_range = true;
#pragma unroll
    for (float& square : squares) square = 0.f;
#pragma unroll
    for (int i = 0; i < 8 * SLICES; ++i)
      squares[owner(i % 8)] = fmaf(rotated[i / 8][i % 8], rotated[i / 8][i % 8], squares[owner(i % 8)]);
#pragma unroll
    for (float& square : squares) {
      square = sum_across<FIRST, LAST>(square);
      is_in_range &= square >= 0x1p-100f && square <= 0x1p100f;
    }
    if (!is_first || __all_sync(ALL_LANES, is_in_range)) break;
#pragma unroll
    for (int own = 0; own < OWN; ++own) {
      powers[own] = squares[own] < 0x1p-100f ? 0x1p-72f : squares[own] > 0x1p100f ? 0x1p72f : 1.f;
      inverses[own] = __uint_as_float((254 << 23) - __float_as_uint(powers[own]));
    }
#pragma unroll
    for (int i = 0; i < 8 * SLICES; ++i) rotated[i / 8][i % 8] *= inverses[owner(i % 8)];
  }

  // Each token's roots are taken by one of the lanes that share it.
  const int rank = IS_KEYS ? lane_t() : lane_g();
  float square = squares[0], power = powers[0];
#pragma unroll
  for (int own = 1; own < OWN; ++own) {
    const u32 mask = rank % OWN == own ? ~0u : 0;  // a plain choice would become an index into local memory
    square = __uint_as_float(select_bits(mask, __float_as_uint(squares[own]), __float_as_uint(square)));
    power = __uint_as_float(select_bits(mask, __float_as_uint(powers[own]), __float_as_uint(power)));
  }
  const float inverse = F::CELL_GAIN / sqrtf(square);
#pragma unroll
  for (int own = 0; own < OWN; ++own) inverses[own] = __shfl_sync(ALL_LANES, inverse, lane_id() + (own - rank) * FIRST);

  u32 entry_sums[OWN] = {};
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    u32 fragment = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 entry = cells.at(fmaf(rotated[slice][i], inverses[owner(i)], 0.5f));
      entry_sums[owner(i)] += entry;
      fragment = __funnelshift_r(fragment, entry, Quad<F>::place_of(i + 1) - Quad<F>::place_of(i));
    }
    fragments[slice] = fragment >> 32 - Quad<F>::place_of(8);
  }

  float level_squares = 1.f;
#pragma unroll
  for (int own = 0; own < OWN; ++own) {
    const u32 sum = sum_across<FIRST, LAST>(entry_sums[own] >> Cells<F>::CODE_BITS);
    if (rank % OWN == own) level_squares = sum;
  }
  const float scale = sqrtf(square / level_squares) * ((IS_KEYS ? 2.f : 1.f) / F::WIDTH) * power;
  const int token = IS_KEYS ? 8 * rank + lane_g() : rank / 2 * 8 + 2 * lane_t() + rank % 2;
  // An infinite scale becomes NaN.
  if (rank < OWN) stored.scale(step * MMA_ROWS + token) = round_to<BF16>(fmaf(square, 0.f, scale));
}

template <kv::Side SIDE, class F>
DEVICE void encode_group(const kv::Slot<F>& slot, int number, const typename F::Element* channel_factors,
                         const Cells<F>& cells) {
  constexpr int SLICES = F::SLICES;
  const int first = kv::EXACT_PREFIX + number * kv::GROUP_TOKENS;
  const StoredGroup<F> group(slot.of, number);
  if (!group.halves[0]) return;
  const kv::ExactTokens<F> tokens = slot.tokens(SIDE);
  Mean<F> mean;
  if constexpr (SIDE == kv::KEYS) {
    mean.find(tokens, first);
    mean.store(group);
  }
  u32 fragments[GROUP_STEPS][SLICES + 1] = {};
#pragma unroll 1  // code beyond 32 KB runs at less than half speed on an H100
  for (int step = 0; step < GROUP_STEPS; ++step) {
    kv::Row<F> rows[2], factors;
    load_step(rows, tokens, first + step * MMA_ROWS);
    if constexpr (SIDE == kv::KEYS) mean.subtract_from(rows);
    float rotated[SLICES][8];
    factors.load(channel_factors);
    rotate<typename F::Element, SIDE == kv::VALUES>(rotated, rows, factors);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) fragments[0][slice] = fragments[1][slice];
    quantize_step<SIDE>(fragments[1], group.side(SIDE), step, rotated, cells);
  }
#pragma unroll
  for (int i = 0; i < SLICES; i += 2)
    Quad<F>::of({fragments[0][i], fragments[1][i], fragments[0][i + 1], fragments[1][i + 1]})
        .store(group.side(SIDE).codes, i / 2);
}

}  // namespace metrale::turboquant
