// Some slices of a tile's rows in shared memory, for the kernels that share a query out by dimension.
#pragma once
#include "fp8kv/attention/tile_loader.cuh"
#include "ptx/pipeline.cuh"

namespace metrale::fp8kv {

// A block's SLICES slices, from `first` on. The slices of the codes are numbered first, and then the RoPE values'.
template <class Format, int SLICES> struct SliceRange {
  static constexpr int CODE_SLICES = Format::CODE_SLICES, ROPE_SLICES = Format::ROPE_SLICES;
  static_assert(4 % SLICES == 0 && (CODE_SLICES + ROPE_SLICES) % SLICES == 0, "its scales lie in one word");
  int first;

  DEVICE bool has_codes(int slice) const { return slice + ROPE_SLICES < SLICES || first + slice < CODE_SLICES; }

  // In a row of StoredSlices. A slice of codes takes four units, and one of RoPE values eight.
  DEVICE int first_unit(int slice) const {
    return 4 * slice + (ROPE_SLICES > 1 ? 4 * max(min(first + slice - CODE_SLICES, slice), 0) : 0);
  }
};

// As StoredTile, but its scales are decoded.
template <class Format, int SLICES, int PADDING> struct StoredSlices {
  using Range = SliceRange<Format, SLICES>;
  using Scale = Conditional<Format::IS_UE8M0, BF16, float>;  // BF16 holds a power of two
  using LaneScales = Vector<Scale, 8>;                       // of the rows 8n + 2t and 8n + 2t + 1, for one t
  static constexpr int MOST_ROPE_SLICES = Format::ROPE_SLICES < SLICES ? Format::ROPE_SLICES : SLICES;

  Vector<u32, 4> units[TILE_ROWS][4 * (SLICES + MOST_ROPE_SLICES) + PADDING];
  LaneScales scales[SLICES][4];
  u32 valid;  // a bit for each row

  DEVICE Scale& scale(int row, int slice) { return scales[slice][row / 2 % 4].at[row / 8 * 2 + row % 2]; }

  // For a warp, whose lanes have a row each.
  DEVICE void copy_rows(const Row<Format>& own, Range range) {
    constexpr int LANES = 4 * SLICES;
    const int unit = lane_id() % LANES;
    if (range.has_codes(0)) {
#pragma unroll(Format::IS_ALIGNED ? LANES : 1)
      for (int first = 0; first < TILE_ROWS; first += WARP / LANES) {
        const int row = first + lane_id() / LANES;
        const auto codes = in_lane<Format>(own.codes, row);
        if (range.has_codes(unit / 4)) copy_unit(&units[row][unit], codes, 2 * (4 * range.first + unit));
      }
    }
#pragma unroll
    for (int slice = SLICES - MOST_ROPE_SLICES; slice < SLICES; ++slice) {
      if (range.has_codes(slice)) continue;
      const int piece = lane_id() % 8, first_piece = 8 * (range.first + slice - Format::CODE_SLICES);
#pragma unroll(Format::IS_ALIGNED ? 8 : 1)
      for (int first = 0; first < TILE_ROWS; first += WARP / 8) {
        const int row = first + lane_id() / 8;
        copy_unit(&units[row][range.first_unit(slice) + piece], in_lane<Format>(own.rope, row), first_piece + piece);
      }
    }
  }

  // A missing row gets NaN scales, which makes NaN of its query's result.
  DEVICE void write_scales(u32 word, Place place, Range range) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const u32 stored = Format::IS_UE8M0 ? word >> (range.first + slice) % 4 * 8 & 0xFF : word;
      scale(lane_id(), slice) = round_to<Scale>(place.is_missing() ? NOT_A_NUMBER : decode_scale<Format>(stored));
    }
    const u32 bits = __ballot_sync(ALL_LANES, place.block != Place::NONE);
    if (lane_id() == 0) valid = bits;
  }
};

// One warp fills one stage of a pipeline, of TILES tiles, each time that its turn comes.
template <class Traits, class Stored, int TILES, int STAGES>
DEVICE void load_slices(Stored (&tiles)[TILES], FixedPipeline<STAGES>& pipeline, int stage, u32 turns,
                        const Task<Traits>& task, const RowLocator<Traits>& locator, typename Stored::Range range) {
  using Format = typename Traits::Format;
  Place next[TILES];
  locator.find(next, stage * TILES, lane_id());
#pragma unroll 1
  for (u32 turn = stage; turn < turns; turn += STAGES) {
    Place places[TILES];
    u32 scales[TILES];
    pipeline.producer_acquire(turn);
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      places[i] = next[i];
      const Row<Format> row = task.pool(turn * TILES + i).template row_or_zeros<Format>(places[i]);
      scales[i] = range.has_codes(0) ? load_scales(row.scales, Format::IS_UE8M0 ? range.first / 4 : 0) : 0;
      tiles[i].copy_rows(row, range);
    }
    if (turn + STAGES < turns) locator.find(next, (turn + STAGES) * TILES, lane_id());
#pragma unroll
    for (int i = 0; i < TILES; ++i) tiles[i].write_scales(scales[i], places[i], range);
    cp_async_wait_all();
    pipeline.full[stage].arrive();
  }
}

}  // namespace metrale::fp8kv
