// A row of 16-bit logits as a block of THREADS sees it. A logit's rank is a 16-bit integer in the same order.
#pragma once
#include "common/lanes.cuh"

constexpr int THREADS = WARP * WARP, PIECE = 8;

// NaN ranks lowest, and the two zeros alike.
DEVICE u32 rank_of(ELEMENT logit) {
  const u32 size = logit.bits & 0x7FFF;
  return size > (is_same<ELEMENT, BF16> ? 0x7F80 : 0x7C00) ? 0 : logit.bits >> 15 ? 0x8000 - size : 0x8000 + size;
}

DEVICE float logit_of(u32 rank) { return to_float(ELEMENT{u16(rank >= 0x8000 ? rank - 0x8000 : 0x10000 - rank)}); }

// Ignores NaN.
DEVICE u32 max_pairs(u32 a, u32 b) {
  if constexpr (is_same<ELEMENT, BF16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

struct alignas(16) Piece {
  u32 pairs[PIECE / 2];

  DEVICE u32 rank(int i) const { return rank_of({half_of(pairs[i / 2], i % 2)}); }
  DEVICE u32 top_rank() const {
    const u32 pair = max_pairs(max_pairs(pairs[0], pairs[1]), max_pairs(pairs[2], pairs[3]));
    return rank_of({u16(max_pairs(pair, pair >> 16))});
  }
};

struct Row {
  const ELEMENT* logits;
  u32 size;

  DEVICE u32 rank(u32 id) const { return rank_of(logits[id]); }

  // Calls visit(piece, its first id) for every `stride`-th piece from `first`, a multiple of PIECE. NaN follows `end`.
  template <class Visit> DEVICE void for_pieces(u32 first, u32 end, u32 stride, Visit visit) const {
    const u32 whole_end = u64(logits) % sizeof(Piece) ? 0 : end / PIECE * PIECE;
    u32 id = first;
#pragma unroll 4
    for (; id < whole_end; id += stride * PIECE) visit(Piece(reinterpret_cast<const Piece&>(logits[id])), id);
#pragma unroll 1
    for (; id < end; id += stride * PIECE) {
      auto bits = [&](u32 i) { return id + i < end ? u32(logits[id + i].bits) : 0xFFFFu; };
      auto pair = [&](u32 i) { return bits(i) | bits(i + 1) << 16; };
      visit(Piece{pair(0), pair(2), pair(4), pair(6)}, id);
    }
  }
};

// Gives each lane the value of the last lane in the warp of its own number.
DEVICE u64 of_warps(u64 value) {
  __shared__ u64 values[WARP];
  __syncthreads();
  if (lane_id() == WARP - 1) values[threadIdx.x / WARP] = value;
  __syncthreads();
  return values[lane_id()];
}

DEVICE u64 max_across_block(u64 value) {
  auto across_warp = [](u64 own) {
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) own = max(own, __shfl_xor_sync(ALL_LANES, own, bit));
    return own;
  };
  return across_warp(of_warps(across_warp(value)));
}

// Over the lanes up to and with this one.
DEVICE u64 running_total(u64 value) {
#pragma unroll
  for (int back = 1; back < WARP; back *= 2) {
    const u64 earlier = __shfl_up_sync(ALL_LANES, value, back);
    if (lane_id() >= back) value += earlier;
  }
  return value;
}

// Counts how often each rank occurs, a window of ranks at a time.
class Histogram {
  static constexpr int OWN_BINS = 8, BINS = OWN_BINS * THREADS;
  const Row row;
  const u32 best;
  u32 top = 0, next_top;  // of the window that is held, and the highest rank below it

  static DEVICE Vector<u32, OWN_BINS>* bins() {
    __shared__ Vector<u32, OWN_BINS> counts[THREADS];
    return counts;
  }

  DEVICE void count_down_from(u32 highest, u32 lowest) {
    top = highest;
    const u32 bottom = max(int(top) - BINS + 1, int(lowest));
    u32 below = 0;
    bins()[threadIdx.x] = {};
    __syncthreads();
    row.for_pieces(threadIdx.x * PIECE, row.size, THREADS, [&](const Piece& piece, u32) {
      if (piece.top_rank() < bottom) return void(below = max(below, piece.top_rank()));
#pragma unroll
      for (int i = 0; i < PIECE; ++i) {
        const u32 rank = piece.rank(i);
        if (rank < bottom) below = max(below, rank);
        else if (rank <= top) atomicAdd(reinterpret_cast<u32*>(bins()) + top - rank, 1);
      }
    });
    next_top = max_across_block(below);
  }

 public:
  struct Reach { u32 rank; u64 total; };

  DEVICE Histogram(Row row, u32 best) : row(row), best(best) {}

  // Adds amount(rank) for each token from the best down. Gives the rank at which that reaches the goal or, if it never
  // does, `lowest` and the total. No call may have a lower `lowest` than the one before it.
  template <class Amount> DEVICE Reach reach(u64 goal, u32 lowest, Amount amount) {
    u64 passed = 0;
#pragma unroll 1
    for (u32 highest = best; highest >= lowest; highest = next_top) {
      if (top != highest) count_down_from(highest, lowest);
      const int first = int(top) - OWN_BINS * int(threadIdx.x);
      const Vector<u32, OWN_BINS> counts = bins()[threadIdx.x];
      u64 amounts[OWN_BINS], own = 0;
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i)
        own += amounts[i] = counts.at[i] && first - i >= int(lowest) ? counts.at[i] * amount(first - i) : 0;
      const u64 in_warp = running_total(own), of_warp = of_warps(in_warp), warps = running_total(of_warp);
      u64 running = passed + __shfl_sync(ALL_LANES, warps - of_warp, threadIdx.x / WARP) + in_warp - own;
      passed += __shfl_sync(ALL_LANES, warps, WARP - 1);
      if (passed < goal) continue;
      int found = 0;
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i)
        if ((running += amounts[i]) >= goal) found = max(found, first - i);
      return {u32(max_across_block(found)), 0};
    }
    return {lowest, passed};
  }
};
