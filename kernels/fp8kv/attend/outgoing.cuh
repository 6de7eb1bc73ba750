// The end of either attention kernel. The SPLITS blocks of a cluster leave their teams' parts in shared memory, and
// each joins a share of them into results.
#pragma once
#include "ptx/cluster.cuh"
#include "fp8kv/attend/ending.cuh"
#include "fp8kv/attend/selection.cuh"

constexpr int PARTS = SPLITS * TEAMS;
constexpr int PART_LANES = PARTS > 16 ? 32 : PARTS > 8 ? 16 : PARTS > 4 ? 8 : PARTS > 2 ? 4 : PARTS;
constexpr int HEAD_QUADS = ceil_div(HEAD_DIMS, Partial::COLUMNS);
static_assert(PARTS <= WARP, "a lane weighs each part");

template <class Item> DEVICE Item read_in_split(const Item& own, int split) {
#if SPLITS > 1
  return load_from_rank(own, split);
#else
  return own;
#endif
}

// PADDING spreads a kernel's stores over the banks.
template <int PADDING> struct Outgoing {
  alignas(16) float sums[TEAMS][HEADS][HEAD_QUADS * Partial::COLUMNS + PADDING];
  SoftmaxState states[TEAMS][HEADS];
  float factors[HEADS][PARTS];

  // All the block's THREADS call this, once they have written their sums and states.
  template <int THREADS> DEVICE void deliver(const Job& job, const OwnEnding& ending, const Output& results) {
#if SPLITS > 1
    cluster_sync();
#else
    __syncthreads();
#endif
    const u32 quads = job.heads * HEAD_QUADS;
    const u32 first = quads * job.split / SPLITS, end = quads * (job.split + 1) / SPLITS;
    weigh_parts<THREADS>(job, ending, results, first, end);
    __syncthreads();
    OUTPUT* const outputs = static_cast<OUTPUT*>(results.outputs) + job.output_row(0) * HEAD_DIMS;
#pragma unroll(PARTS > 4 ? 1 : 4)
    for (u32 quad = first + threadIdx.x; quad < end; quad += THREADS) {
      const int head = quad / HEAD_QUADS, column = quad % HEAD_QUADS * Partial::COLUMNS;
      Partial::Sums whole = {};
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const auto& own = reinterpret_cast<const Partial::Sums&>(sums[part % TEAMS][head][column]);
        const Partial::Sums share = read_in_split(own, part / TEAMS);
#pragma unroll
        for (int i = 0; i < Partial::COLUMNS; ++i) whole.at[i] = fmaf(factors[head][part], share.at[i], whole.at[i]);
      }
      ending.turn_back(column, whole);
      store_columns<OUTPUT>(outputs, HEAD_DIMS, head, column, whole);
    }
#if SPLITS > 1
    cluster_arrive();  // no block may leave while another reads its memory
    cluster_wait();
#endif
  }

  // For each head that has some of these quads, PART_LANES lanes work out its parts' factors.
  template <int THREADS>
  DEVICE void weigh_parts(const Job& job, const OwnEnding& ending, const Output& results, u32 first, u32 end) {
    const int part = threadIdx.x % PART_LANES;
#pragma unroll 1
    for (u32 start = first / HEAD_QUADS; start * HEAD_QUADS < end; start += THREADS / PART_LANES) {
      const u32 head = start + threadIdx.x / PART_LANES;
      const bool exists = head * HEAD_QUADS < end && part < PARTS;
      const float sink = ending.sinks[head % HEADS];
      const SoftmaxState own = exists ? read_in_split(states[part % TEAMS][head], part / TEAMS) : SoftmaxState{EMPTY_MAX, 0.f};
      const float top = fmaxf(max_across<1, PART_LANES / 2>(own.max), sink), weight = weight_of(own.max, top);
      const SoftmaxState whole = {top, sum_across<1, PART_LANES / 2>(weight * own.sum) + weight_of(sink, top)};
      if (!exists) continue;
      factors[head][part] = weight * whole.inverse_sum();
      if (part == 0 && head * HEAD_QUADS >= first) results.write_lse(job.output_row(head), whole);
    }
  }
};
