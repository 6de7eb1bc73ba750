// Brings tiles of keys and values to shared memory. Each side has two buffers, and each buffer a warp that fills it.
#pragma once
#include "turboquant/prompt/job.cuh"

constexpr int STAGES = 2;
using Tile = SwizzledTile<TILE_TOKENS, WIDTH>;
using RowBits = Vector<u32, 4>;

// A warp takes eight rows from `first_row` on. Four lanes share one, and call visit(number, address) for its 16-byte
// pieces in turn.
template <class Buffer, class Visit> DEVICE void for_own_pieces(Buffer& buffer, int first_row, Visit visit) {
  const u32 start = shared_address(&buffer) + first_row * CHUNK_BYTES;
#pragma unroll
  for (int first = 0; first < WIDTH / 8; first += 4)
    if (WIDTH % 32 == 0 || first + lane_t() < WIDTH / 8)
      visit(first + lane_t(),
            start + swizzled_offset(lane_g(), first % 8 + lane_t()) + first / 8 * sizeof(buffer.chunks[0]));
}

template <class Buffer> DEVICE void copy_row(Buffer& buffer, int first_row, const Half* source, bool exists) {
  for_own_pieces(buffer, first_row, [&](int piece, u32 address) {
    cp_async_16(address, reinterpret_cast<const u8*>(source + 8 * piece), 0, exists);
  });
}

// For a tile that the copy engine cannot bring, since it may reach the exact tokens or the end.
DEVICE void gather(Tile& tile, const Call& call, const Job& job, Side side, int first_entry) {
  const Half* const settled = call.settled.row(side, job.request, 0, job.head, call.cache.heads);
  const int fresh_from = job.is_causal ? job.span.before : job.span.length;
  const ExactRows exact(call.cache, call.chunk, side, job.request, job.head, fresh_from);
#pragma unroll 1
  for (int first = 0; first < TILE_TOKENS; first += WARP) {
    const int left = job.entries - first_entry - first, entry = min(first_entry + first + lane_id(), job.entries - 1);
    const bool is_exact = HAS_PAGES && entry >= job.settled;
    const Half* const found = is_exact ? exact.at(entry - job.repeats) : settled + u64(entry) * WIDTH;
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
DEVICE void disarm(Tile& values, const Job& job, int first_entry, RowBits& harmful) {
  using Piece = Vector<u32, 4>;
  if (lane_id() == 0) harmful = {};
  __syncwarp();
  const int end = min(job.entries - first_entry, TILE_TOKENS);
#pragma unroll 1
  for (int first = max(job.seen_by_all - first_entry, 0) / 8 * 8; first < end; first += 8) {
    u32 zeros[4] = {};
    for_own_pieces(values, first, [&](int, u32 address) {
      const Piece piece = in_shared<Piece>(address);
#pragma unroll
      for (int i = 0; i < 4; ++i) zeros[i] = fma_pairs<Half>(piece.at[i], 0, zeros[i]);
    });
    if (!(zeros[0] | zeros[1] | zeros[2] | zeros[3])) continue;
    for_own_pieces(values, first, [](int, u32 address) { in_shared<Piece>(address) = {}; });
    atomicOr(&harmful.at[first / WARP], 1u << first % WARP + lane_g());
  }
}

// Tiles are numbered through all of a block's jobs.
struct Tiles {
  Tile buffers[2][STAGES];
  RowBits harmful[STAGES];
  FixedPipeline<STAGES> turns[2];

  DEVICE const Tile& consumer_wait(Side side, u32 number) {
    turns[side].consumer_wait(number);
    return buffers[side][number % STAGES];
  }

  DEVICE void release(Side side, u32 number) {
    __syncwarp();
    if (elect_one()) turns[side].consumer_release(number);
  }

  DEVICE void fill(const Call& call, Side side, int stage) {
    Tile& buffer = buffers[side][stage];
    Mbarrier& filled = turns[side].full[stage];
#pragma unroll 1
    for (u32 round = 0, taken = 0;; ++round) {
      const Place place(call, round);
      if (!place.exists(call)) return;
      const Job job(call, place);
#pragma unroll 1
      for (int tile = (stage - taken) % STAGES; tile < job.tiles; tile += STAGES) {
        const int first = job.first_entry(tile);
        const int stream = call.cache.stream(job.request - call.settled.first_request, job.head);
        turns[side].producer_acquire(taken + tile);
        if (job.is_masked(tile)) {
          gather(buffer, call, job, side, first);
          if (side == VALUES) disarm(buffer, job, first, harmful[stage]);
          fence_proxy_async();
          __syncwarp();
          if (elect_one()) filled.arrive();
        } else if (elect_one()) {
          filled.arrive_expect_tx(sizeof(Tile));
#pragma unroll
          for (int chunk = 0; chunk < Tile::CHUNKS; ++chunk) {
            const int3 corner = {chunk * CHUNK_BYTES / 2, first, stream};
            tma_load(shared_address(buffer.chunks[chunk]), call.settled_maps[side], corner, filled);
          }
        }
      }
      taken += job.tiles;
    }
  }
};
