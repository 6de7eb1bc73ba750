// Turns codes into BF16 levels, a byte at a time, through a table in shared memory.
#pragma once
#include "turboquant/attend/job.cuh"

// Each entry is repeated across all banks, so that no lookup conflicts with another lane's.
struct alignas(128) LevelTable {
  static constexpr int ENTRY_BYTES = 128;
  uint4 entries[256 * ENTRY_BYTES / 16];

  DEVICE void fill() {
    constexpr int MASK = (1 << BITS) - 1;
    auto pair = [](int codes) { return round_to_pair<BF16>(level_of(codes & MASK), level_of(codes >> BITS & MASK)); };
    // Two threads write an entry, and neighbours start at different banks.
    for (int half = threadIdx.x; half < 512; half += blockDim.x) {
      const u32 first = pair(half / 2), second = BITS == 2 ? pair(half / 2 >> 4) : first;
#pragma unroll
      for (int i = 0; i < 4; ++i) entries[4 * half + (half / 2 + i) % 4] = {first, second, first, second};
    }
  }
};

class Levels {
  const u32 own_column;

  // A dot product of bytes picks one out and scales it, in one instruction.
  DEVICE u32 address(u32 codes, int byte) const {
    return __dp4a(codes, u32(LevelTable::ENTRY_BYTES) << 8 * byte, own_column);
  }

 public:
  DEVICE Levels(const LevelTable& table)
      : own_column(shared_address(&table) + (BITS == 2 ? lane_id() % 16 * 8 : lane_id() * 4)) {}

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

// What the readers of compressed tokens share: each value has a scale, which goes into its weight.
struct ScaledValues {
  using Operand = BF16;
  static constexpr int TILES = PAGE_TOKENS / MMA_ROWS;
  // Steps ahead. If many more bytes are prefetched, some leave the L2 cache unread.
  static constexpr int PREFETCHED = BITS * WIDTH <= 256 ? 2 : 1;
  static constexpr bool LOADS_AHEAD = true;
  float value_scales[TILES][2];

  DEVICE void disarm(bool (&was_harmful)[TILES][2]) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& scale = value_scales[i / 2][i % 2];
      if ((was_harmful[i / 2][i % 2] = scale * 0.f != 0.f)) scale = 0.f;
    }
  }

  DEVICE float value_scale(int tile, int half) const { return value_scales[tile][half]; }
};

// The warps of a team each rotate some of the queries, and fetch all of them from here.
struct alignas(16) SharedQueries {
  BF16 rows[ROWS][WIDTH + 32];  // the padding spreads the rows over the banks

  DEVICE void get(Row (&queries)[SETS]) const {
#pragma unroll
    for (int set = 0; set < SETS; ++set) queries[set].load(rows[(8 * set + lane_g()) % ROWS]);
  }
};
