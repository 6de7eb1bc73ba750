// Turns codes of F::BITS into their levels. F::MAGNITUDES holds the positive ones, a byte each from the smallest.
#pragma once
#include "ptx/barrier.cuh"

namespace metrale::turboquant {

template <class F> DEVICE float level_of(int code) {
  constexpr int POSITIVE = 1 << F::BITS - 1;
  const float magnitude = u8(u64(F::MAGNITUDES) >> 8 * (code < POSITIVE ? POSITIVE - 1 - code : code - POSITIVE));
  return code < POSITIVE ? -magnitude : magnitude;
}

// The BF16 levels of each byte of codes, repeated across all banks so that no lookup conflicts with another lane's.
// Shared memory gives an SM 128 bytes a clock, or one token's levels in four: this, not memory, limits 2-bit formats.
// Byte permutations in its place are slower still.
template <class F> struct alignas(128) LevelTable {
  static constexpr int ENTRY_BYTES = 128;
  uint4 entries[256 * ENTRY_BYTES / 16];

  DEVICE void fill(int thread, int threads) {
    constexpr int BITS = F::BITS, MASK = (1 << BITS) - 1;
    auto pair = [](int two) { return round_to_pair<BF16>(level_of<F>(two & MASK), level_of<F>(two >> BITS & MASK)); };
    // Two threads write an entry, and neighbours start at different banks.
    for (int half = thread; half < 512; half += threads) {
      const u32 first = pair(half / 2), second = BITS == 2 ? pair(half / 2 >> 4) : first;
#pragma unroll
      for (int i = 0; i < 4; ++i) entries[4 * half + (half / 2 + i) % 4] = {first, second, first, second};
    }
  }
};

template <class F> class Levels {
  const u32 own_column;

  // A dot product of bytes picks one out and scales it, in one instruction.
  DEVICE u32 address(u32 codes, int byte) const {
    return __dp4a(codes, u32(LevelTable<F>::ENTRY_BYTES) << 8 * byte, own_column);
  }

 public:
  DEVICE Levels(const LevelTable<F>& table)
      : own_column(shared_address(&table) + (F::BITS == 2 ? lane_id() % 16 * 8 : lane_id() * 4)) {}

  // An operand from a fragment of 3 or 4 bits.
  DEVICE void look_up(u32 (&operand)[4], u32 codes) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) asm("ld.shared.u32 %0, [%1];" : "=r"(operand[i]) : "r"(address(codes, i)));
  }

  // Half an operand from a byte of 2-bit codes.
  DEVICE void look_up_half(u32 (&operand)[4], int half, u32 codes, int byte) const {
    asm("ld.shared.v2.u32 {%0, %1}, [%2];"
        : "=r"(operand[2 * half]), "=r"(operand[2 * half + 1]) : "r"(address(codes, byte)));
  }
};

}  // namespace metrale::turboquant
