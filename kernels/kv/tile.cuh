// How one warp brings a tile of a sequence's tokens from the pool's blocks to shared memory. The TMA's copies count on
// a barrier. The caller then arrives at it, for any by cp.async too.
#pragma once
#include "attention/order.cuh"
#include "kv/rows.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::kv {

using attention::TILE_TOKENS;

// All ones are NaN in every float type.
DEVICE void fill_with_nan(void* start, int bytes) {
#pragma unroll 1
  for (int piece = lane_id(); piece < bytes / 16; piece += WARP)
    static_cast<uint4*>(start)[piece] = {~0u, ~0u, ~0u, ~0u};
#if HOPPER
  fence_proxy_async();
#endif
}

template <class Tile> DEVICE void fill_rows_with_nan(Tile& tile, int first_row, int rows) {
  for (auto& chunk : tile.chunks) fill_with_nan(chunk + first_row * CHUNK_BYTES, rows * CHUNK_BYTES);
}

// The places of a tile's boxes, its runs of BOX tokens. No box lies in two blocks. Each lane looks after some.
// A single box is the whole warp's, which takes a third of the instructions.
template <int BOX, int TOKENS = TILE_TOKENS> struct Boxes {
  static constexpr int COUNT = TOKENS / BOX, ROUNDS = ceil_div(COUNT, WARP);
  Lookup lookups[ROUNDS];
  const int& blocks;

  DEVICE Boxes(const Sequence& of, int first, Range wanted) : blocks(of.view.blocks) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      if (const int box = COUNT == 1 ? 0 : round * WARP + lane_id();
          box < COUNT && wanted.overlaps(first + box * BOX, BOX))
        lookups[round] = of.look_up(first + box * BOX);
  }

  DEVICE Place place() const { return lookups[0].place(blocks); }

  // The lane that has a box calls use(its first token in the tile, its place).
  template <class Use> DEVICE void for_own(Use use) const {
    if (COUNT == 1 && place().block >= 0 && elect_one()) use(0, place());
#pragma unroll
    for (int round = 0; COUNT > 1 && round < ROUNDS; ++round)
      if (const Place at = lookups[round].place(blocks); at.block >= 0) use((round * WARP + lane_id()) * BOX, at);
  }

  // The whole warp calls it, for each box that is found or else for each that is missing.
  template <bool FOUND, class Use> DEVICE void for_each(Use use) const {
    if (COUNT == 1 && (FOUND ? place().block >= 0 : place().block == Place::MISSING)) use(0, place());
#pragma unroll
    for (int round = 0; COUNT > 1 && round < ROUNDS; ++round) {
      const Place at = lookups[round].place(blocks);
#pragma unroll 1
      for (u32 left = __ballot_sync(ALL_LANES, FOUND ? at.block >= 0 : at.block == Place::MISSING); left;
           left &= left - 1)
        use((round * WARP + __ffs(left) - 1) * BOX, at.of_lane(__ffs(left) - 1));
    }
  }

#if HOPPER
  DEVICE void expect(Mbarrier& full, u32 box_bytes) const {
    if (COUNT == 1) return for_own([&](int, Place) { full.expect_tx(box_bytes); });
    int found = 0;
#pragma unroll
    for (const Lookup& each : lookups) found += __popc(__ballot_sync(ALL_LANES, each.place(blocks).block >= 0));
    if (elect_one()) full.expect_tx(found * box_bytes);
    __syncwarp();
  }
#endif

  // For boxes that are BYTES in a row at source_of(place), and go one after another.
  template <int BYTES, class SourceOf>
  DEVICE void load(void* start, SourceOf source_of, Mbarrier& full, bool once) const {
    const auto target_of = [&](int token) { return static_cast<u8*>(start) + token / BOX * BYTES; };
#if HOPPER
    expect(full, BYTES);
    for_own(
        [&](int token, Place at) { bulk_load(shared_address(target_of(token)), source_of(at), BYTES, full, once); });
#else
    for_each<true>([&](int token, Place at) {
      for (int byte = 16 * lane_id(); byte < BYTES; byte += 16 * WARP)
        cp_async_16(shared_address(target_of(token) + byte), reinterpret_cast<const u8*>(source_of(at)), byte, true);
    });
#endif
    for_each<false>([&](int token, Place) { fill_with_nan(target_of(token), BYTES); });
  }
};

// Each token of a side is a row of F::COLUMNS items, of the type F::Stored. A tile takes some chunks of the rows, and
// has zeros past their end. It keeps its earlier rows where no token is wanted.
template <class F, int TOKENS = TILE_TOKENS> struct RowLoader {
  static constexpr int BOX = F::BOX_TOKENS, ITEM_BYTES = sizeof(typename F::Stored),
                       CHUNK_ITEMS = CHUNK_BYTES / ITEM_BYTES;
  static constexpr int CHUNKS = ceil_div(F::WIDTH, CHUNK_ITEMS);
  const Sequence& of;
  const TmaDescriptor (&descriptors)[2];
  const Boxes<BOX, TOKENS> boxes;

  DEVICE RowLoader(const Sequence& of, const TmaDescriptor (&descriptors)[2], int first, Range wanted)
      : of(of), descriptors(descriptors), boxes(of, first, wanted) {}

  DEVICE int4 corner(int chunk, Place at) const { return {chunk * CHUNK_ITEMS, at.offset, of.head, at.block}; }

  DEVICE void prefetch(Side side) const {
#if HOPPER
    boxes.for_own([&](int, Place at) {
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) tma_prefetch(descriptors[side], corner(i, at));
    });
#endif
  }

  template <class Tile>
  DEVICE void load(Tile& tile, Side side, Mbarrier& full, bool once, int first_row = 0, int first_chunk = 0) const {
#if HOPPER
    boxes.expect(full, Tile::CHUNKS * BOX * CHUNK_BYTES);
    boxes.for_own([&](int token, Place at) {
#pragma unroll
      for (int chunk = 0; chunk < Tile::CHUNKS; ++chunk)
        tma_load(shared_address(tile.chunks[chunk] + (first_row + token) * CHUNK_BYTES), descriptors[side],
                 corner(first_chunk + chunk, at), full, once);
    });
#else
    constexpr int PIECES = F::WIDTH * ITEM_BYTES / 16;
    boxes.template for_each<true>([&](int token, Place at) {
      const u8* const rows = of.view.at(side, at, of.head);
#pragma unroll 4
      for (int i = lane_id(); i < BOX * PIECES; i += WARP)
        cp_async_16(shared_address(&tile.piece(token + i / PIECES, i % PIECES / 8, i % PIECES % 8)),
                    rows + i / PIECES * of.view.token_bytes, i % PIECES * 16,
                    i % PIECES * 16 < F::COLUMNS * ITEM_BYTES);
    });
#endif
    boxes.template for_each<false>([&](int token, Place) { fill_rows_with_nan(tile, first_row + token, BOX); });
  }
};

// A warp takes eight rows from `first_row` on. Four lanes share one, and call visit(number, address) for its 16-byte
// pieces in turn.
template <int HEIGHT, int WIDTH, class Visit>
DEVICE void for_own_pieces(SwizzledTile<HEIGHT, WIDTH>& tile, int first_row, Visit visit) {
  const u32 start = shared_address(&tile) + first_row * CHUNK_BYTES, lane = lane_id_again(), g = lane / 4, t = lane % 4;
#pragma unroll
  for (int first = 0; first < WIDTH / 8; first += 4)
    if (WIDTH % 32 == 0 || first + t < WIDTH / 8)
      visit(first + t, start + swizzled_offset(g, first % 8 + t) + first / 8 * sizeof(tile.chunks[0]));
}

// Those lanes copy their row from anywhere, or make it zeros. Its slices are those of runs of RUN dimensions.
template <int RUN, int HEIGHT, int WIDTH>
DEVICE void gather_row(SwizzledTile<HEIGHT, WIDTH>& tile, int first_row, const void* source, bool exists) {
  const u8* const bytes = static_cast<const u8*>(source);
  if constexpr (RUN == IN_ORDER) {
    for_own_pieces(tile, first_row,
                   [&](int piece, u32 address) { cp_async_16(address, bytes + 16 * piece, 0, exists); });
  } else {
#pragma unroll
    for (int piece = 0; piece < WIDTH / 8; ++piece)
      cp_async<4>(shared_address(&tile.piece(first_row + lane_g(), piece / 8, piece % 8)) + 4 * lane_t(),
                  bytes + 2 * (dimension_of<RUN>(piece / 2, piece % 2 * 8) + RUN * lane_t()), exists);
  }
}

}  // namespace metrale::kv
