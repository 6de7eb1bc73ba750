// Fills the prefill kernel's workspace of expanded tiles (expanded.cuh) from a pool of Traits::Format (Hopper only).
//
// Traits: Format, the SLOT_BYTES that the host counts, and SHARED_BYTES.
// Grid: x is the keys and then the values of each tile of the workspace, and y the head. A warp takes 32 tokens.
// Barriers: an mbarrier for the stored bytes, and __syncthreads before and after they are expanded.
#pragma once
#include "attention/prefill/expanded.cuh"
#include "formats/kv/format.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention::prefill {

struct ExpandParams {
  Descriptors descriptors;
  Inputs inputs;
  ExpandedTiles expanded;
  int gqa_ratio;
};

#if HOPPER
template <class Traits> __global__ void expand_tiles(const __grid_constant__ ExpandParams params) {
  using F = typename Traits::Format;
  using Expander = typename F::Expander;
  constexpr int THREADS = kv::TILE_WARPS * WARP;
  struct Shared {
    typename Expander::Slot slot;
    typename Expander::Stored stored[kv::TILE_WARPS];
    typename F::Reader::Shared tables;
    Mbarrier landed;
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");
  static_assert(sizeof(typename Expander::Slot) <= Traits::SLOT_BYTES, "the workspace is too small");
  Shared& shared = dynamic_shared<Shared>();
  const Inputs& in = params.inputs;
  pdl_launch_dependents();
  if (threadIdx.x == 0) shared.landed.init(THREADS), fence_mbarrier_init();
  __syncthreads();
  pdl_wait();

  const auto start_of = [&](int number) { return params.expanded.room_of(in.batch.start_of(number)); };
  const int number = in.batch.last_within(blockIdx.x / 2, start_of), index = blockIdx.x / 2 - start_of(number);
  const kv::Sequence sequence = {in.view, in.batch, in.fresh, in.request(number), int(blockIdx.y)};
  const Range tiles = params.expanded.of<F>(in, sequence.request, params.gqa_ratio);
  if (!uniform(tiles.contains(tiles.begin + index))) return;
  const kv::Side side = kv::Side(blockIdx.x % 2);
  const int rank = warp_id(), first = (tiles.begin + index) * TILE_TOKENS + rank * kv::WARP_TOKENS;
  typename Expander::Loader(sequence, params.descriptors.sides, first, {first, first + kv::WARP_TOKENS})
      .load(shared.stored[rank], side, shared.landed);
  shared.tables.fill(threadIdx.x, THREADS);
  shared.landed.arrive();
  shared.landed.wait(0);
  Expander::expand(shared.slot, shared.stored[rank], shared.tables, rank, side, sequence, in.factor);
  __syncthreads();
  uint4* const target = reinterpret_cast<uint4*>(&params.expanded.at<F>(sequence, index, side));
#pragma unroll 4
  for (int piece = threadIdx.x; piece < sizeof(shared.slot) / 16; piece += THREADS)
    target[piece] = reinterpret_cast<const uint4*>(&shared.slot)[piece];
}
#endif

}  // namespace metrale::attention::prefill
