// Finds the rank at which a sum over a row's logits, taken from the best down, reaches a goal: top-k's or top-p's.
//
// A selector's reach(goal, lowest, amount) adds amount(rank) for each logit. It gives the rank at which that reaches
// the goal or, if it never does, `lowest` and the total. No call may have a lower `lowest` than the one before it.
#pragma once
#include "decode/ranks.cuh"

namespace metrale::decode {

struct Reach { u32 rank; u64 total; };

// Of the block's bins, COUNT in each thread: the first at which the running total reaches the goal, or -1.
// `passed` grows by the bins before it.
template <int COUNT> DEVICE int first_bin_to_reach(u64 goal, u64& passed, const u64 (&amounts)[COUNT]) {
  u64 own = 0;
#pragma unroll
  for (const u64 amount : amounts) own += amount;
  const u64 in_warp = inclusive_scan(own), of_warp = of_warps(in_warp), warps = inclusive_scan(of_warp);
  u64 running = passed + __shfl_sync(ALL_LANES, warps - of_warp, threadIdx.x / WARP) + in_warp - own;
  if (const u64 whole = passed + __shfl_sync(ALL_LANES, warps, WARP - 1); whole < goal) return passed = whole, -1;

  __shared__ struct { int bin; u64 passed; } found;
#pragma unroll
  for (int i = 0; i < COUNT; running += amounts[i++])
    if (running < goal && running + amounts[i] >= goal) found = {int(threadIdx.x) * COUNT + i, running};
  __syncthreads();
  return passed = found.passed, found.bin;
}

// For 16-bit logits. A logit has only 65,536 values, and its weight depends on nothing else. So this counts how often
// each rank occurs, a window of ranks at a time, and top-k and top-p share the counts.
template <class Row> class Histogram {
  static constexpr int OWN_BINS = 8, BINS = OWN_BINS * SAMPLE_THREADS;
  const Row row;
  const u32 best;
  u32 top = 0, next_top;  // of the window that is held, and the highest rank below it

  static DEVICE Vector<u32, OWN_BINS>* bins() {
    __shared__ Vector<u32, OWN_BINS> counts[SAMPLE_THREADS];
    return counts;
  }

  DEVICE void count_down_from(u32 highest, u32 lowest) {
    top = highest;
    const u32 bottom = max(int(top) - BINS + 1, int(lowest));
    u32 below = 0;
    bins()[threadIdx.x] = {};
    __syncthreads();
    row.for_pieces(threadIdx.x * PIECE, row.size, SAMPLE_THREADS, [&](const auto& piece, u32) {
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
  DEVICE Histogram(Row row, u32 best) : row(row), best(best) {}

  template <class Amount> DEVICE Reach reach(u64 goal, u32 lowest, Amount amount) {
    u64 passed = 0;
#pragma unroll 1
    for (u32 highest = best; highest >= lowest; highest = next_top) {
      if (top != highest) count_down_from(highest, lowest);
      const int first = int(top) - OWN_BINS * int(threadIdx.x);
      const Vector<u32, OWN_BINS> counts = bins()[threadIdx.x];
      u64 amounts[OWN_BINS];
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i)
        amounts[i] = counts.at[i] && first - i >= int(lowest) ? counts.at[i] * amount(first - i) : 0;
      if (const int bin = first_bin_to_reach(goal, passed, amounts); bin >= 0) return {top - bin, 0};
    }
    return {lowest, passed};
  }
};

// For float32 logits, whose ranks are too many to count. Each pass adds up bins of ranks, and the next divides one bin.
template <class Row> class RadixSelect {
  static constexpr int BITS = 12, OWN_BINS = (1 << BITS) / SAMPLE_THREADS;
  const Row row;
  const u32 best;

  // Shared memory has no 64-bit atomic add, but for a loop of compare-and-swaps.
  struct alignas(8) Bin {
    u32 low, high;

    DEVICE void add(u64 amount) {
      const u32 before = atomicAdd(&low, u32(amount)), upper = (before + amount) >> 32;
      if (upper) atomicAdd(&high, upper);
    }
  };

  static DEVICE Bin* bins() {
    __shared__ Bin sums[1 << BITS];
    return sums;
  }

 public:
  DEVICE RadixSelect(Row row, u32 best) : row(row), best(best) {}

  template <class Amount> DEVICE Reach reach(u64 goal, u32 lowest, Amount amount) {
    Bin* const own = bins() + threadIdx.x * OWN_BINS;
    u64 passed = 0;
#pragma unroll 1
    for (u32 top = best, bottom = lowest;;) {
      const int shift = max(32 - __clz(top - bottom) - BITS, 0);
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i) own[i] = {};
      __syncthreads();
      row.for_pieces(threadIdx.x * PIECE, row.size, SAMPLE_THREADS, [&](const auto& piece, u32) {
        if (piece.top_rank() < bottom) return;
#pragma unroll
        for (int i = 0; i < PIECE; ++i)
          if (const u32 rank = piece.rank(i); top - rank <= top - bottom) bins()[top - rank >> shift].add(amount(rank));
      });
      __syncthreads();
      u64 amounts[OWN_BINS];
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i) amounts[i] = u64(own[i].high) << 32 | own[i].low;
      const int bin = first_bin_to_reach(goal, passed, amounts);
      if (bin < 0) return {lowest, passed};
      top -= u32(bin) << shift;
      if (!shift) return {top, 0};
      bottom = top - min(top - bottom, (1u << shift) - 1);
    }
  }
};

template <class Row> using Selector = Conditional<Row::IS_WIDE, RadixSelect<Row>, Histogram<Row>>;

}  // namespace metrale::decode
