// A head's row in the registers of the tensor core's lanes, for a KV format F.
//
// A row has F::SLICES slices of the 16 dimensions that one mma.sync takes. Any dimensions may share a slice, if
// the twin gives each the same k. So the four lanes of a quad take turns at runs of F::RUN dimensions, as long as their
// loads allow, and slice j is each lane's j-th four.
#pragma once
#include "ptx/mma.cuh"

namespace metrale::kv {

template <class Traits> struct RowShape : Traits {
  static constexpr int SLICES = Traits::WIDTH / MMA_DEPTH, RUN = SLICES % 2 ? 4 : 8;
};

constexpr int IN_ORDER = 2;  // the run with which a slice is 16 neighbours, each at its own k

// The dimension that is the tensor core's k in a slice.
template <int RUN> DEVICE int dimension_of(int slice, int k) {
  const int own = 4 * slice + k / 8 * 2 + k % 2;
  return own / RUN * 4 * RUN + k % 8 / 2 * RUN + own % RUN;
}

template <int BYTES> struct Bytes {
  static constexpr int WORDS = ceil_div(BYTES, 4);
  struct alignas(BYTES < 16 ? BYTES : 16) Aligned { u32 at[WORDS]; };
  u32 at[WORDS];

  static DEVICE Bytes load(const void* source) {
    Bytes loaded;
    if constexpr (BYTES == 1) loaded.at[0] = *static_cast<const u8*>(source);
    else if constexpr (BYTES == 2) loaded.at[0] = *static_cast<const u16*>(source);
    else {
      const Aligned whole = *static_cast<const Aligned*>(source);
#pragma unroll
      for (int i = 0; i < WORDS; ++i) loaded.at[i] = whole.at[i];
    }
    return loaded;
  }
};

// Loads this lane's words of an array that LANES lanes share in turns of TURN words.
template <int LANES, int TURN, int WORDS>
DEVICE void load_turns(u32 (&words)[WORDS], const void* array, int lane) {
#pragma unroll
  for (int first = 0; first < WORDS; first += TURN) {
    const auto turn = Bytes<4 * TURN>::load(static_cast<const u32*>(array) + first * LANES + lane * TURN);
#pragma unroll
    for (int i = 0; i < TURN; ++i) words[first + i] = turn.at[i];
  }
}

template <int LANES, int TURN, int WORDS> DEVICE void store_turns(const u32 (&words)[WORDS], void* array, int lane) {
#pragma unroll
  for (int first = 0; first < WORDS; first += TURN) {
    typename Bytes<4 * TURN>::Aligned turn;
#pragma unroll
    for (int i = 0; i < TURN; ++i) turn.at[i] = words[first + i];
    *reinterpret_cast<decltype(turn)*>(static_cast<u32*>(array) + first * LANES + lane * TURN) = turn;
  }
}

// 16-bit values. Slice j's pair for k = 2t is pairs[2j], and that for k = 2t + 8 is pairs[2j + 1].
template <class F> struct Row {
  u32 pairs[2 * F::SLICES];

  DEVICE void load(const void* row) { load_turns<4, F::RUN / 2>(pairs, row, lane_t()); }
  DEVICE u32 low(int slice) const { return pairs[2 * slice]; }
  DEVICE u32 high(int slice) const { return pairs[2 * slice + 1]; }
};

// Signed bytes, which both 16-bit types hold exactly.
template <class F> struct ByteRow {
  using Half = typename F::Element;
  u32 fours[F::SLICES];

  DEVICE u32 low(int slice) const { return widen(__byte_perm(fours[slice], 0, 0x4140)); }
  DEVICE u32 high(int slice) const { return widen(__byte_perm(fours[slice], 0, 0x4342)); }

  // A byte is its low seven bits less its eighth. Both become floats as the last bits of a power of two.
  static DEVICE u32 widen(u32 bytes) {
    constexpr u32 POWER = is_same<Half, BF16> ? 0x43004300 : 0x64006400;
    constexpr u32 ONES = is_same<Half, BF16> ? 0x3F803F80 : 0x3C003C00;
    return fma_pairs<Half>(and_or(bytes, 0x007F007F, POWER), ONES, and_or(bytes, 0x00800080, POWER | 0x80008000));
  }
};

// float32 values, of which the lanes k and k + 16 both hold element k of each slice.
template <class F> struct WarpRow {
  float at[F::SLICES][1];

  static DEVICE int k() { return lane_id() % 16; }
};

// sums += one slice of the rows g and g + 8, times a B operand.
template <class Type, class Operand>
DEVICE void multiply(float (&sums)[4], const Operand (&rows)[2], int slice, u32 low, u32 high) {
  mma<Type>(sums, {rows[0].low(slice), rows[1].low(slice), rows[0].high(slice), rows[1].high(slice)}, low, high);
}

}  // namespace metrale::kv
