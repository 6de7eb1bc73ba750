// Brings tiles of keys and values to shared memory. Each side has two stages, and each stage a warp that fills it. The
// TMA brings the tiles that all of a work item's queries see, and that warp gathers the others.
// On an H100 these loads add no time.
#pragma once
#include "attention/prefill/work.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::attention::prefill {

constexpr int STAGES = 2;
template <class C> using Tile = SwizzledTile<C::TILE_TOKENS, C::WIDTH>;
using RowBits = Vector<u32, 4>;

// A warp takes eight rows from `first_row` on. Four lanes share one, and call visit(number, address) for its 16-byte
// pieces in turn.
template <int HEIGHT, int WIDTH, class Visit>
DEVICE void for_own_pieces(SwizzledTile<HEIGHT, WIDTH>& buffer, int first_row, Visit visit) {
  const u32 start = shared_address(&buffer) + first_row * CHUNK_BYTES;
#pragma unroll
  for (int first = 0; first < WIDTH / 8; first += 4)
    if (WIDTH % 32 == 0 || first + lane_t() < WIDTH / 8)
      visit(first + lane_t(),
            start + swizzled_offset(lane_g(), first % 8 + lane_t()) + first / 8 * sizeof(buffer.chunks[0]));
}

template <class Buffer, class Half>
DEVICE void copy_row(Buffer& buffer, int first_row, const Half* source, bool exists) {
  for_own_pieces(buffer, first_row, [&](int piece, u32 address) {
    cp_async_16(address, reinterpret_cast<const u8*>(source + 8 * piece), 0, exists);
  });
}

// For a tile that the TMA cannot bring, since it may reach the exact tokens or the end.
template <class C>
DEVICE void gather(Tile<C>& tile, const PrefillParams<C>& params, const Work<C>& work, kv::Side side, int first_entry) {
  using Half = typename C::Element;
  const Inputs& in = params.inputs;
  const Half* const dense = params.dense.row(side, work.request, 0, work.head, in.view.heads);
  const auto exact = in.exact_rows<typename C::Format>(side, work.request, work.head, work.mask.first_new(work.span));
#pragma unroll 1
  for (int first = 0; first < C::TILE_TOKENS; first += WARP) {
    const int left = work.entries - first_entry - first;
    const int entry = min(first_entry + first + lane_id(), work.entries - 1);
    const bool is_exact = C::HAS_RING && entry >= work.dense;
    const Half* const found = is_exact ? exact.at(entry - work.repeats) : dense + u64(entry) * C::WIDTH;
#pragma unroll
    for (int row = 0; row < WARP; row += 8) {
      const u64 source = __shfl_sync(ALL_LANES, u64(found), row + lane_g());
      copy_row(tile, first + row, reinterpret_cast<const Half*>(source), row + lane_g() < left);
    }
  }
  cp_async_wait_all();
}

// A weight of zero does not hide a NaN or an infinity. So such values become zeros, unless every query sees them, and
// their rows are noted.
template <class C>
DEVICE void zero_non_finite(Tile<C>& values, const Work<C>& work, int first_entry, RowBits& non_finite) {
  using Piece = Vector<u32, 4>;
  if (lane_id() == 0) non_finite = {};
  __syncwarp();
  const int end = min(work.entries - first_entry, C::TILE_TOKENS);
#pragma unroll 1
  for (int first = max(work.unmasked - first_entry, 0) / 8 * 8; first < end; first += 8) {
    u32 zeros[4] = {};
    for_own_pieces(values, first, [&](int, u32 address) {
      const Piece piece = in_shared<Piece>(address);
#pragma unroll
      for (int i = 0; i < 4; ++i) zeros[i] = fma_pairs<typename C::Element>(piece.at[i], 0, zeros[i]);
    });
    if (!(zeros[0] | zeros[1] | zeros[2] | zeros[3])) continue;
    for_own_pieces(values, first, [](int, u32 address) { in_shared<Piece>(address) = {}; });
    atomicOr(&non_finite.at[first / WARP], 1u << first % WARP + lane_g());
  }
}

#if HOPPER
// Tiles are numbered through all of a block's work items.
template <class C> struct Tiles {
  Tile<C> buffers[2][STAGES];
  RowBits non_finite[STAGES];
  FixedPipeline<STAGES> pipelines[2];

  DEVICE const Tile<C>& consumer_wait(kv::Side side, u32 number) {
    pipelines[side].consumer_wait(number);
    return buffers[side][number % STAGES];
  }

  DEVICE void release(kv::Side side, u32 number) {
    __syncwarp();
    if (elect_one()) pipelines[side].consumer_release(number);
  }

  DEVICE void produce(const PrefillParams<C>& params, TileScheduler scheduler, kv::Side side, int stage) {
    Tile<C>& buffer = buffers[side][stage];
    Mbarrier& full = pipelines[side].full[stage];
#pragma unroll 1
    for (u32 wave = 0, taken = 0;; ++wave) {
      const Coordinates<C> item = scheduler.item(params, wave);
      if (!item.exists(params)) return;
      const Work<C> work(params, item);
#pragma unroll 1
      for (int tile = (stage - taken) % STAGES; tile < work.tiles; tile += STAGES) {
        const int first = work.first_entry(tile);
        const int plane = params.inputs.view.head_index(work.request - params.dense.first_request, work.head);
        pipelines[side].producer_acquire(taken + tile);
        if (work.is_masked(tile)) {
          gather(buffer, params, work, side, first);
          if (side == kv::VALUES) zero_non_finite(buffer, work, first, non_finite[stage]);
          fence_proxy_async();
          __syncwarp();
          if (elect_one()) full.arrive();
        } else if (elect_one()) {
          full.arrive_expect_tx(sizeof(Tile<C>));
#pragma unroll
          for (int chunk = 0; chunk < Tile<C>::CHUNKS; ++chunk) {
            const int3 corner = {chunk * CHUNK_BYTES / 2, first, plane};
            tma_load(shared_address(buffer.chunks[chunk]), params.descriptors[side], corner, full);
          }
        }
      }
      taken += work.tiles;
    }
  }
};
#endif

}  // namespace metrale::attention::prefill
