// The end of either attention kernel. A cluster's blocks leave their splits' partials in shared memory, and each block
// merges a share of them into the output, of Traits::Element.
//
// Through global memory, the partials of 64 heads take 2 to 7 us longer to merge on an H100. Even so they take 2 to 4,
// since an SM reads its cluster's memory at about 30 bytes a nanosecond. So the smallest batches use 16 heads a block.
#pragma once
#include "fp8kv/attention/epilogue.cuh"
#include "ptx/cluster.cuh"

namespace metrale::fp8kv {

using attention::Partial, attention::SoftmaxState, attention::weight_of;

// In shared memory. PADDING spreads a kernel's stores over the banks.
template <class Traits, int PADDING> struct ClusterPartials {
  using Element = typename Traits::Element;
  static constexpr int HEADS = Traits::HEADS, HEAD_DIMS = Traits::Format::HEAD_DIMS;
  static constexpr int BLOCKS = Traits::CLUSTER_SPLITS, BLOCK_SPLITS = Traits::BLOCK_SPLITS;
  static constexpr int SPLITS = BLOCKS * BLOCK_SPLITS;
  static constexpr int SPLIT_LANES = SPLITS > 16 ? 32 : SPLITS > 8 ? 16 : SPLITS > 4 ? 8 : SPLITS > 2 ? 4 : SPLITS;
  static constexpr int HEAD_VECTORS = ceil_div(HEAD_DIMS, Partial::COLUMNS);
  static_assert(SPLITS <= WARP, "a lane weighs each split");

  alignas(16) float sums[BLOCK_SPLITS][HEADS][HEAD_VECTORS * Partial::COLUMNS + PADDING];
  SoftmaxState states[BLOCK_SPLITS][HEADS];
  float factors[HEADS][SPLITS];

  template <class Item> static DEVICE Item read_from(const Item& own, int rank) {
#if HOPPER
    if constexpr (BLOCKS > 1) return load_from_rank(own, rank);
#endif
    return own;
  }

  // All the block's THREADS call this, once they have written their sums and states.
  template <int THREADS> DEVICE void merge_and_store(const Task<Traits>& task, const Epilogue<Traits>& epilogue) {
    if constexpr (BLOCKS == 1) __syncthreads();
#if HOPPER
    else cluster_sync();
#endif
    const u32 vectors = task.heads * HEAD_VECTORS;
    const u32 first = vectors * task.rank / BLOCKS, end = vectors * (task.rank + 1) / BLOCKS;
    weigh_splits<THREADS>(task, epilogue, first, end);
    __syncthreads();
    Element* const outputs = static_cast<Element*>(task.params.output.outputs) + task.output_row(0) * HEAD_DIMS;
#pragma unroll(SPLITS > 4 ? 1 : 4)
    for (u32 vector = first + threadIdx.x; vector < end; vector += THREADS) {
      const int head = vector / HEAD_VECTORS, column = vector % HEAD_VECTORS * Partial::COLUMNS;
      Partial::Sums whole = {};
#pragma unroll
      for (int split = 0; split < SPLITS; ++split) {
        const auto& own = reinterpret_cast<const Partial::Sums&>(sums[split % BLOCK_SPLITS][head][column]);
        const Partial::Sums share = read_from(own, split / BLOCK_SPLITS);
#pragma unroll
        for (int i = 0; i < Partial::COLUMNS; ++i) whole.at[i] = fmaf(factors[head][split], share.at[i], whole.at[i]);
      }
      epilogue.apply_inverse_rope(column, whole);
      attention::store_columns<Element>(outputs, HEAD_DIMS, head, column, whole);
    }
#if HOPPER
    if constexpr (BLOCKS > 1) cluster_arrive(), cluster_wait();  // no block may leave while another reads its memory
#endif
  }

  // For each head that has some of these vectors, SPLIT_LANES lanes work out its splits' factors.
  template <int THREADS>
  DEVICE void weigh_splits(const Task<Traits>& task, const Epilogue<Traits>& epilogue, u32 first, u32 end) {
    const int split = threadIdx.x % SPLIT_LANES;
#pragma unroll 1
    for (u32 start = first / HEAD_VECTORS; start * HEAD_VECTORS < end; start += THREADS / SPLIT_LANES) {
      const u32 head = start + threadIdx.x / SPLIT_LANES;
      const bool exists = head * HEAD_VECTORS < end && split < SPLITS;
      const float sink = epilogue.sinks[head % HEADS];
      const SoftmaxState own =
          exists ? read_from(states[split % BLOCK_SPLITS][head], split / BLOCK_SPLITS) : SoftmaxState::empty();
      const float max = fmaxf(max_across<1, SPLIT_LANES / 2>(own.max), sink), weight = weight_of(own.max, max);
      const SoftmaxState whole = {max, sum_across<1, SPLIT_LANES / 2>(weight * own.sum) + weight_of(sink, max)};
      if (!exists) continue;
      factors[head][split] = weight * whole.inverse_sum();
      if (split == 0 && head * HEAD_VECTORS >= first) task.params.output.write_lse(task.output_row(head), whole);
    }
  }
};

}  // namespace metrale::fp8kv
