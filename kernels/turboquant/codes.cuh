// A quantisation group: the Lloyd-Max codes of 32 tokens of one head, stored in the order that the tensor core takes
// them. The KV format F gives their BITS.
#pragma once
#include "kv/rows.cuh"
#include "kv/view.cuh"

namespace metrale::turboquant {

constexpr int GROUP_TILES = kv::GROUP_TOKENS / MMA_ROWS;

// A lane's codes of a group's keys or values. A fragment is its eight codes of one A operand, tile by tile and slice by
// slice: [token, dimension] for keys, and [dimension, token] for values.
template <class F> struct Codes {
  static constexpr int BITS = F::BITS, SLICES = F::SLICES, FRAGMENTS = GROUP_TILES * SLICES;
  static constexpr int WORDS = BITS == 2 ? SLICES : BITS == 3 ? FRAGMENTS - FRAGMENTS / 4 : FRAGMENTS;
  static constexpr int TURN = kv::longest_turn(WORDS);
  u32 words[WORDS];

  // A fragment of 3 bits has a pair of codes in each byte. Every fourth hides in the spare bits of the three before it.
  static __host__ DEVICE constexpr int place_of(int i) { return BITS == 3 ? i / 2 * 8 + i % 2 * 3 : i * BITS; }

  // Bits that hold no code of this fragment are arbitrary.
  DEVICE u32 fragment(int index) const {
    if constexpr (BITS == 2) return words[index / 2] >> index % 2 * 16;
    if constexpr (BITS == 4) return words[index];
    const u32* three = words + index / 4 * 3;
    if (index % 4 < 3) return three[index % 4];
    return select_bits(0x03030303, three[0] >> 6, select_bits(0x0F0F0F0F, three[1] >> 4, three[2] >> 2));
  }

  DEVICE void pack(const u32 (&fragments)[FRAGMENTS]) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (BITS == 2) words[i] = fragments[2 * i] | fragments[2 * i + 1] << 16;
      else if constexpr (BITS == 4) words[i] = fragments[i];
      else {
        const int first = i / 3 * 4;
        words[i] = fragments[first + i % 3];
        if (first + 3 < FRAGMENTS) words[i] |= fragments[first + 3] << 6 - i % 3 * 2 & 0xC0C0C0C0;
      }
    }
  }

  template <bool ONCE = false> DEVICE void load(const u32* stored) {
    kv::load_turns<WARP, TURN, ONCE>(words, stored, lane_id());
  }

  DEVICE void store(u32* stored) const { kv::store_turns<WARP, TURN>(words, stored, lane_id()); }
};

// A token is its group's mean, if it is a key, plus its scale times its levels rotated back.
template <class F> struct QuantizedGroup {
  u32 codes[2][Codes<F>::WORDS * WARP];
  BF16 scales[8][2][kv::GROUP_TOKENS / 8];  // [token % 8][side][token / 8]

  DEVICE BF16& scale(kv::Side side, int token) { return scales[token % 8][side][token / 8]; }
};

}  // namespace metrale::turboquant
