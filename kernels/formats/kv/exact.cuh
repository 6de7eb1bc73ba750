// The exact tokens of a format with a ring. For attention they are one more tile, with the rows of a slot.
#pragma once
#include "formats/kv/plain.cuh"
#include "kv/ring.cuh"

namespace metrale::kv {

// Gathers them from the slot and from the new tokens. Rows that are not wanted become zeros.
template <class F> struct ExactLoader {
  const Slot<F> slot;
  const TmaDescriptor (&descriptors)[2];  // of all slots' rows, in boxes of a group and of eight
  const ExactRange wanted;
  const int shortest;  // of the lengths that the call needs
  const Held held = slot.held();

  DEVICE void prefetch(Side side) const {
    if (elect_one()) prefetch_range(slot.row(side, EXACT_PREFIX), EXACT_ROWS * F::WIDTH * sizeof(typename F::Element));
  }

  DEVICE bool is_served() const { return slot.serves(held, shortest); }

  // Starts the copies of 32 rows.
  template <int RUN, int HEIGHT> DEVICE void gather(SwizzledTile<HEIGHT, F::WIDTH>& tile, Side side, int first) const {
    const int row = first + lane_id();
    const auto* const own = wanted.contains(row) ? slot.tokens(side).at(wanted.position_of(row)) : nullptr;
#pragma unroll(RUN == IN_ORDER ? 4 : 1)
    for (int down = 0; down < WARP; down += 8) {
      const auto* const source = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, u64(own), down + lane_g()));
      if (first + down < HEIGHT) gather_row<RUN>(tile, first + down, source ? source : slot.of.view.exact_rows, source);
    }
  }

#if HOPPER
  // A box that is not wanted comes from outside the slot, as zeros.
  template <class Tile> DEVICE void load_from_slot(Tile& tile, Side side, Mbarrier& full, bool once) const {
    if (!elect_one()) return;
    full.expect_tx(sizeof(tile));
#pragma unroll
    for (int row = 0; row < EXACT_ROWS; row += GROUP_TOKENS) {
      const bool is_wanted =
          row == RING_TOKENS || wanted.contains(row) || wanted.first_row / GROUP_TOKENS == row / GROUP_TOKENS;
#pragma unroll
      for (int chunk = 0; chunk < Tile::CHUNKS; ++chunk)
        tma_load(shared_address(tile.chunks[chunk] + row * CHUNK_BYTES), descriptors[row == RING_TOKENS],
                 int3{chunk * CHUNK_BYTES / 2, is_wanted ? row : -GROUP_TOKENS, int(2 * slot.index + side)}, full,
                 once);
    }
  }
#endif

  template <int HEIGHT>
  DEVICE void load(SwizzledTile<HEIGHT, F::WIDTH>& tile, Side side, Mbarrier& full, bool once) const {
#if HOPPER
    if (uniform(slot.has_all()))
      return is_served() ? load_from_slot(tile, side, full, once) : fill_with_nan(&tile, sizeof(tile));
#endif
#pragma unroll 1
    for (int first = 0; first < HEIGHT; first += WARP) gather<IN_ORDER>(tile, side, first);
    if (F::Reader::USES_CP_ASYNC && is_served()) return;
    cp_async_wait_all();
    __syncwarp();
    if (!is_served()) fill_with_nan(&tile, sizeof(tile));
  }
};

template <class F> using ExactReader = PlainReader<F, ceil_div(EXACT_ROWS, 8) * 8>;

// A warp takes one row at a time.
template <class F>
DEVICE void dequantize_exact(const Sequence& of, const Decoded& to, Shard shard, Side side, int pair) {
  const Slot<F> slot = {of};
  const int length = of.request.length, quantized = groups_at(length) * GROUP_TOKENS;
  const bool is_held = slot.serves(slot.held(), length);
#pragma unroll 1
  for (int number = 2 * shard.index + pair; number < length - quantized; number += 2 * shard.count) {
    const int position = number < EXACT_PREFIX ? number : number + quantized;
    for (int column = lane_id(); column < to.columns; column += WARP) {
      const float value = to_float(slot.row(side, position)[column]);
      to.row(of, side, position)[column] = is_held && value == value ? value : NOT_A_NUMBER;
    }
  }
}

}  // namespace metrale::kv
