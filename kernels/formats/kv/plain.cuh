// The plain KV format, whose tokens are 16-bit rows of Traits::COLUMNS.
#pragma once
#include "formats/kv/expander.cuh"

namespace metrale::kv {

template <class F> struct PlainEncoder {
  using Shared = NoTables;

  static DEVICE void append(const Sequence& of, Shard shard, const Shared&) {
    constexpr int PIECES = F::COLUMNS / 8;
    const Request& request = of.request;
#pragma unroll 4
    for (i64 piece = shard.index * CODEC_THREADS + threadIdx.x; piece < i64(request.count) * PIECES;
         piece += shard.count * CODEC_THREADS) {
      const int position = request.before() + piece / PIECES, own = piece % PIECES;
      const Place place = of.find(position);
      uint4 both[2];
#pragma unroll
      for (int side = KEYS; side <= VALUES; ++side)
        both[side] = __ldcg(reinterpret_cast<const uint4*>(of.new_row<F>(Side(side), position)) + own);
#pragma unroll
      for (int side = KEYS; side <= VALUES; ++side)
        if (place.block >= 0) reinterpret_cast<uint4*>(of.view.at(Side(side), place, of.head))[own] = both[side];
    }
  }
};

// A warp takes one row at a time, whose items F::value_at(sequence, side, place, column) decodes.
template <class F> struct RowDecoder {
  using Shared = NoTables;

  static DEVICE void dequantize(const Sequence& of, const Decoded& to, Shard shard, Side side, int pair, NoTables) {
#pragma unroll 1
    for (int position = 2 * shard.index + pair; position < of.request.length; position += 2 * shard.count) {
      const Place place = of.find(position);
      for (int column = lane_id(); column < to.columns; column += WARP) {
        const float value = place.block < 0 ? NOT_A_NUMBER : F::value_at(of, side, place, column);
        to.row(of, side, position)[column] = value == value ? value : NOT_A_NUMBER;
      }
    }
  }
};

// Reads 16-bit rows. A tile of fewer than TILE_TOKENS repeats its last eight, which no query sees.
template <class F, int HEIGHT = TILE_TOKENS> struct PlainReader : ReaderDefaults<F> {
  using Key = typename F::Element;
  using Value = Key;
  using Stage = SwizzledTile<HEIGHT, F::WIDTH>;
  using Loader = RowLoader<F>;
  static constexpr int OWN_SLICES = ReaderDefaults<F>::OWN_SLICES;
  const int rank;

  template <class Shared> DEVICE PlainReader(const Shared&, const Sequence&, int rank) : rank(rank) {}

  static DEVICE u32 address(const Stage& stage, int eight_rows, u32 piece) {
    const int first_row = HEIGHT == TILE_TOKENS ? 8 * eight_rows : min(8 * eight_rows, HEIGHT - 8);
    return shared_address(stage.chunks[piece / 8]) + first_row * CHUNK_BYTES +
           swizzled_offset(lane_id() % 8, piece % 8);
  }

  DEVICE void load_keys(Operands (&a)[2], const Stage& stage, int pair, int) const {
#pragma unroll
    for (int i = 0; i < 2 * WARP_STEPS; ++i)
      if (const int slice = 2 * pair + i / 2; slice < F::SLICES)
        ldmatrix_x4(a[i / 2][i % 2],
                    address(stage, 4 * rank + 2 * (i % 2) + lane_id() / 8 % 2, 2 * slice + lane_id() / 16));
  }

  DEVICE void load_values(Operands (&a)[OWN_SLICES], const Stage& stage, int quarter) const {
#pragma unroll
    for (int i = 0; i < OWN_SLICES * WARP_STEPS; ++i) {
      const int slice = min(rank * OWN_SLICES + i / 2, F::SLICES - 1);
      ldmatrix_x4_trans(a[i / 2][i % 2],
                        address(stage, 4 * quarter + 2 * (i % 2) + lane_id() / 16, 2 * slice + lane_id() / 8 % 2));
    }
  }
};

// What the formats without a ring share.
template <class Traits> struct FormatDefaults : RowShape<Traits> {
  static constexpr bool HAS_RING = false, IS_ROTATED = false;

  static DEVICE Range stored(Range seen) { return seen; }
};

template <class Traits> struct PlainFormat : FormatDefaults<Traits> {
  using Stored = typename Traits::Element;
  using Encoder = PlainEncoder<PlainFormat>;
  using Decoder = RowDecoder<PlainFormat>;
  using Reader = PlainReader<PlainFormat>;
  using Expander = ExpanderDefaults<PlainFormat>;

  static DEVICE float value_at(const Sequence& of, Side side, Place place, int column) {
    return to_float(reinterpret_cast<const Stored*>(of.view.at(side, place, of.head))[column]);
  }
};

}  // namespace metrale::kv
