// Chooses a token from each row of 16-bit logits, with a block for each row.
//
// A logit's rank is a 16-bit integer in the same order, and a token's weight is an integer too. So no sum depends on
// its order. Top-k and top-p each raise the lowest rank that is kept, which is found by halving.
#include "common/exponential.cuh"
#include "common/pipeline.cuh"

constexpr int THREADS = 1024, PIECE = 8;

struct Options {
  float factor;  // from a logit to a score in units of log 2; zero to take the best
  u32 top_k;     // zero for all
  u64 top_p;     // times 2^64; zero for all
  u64 seed;
  const int* positions;  // `position_stride` apart; may be null
  int position_stride;
};

// NaN ranks lowest, and the two zeros alike.
DEVICE u32 rank_of(ELEMENT logit) {
  const u32 size = logit.bits & 0x7FFF;
  return size > (is_same<ELEMENT, BF16> ? 0x7F80 : 0x7C00) ? 0 : logit.bits >> 15 ? 0x8000 - size : 0x8000 + size;
}

// Every thread gets the result.
template <class Combine> DEVICE u64 across_block(u64 value, Combine combine) {
  __shared__ u64 of_warps[WARP];
  auto across_warp = [&] {
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
  };
  across_warp();
  __syncthreads();
  if (lane_id() == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warps[lane_id()];
  across_warp();
  return value;
}

struct Row {
  const ELEMENT* logits;
  u32 size;

  // Combines term(logit, id) over the ids below `end`, from `first`, which is a multiple of PIECE.
  template <class Term, class Combine> DEVICE u64 fold(u32 first, u32 end, Term term, Combine combine) const {
    u64 result = 0;
    const u32 pieces_end = u64(logits) % 16 ? first : end / PIECE * PIECE;
#pragma unroll 4
    for (u32 id = first + threadIdx.x * PIECE; id < pieces_end; id += THREADS * PIECE) {
      const auto piece = reinterpret_cast<const Vector<ELEMENT, PIECE>&>(logits[id]);
#pragma unroll
      for (int i = 0; i < PIECE; ++i) result = combine(result, term(piece.at[i], id + i));
    }
    for (u32 id = pieces_end + threadIdx.x; id < end; id += THREADS) result = combine(result, term(logits[id], id));
    return across_block(result, combine);
  }

  template <class Amount> DEVICE u64 total(Amount amount, u32 lowest_rank, u32 first, u32 end) const {
    auto term = [&](ELEMENT logit, u32) { return rank_of(logit) >= lowest_rank ? u64(amount(logit)) : 0; };
    return fold(first, end, term, [](u64 a, u64 b) { return a + b; });
  }

  // The highest rank from which the amounts reach the goal. They do from `low`, and do not from `high`.
  template <class Amount> DEVICE u32 rank_that_reaches(u64 goal, Amount amount, u32 low, u32 high) const {
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (total(amount, middle, 0, size) >= goal ? low : high) = middle;
    }
    return low;
  }
};

// SplitMix64's step and finaliser.
DEVICE u64 mixed(u64 state) {
  state += 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

DEVICE int choose(const Row& row, const Options& options) {
  auto ranked = [](ELEMENT logit, u32 id) { return u64(rank_of(logit)) << 32 | ~id; };
  const u32 best = ~u32(row.fold(0, row.size, ranked, [](u64 a, u64 b) { return max(a, b); }));
  const float top = to_float(row.logits[best]);
  if (options.factor == 0.f || top - top != 0.f) return best;

  auto weight = [&](ELEMENT logit) { return exp2_of_negative((to_float(logit) - top) * options.factor) * 0x1p40f; };
  const u32 beyond = rank_of(row.logits[best]) + 1;
  u32 lowest = 1;
  if (options.top_k) lowest = row.rank_that_reaches(options.top_k, [](ELEMENT) { return 1; }, lowest, beyond);
  u64 whole = row.total(weight, lowest, 0, row.size);
  if (options.top_p) {
    lowest = row.rank_that_reaches(__umul64hi(whole, options.top_p) + 1, weight, lowest, beyond);
    whole = row.total(weight, lowest, 0, row.size);
  }

  // The token at which the running total passes a random number, by halving the range of ids.
  const u32 position = options.positions ? options.positions[i64(blockIdx.x) * options.position_stride] : 0;
  u64 left = __umul64hi(whole, mixed(mixed(options.seed) + (u64(blockIdx.x) << 32 | position)));
  u32 first = 0;
  for (u32 half = 1 << 31 - __clz(row.size); half >= PIECE; half /= 2) {
    const u64 passed = row.total(weight, lowest, first, min(first + half, row.size));
    if (passed <= left) left -= passed, first += half;
  }
  for (;; ++first) {
    const u64 own = rank_of(row.logits[first]) >= lowest ? u64(weight(row.logits[first])) : 0;
    if (own > left) return first;
    left -= own;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* ids, const ELEMENT* logits, u32 size, const Options options) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int id = choose({logits + i64(blockIdx.x) * size, size}, options);
  if (threadIdx.x == 0) ids[blockIdx.x] = id;
}
