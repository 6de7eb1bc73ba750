// A tile of rows in shared memory, as they are stored, and its way there.
#pragma once
#include "fp8kv/attention/task.cuh"
#include "ptx/cp_async.cuh"

namespace metrale::fp8kv {

template <class Piece> struct alignas(16) TwoPieces { Piece at[2]; };

// A unit is 16 bytes. Zeros fill the last slice of the codes and of the RoPE values.
// PADDING units after each row spread a kernel's loads over the banks.
template <class Format, int PADDING = 0> struct StoredTile {
  static constexpr int CODE_UNITS = 4 * Format::CODE_SLICES, ROPE_UNITS = 8 * Format::ROPE_SLICES;
  static constexpr int SCALE_WORDS = Format::IS_UE8M0 ? ceil_div(Format::CODE_SLICES, 4) : 1;
  Vector<u32, 4> units[TILE_ROWS][CODE_UNITS + ROPE_UNITS + PADDING];
  u32 scales[TILE_ROWS][SCALE_WORDS];
  alignas(4) bool is_valid[TILE_ROWS];

  DEVICE float scale(int row, int slice) const {
    return decode_scale<Format>(Format::IS_UE8M0 ? reinterpret_cast<const u8*>(scales[row])[slice] : scales[row][0]);
  }
};

// Copies a unit, from this piece on. Unless the rows are aligned, it is done at once.
template <class Piece, int COUNT, bool IS_ALIGNED>
DEVICE void copy_unit(void* destination, const Span<Piece, COUNT, IS_ALIGNED>& span, int first) {
  if constexpr (IS_ALIGNED) {
    const bool inside = COUNT % SLICE == 0 || first < ceil_div(COUNT, PIECE);
    cp_async_16<false>(shared_address(destination), span.start, first * sizeof(Piece), inside);
  } else {
#pragma unroll
    for (int i = 0; i < 16 / sizeof(Piece); ++i) static_cast<Piece*>(destination)[i] = span.load(first + i);
  }
}

// A row's float, or four of its UE8M0 bytes.
template <class Format> DEVICE u32 load_scales(const Scales<Format>& scales, int word) {
  if constexpr (Format::IS_ALIGNED) return reinterpret_cast<const u32*>(scales.start)[word];
  u32 bytes = 0;
#pragma unroll
  for (int i = 0; i < (Format::IS_UE8M0 ? 4 : 1); ++i)
    bytes |= scales.load(min((4 * word + i) * SLICE, Format::CODE_DIMS - 1) / PIECE) << 8 * i;
  return bytes;
}

template <class Format> DEVICE void copy_scales(u32& destination, const Scales<Format>& scales, int word) {
  if constexpr (Format::IS_ALIGNED) cp_async<4>(shared_address(&destination), scales.start + 4 * word);
  else destination = load_scales(scales, word);
}

// Never written. A missing row is read with these scales, which makes NaN of its query's result.
__device__ u32 nan_scales[4] = {~0u, ~0u, ~0u, ~0u};

// WARPS warps share a tile by whole rows. LANES neighbouring lanes look after a row, and find it for as many tiles.
// Random rows arrive at about 2.4 TB/s on an H100, and more slowly if they are prefetched.
template <class Traits, int WARPS> class TileLoader {
  using Format = typename Traits::Format;
  using Stored = StoredTile<Format>;
  static_assert(Stored::SCALE_WORDS * 4 <= sizeof(nan_scales), "a row has more scales");
  static constexpr int ROWS = TILE_ROWS / WARPS, LANES = WARP / ROWS;
  const int first_row, own = lane_id() / LANES, part = lane_id() % LANES;
  const u32 first_tile, stride;
  Place found[1];

 public:
  DEVICE TileLoader(int warp, u32 first_tile = 0, u32 stride = 1)
      : first_row(warp * ROWS), first_tile(first_tile), stride(stride) {}

  DEVICE u32 tile(u32 turn) const { return first_tile + turn * stride; }

  // For each turn in order, before `load`.
  DEVICE void find(const RowLocator<Traits>& locator, u32 turn) {
    if (turn % LANES == 0) locator.find(found, tile(turn + part), first_row + own);
  }

  template <int PADDING>
  DEVICE void load(StoredTile<Format, PADDING>& stored, const Task<Traits>& task, u32 turn) const {
    const int finder = own * LANES + turn % LANES, number = first_row + own;
    const Place place = {__shfl_sync(ALL_LANES, found->block, finder), __shfl_sync(ALL_LANES, found->entry, finder)};
    Row<Format> row = task.pool(tile(turn)).template row_or_zeros<Format>(place);
    if (place.is_missing()) row.scales.start = reinterpret_cast<u8*>(nan_scales);
    decltype(row.codes) codes[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) codes[i] = in_lane<Format>(row.codes, i * LANES);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      for_share<Stored::CODE_UNITS, WARP>(lane_id(), [&](int unit) {
        copy_unit(&stored.units[first_row + i][unit], codes[i], 2 * unit);
      });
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

}  // namespace metrale::fp8kv
