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
// Shared memory gives an SM 128 bytes a clock, or one token's levels in four. That would limit the 2-bit format.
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

// The same for 16 codes of 2 bits, with no table: a byte permutation picks from the four levels. It gives the operands
// of two steps, in which a lane has its k = 2t + 8 in place of 2t + 1, and the reverse.
template <class F> DEVICE void select_levels(u32 (&operands)[2][4], u32 codes) {
  const auto bytes_of = [](int shift) {
    u32 bytes = 0;
#pragma unroll
    for (int code = 0; code < 4; ++code) bytes |= (__float_as_uint(level_of<F>(code)) >> shift & 0xFF) << 8 * code;
    return bytes;
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int step = i / 2, odd = i % 2;
    const u32 selector = (codes >> 2 * odd & 0x33333333) >> 16 * step;
    const u32 low = prmt(bytes_of(16), 0, selector), high = prmt(bytes_of(24), 0, selector);
    operands[step][2 * odd] = __byte_perm(low, high, 0x6240), operands[step][2 * odd + 1] = __byte_perm(low, high, 0x7351);
  }
}

}  // namespace metrale::turboquant
