// A tile of rows in shared memory, as they are stored, and its way there.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "fp8kv/attend/selection.cuh"

constexpr int SLICE = SCALE_GROUP, CODE_SLICES = ceil_div(CODE_DIMS, SLICE), ROPE_SLICES = ceil_div(ROPE_DIMS, SLICE);

// Sixteen neighbouring dimensions of a row: two pieces, or zeros where the row has ended.
template <class Piece> struct alignas(16) TwoPieces {
  Piece at[2];

  template <int COUNT> DEVICE void load(const Span<Piece, COUNT>& span, int first) {
    constexpr int PIECES = ceil_div(COUNT, PIECE);
    if constexpr (ALIGNED && COUNT % 64 == 0) {
      *this = reinterpret_cast<const TwoPieces*>(span.start)[first / 2];
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) at[i] = first + i < PIECES ? span.load(first + i) : Piece{};
    }
  }
};

// A unit is 16 bytes. Zeros fill the last slice of the codes and of the RoPE values.
struct Stored {
  static constexpr int CODE_UNITS = 4 * CODE_SLICES, ROPE_UNITS = 8 * ROPE_SLICES;
  static constexpr int SCALE_WORDS = UE8M0 ? ceil_div(CODE_SLICES, 4) : 1;
  Vector<u32, 4> units[TILE_ROWS][CODE_UNITS + ROPE_UNITS];
  u32 scales[TILE_ROWS][SCALE_WORDS];
  alignas(4) bool is_valid[TILE_ROWS];

  DEVICE float scale(int row, int slice) const {
    return decode_scale(UE8M0 ? reinterpret_cast<const u8*>(scales[row])[slice] : scales[row][0]);
  }
};

// Copies a unit, from this piece on. Unless the rows are ALIGNED, it is done at once.
template <class Piece, int COUNT> DEVICE void copy_unit(void* destination, const Span<Piece, COUNT>& span, int first) {
  if constexpr (ALIGNED) {
    const bool inside = COUNT % SLICE == 0 || first < ceil_div(COUNT, PIECE);
    cp_async_16<false>(shared_address(destination), span.start, first * sizeof(Piece), inside);
  } else {
#pragma unroll
    for (int i = 0; i < 16 / sizeof(Piece); ++i) static_cast<Piece*>(destination)[i] = span.load(first + i);
  }
}

// The same for a row's float, or for four of its UE8M0 bytes.
DEVICE void copy_scales(u32& destination, const Scales& scales, int word) {
  if constexpr (ALIGNED) {
    cp_async_4(shared_address(&destination), scales.start + 4 * word);
  } else {
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < (UE8M0 ? 4 : 1); ++i)
      bytes |= scales.load(min((4 * word + i) * SCALE_GROUP, CODE_DIMS - 1) / PIECE) << 8 * i;
    destination = bytes;
  }
}

// Never written. A missing row is read with these scales, which makes NaN of its query's result.
__device__ u32 nan_scales[4] = {~0u, ~0u, ~0u, ~0u};
static_assert(Stored::SCALE_WORDS <= 4, "a row has more scales");

// WARPS warps share a tile by whole rows. LANES neighbouring lanes look after a row, and find it for as many tiles.
template <int WARPS> class Fetcher {
  static constexpr int ROWS = ceil_div(TILE_ROWS, WARPS), LANES = WARP / ROWS;
  const int first_row, own = min(lane_id() / LANES, ROWS - 1), part = lane_id() - own * LANES;
  Place found;

 public:
  DEVICE Fetcher(int warp) : first_row(warp * ROWS) {}

  // For each tile in turn, before `fetch`.
  DEVICE void find(const Locator& locator, u32 tile) {
    if (tile % LANES == 0) found = locator.find(tile + part, first_row + own);
  }

  DEVICE void fetch(Stored& stored, const Job& job, u32 tile) const {
    const int finder = own * LANES + tile % LANES, number = first_row + own;
    const Place place = {__shfl_sync(ALL_LANES, found.block, finder), __shfl_sync(ALL_LANES, found.entry, finder)};
    Row row = job.selection(tile).pool.row_or_zeros(place);
    if (place.is_missing()) row.scales.start = reinterpret_cast<u8*>(nan_scales);
    Span<CodePiece, CODE_DIMS> codes[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) codes[i] = in_lane(row.codes, i * LANES);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      if (TILE_ROWS % WARPS == 0 || first_row + i < TILE_ROWS)
        for_share<Stored::CODE_UNITS, WARP>(lane_id(), [&](int unit) {
          copy_unit(&stored.units[first_row + i][unit], codes[i], 2 * unit);
        });
    if (TILE_ROWS % WARPS && (number >= TILE_ROWS || part >= LANES)) return;
    for_share<Stored::ROPE_UNITS, LANES>(part, [&](int unit) {
      copy_unit(&stored.units[number][Stored::CODE_UNITS + unit], row.rope, unit);
    });
    for_share<Stored::SCALE_WORDS, LANES>(part, [&](int word) {
      copy_scales(stored.scales[number][word], row.scales, word);
    });
    if (part == 0) stored.is_valid[number] = place.block != Place::NONE;
  }

 private:
  template <int COUNT, int SHARERS, class Use> static DEVICE void for_share(int sharer, Use use) {
#pragma unroll
    for (int first = 0; first < COUNT; first += SHARERS)
      if (first + sharer < COUNT) use(first + sharer);
  }
};
