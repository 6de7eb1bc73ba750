// The KV format of E4M3 rows of Traits::COLUMNS. With TOKEN_SCALES each row has a power of two of its own, and the
// view's scales are a BF16 pair, the key's and the value's, for each [block][head][token]. Otherwise they are two
// floats a head.
#pragma once
#include "formats/e4m3.cuh"
#include "formats/kv/plain.cuh"

namespace metrale::kv {

DEVICE u32* token_scales(const Sequence& of, Place at) {
  return of.view.scales + (i64(at.block) * of.view.heads + of.head) * of.view.block_tokens.value + at.offset;
}

DEVICE float head_scale(const Sequence& of, Side side) { return __uint_as_float(of.view.scales[2 * of.head + side]); }
DEVICE float scale_in(u32 pair, Side side) { return __uint_as_float(side == KEYS ? pair << 16 : pair & 0xFFFF0000); }

// A warp takes one token at a time, and a lane eight of its columns.
template <class F> struct Fp8Encoder {
  using Shared = NoTables;
  using Piece = Floats<typename F::Element, 8>;

  // The least that brings the row within 448, or NaN if it is not finite.
  static DEVICE float scale_of(const Piece& piece) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_uint(fabsf(piece.get(i))));
    largest = __reduce_max_sync(ALL_LANES, largest);
    return largest < INFINITY_BITS ? __int_as_float(max(int(largest + 0x1FFFFF >> 23) - 8, 1) << 23) : NOT_A_NUMBER;
  }

  static DEVICE void append(const Sequence& of, Shard shard, const Shared&) {
    const int own = min(lane_id(), F::COLUMNS / 8 - 1);
#pragma unroll 2
    for (int token = shard.index * CODEC_WARPS + warp_id(); token < of.request.count;
         token += shard.count * CODEC_WARPS) {
      const int position = of.request.before() + token;
      const Place place = of.find(position);
      Piece pieces[2];
      float scales[2];
#pragma unroll
      for (int side = KEYS; side <= VALUES; ++side)
        pieces[side] = reinterpret_cast<const Piece*>(of.new_row<F>(Side(side), position))[own];
#pragma unroll
      for (int side = KEYS; side <= VALUES; ++side) {
        const float scale = scales[side] = F::TOKEN_SCALES ? scale_of(pieces[side]) : head_scale(of, Side(side));
        const float inverse = 1.f / scale;
        const auto scaled = [&](int i) {
          const float value = pieces[side].get(i);
          return F::TOKEN_SCALES ? value * inverse : fmaf(value, 0.f, value) / scale;  // an infinity must not saturate
        };
        const auto two = [&](int i) { return u32(narrow_to_e4m3(scaled(i), scaled(i + 1))); };
        if (place.block >= 0 && own == lane_id())
          reinterpret_cast<uint2*>(of.view.at(Side(side), place, of.head))[own] = {two(0) | two(2) << 16,
                                                                                   two(4) | two(6) << 16};
      }
      if (F::TOKEN_SCALES && place.block >= 0 && lane_id() == 0)
        *token_scales(of, place) = round_to_pair<BF16>(scales[KEYS], scales[VALUES]);
    }
  }
};

// Four codes as two pairs of Half, which holds them exactly: neighbours or, if ALTERNATE, the even ones and the odd.
template <class Half, bool ALTERNATE = false> DEVICE uint2 widen_four(u32 codes) {
  static_assert(is_same<Half, BF16> || !ALTERNATE);
  if constexpr (is_same<Half, F16>) return {widen_e4m3(half_of(codes, 0)), widen_e4m3(half_of(codes, 1))};
  const auto code = [&](int i) { return e4m3_to_float(half_of(codes, i / 2), i % 2); };
  const auto pair = [&](int first, int second) { return exact_bf16_pair(code(first), code(second)); };
  return ALTERNATE ? uint2{pair(0, 2), pair(1, 3)} : uint2{pair(0, 1), pair(2, 3)};
}

template <class F, int TOKENS> struct Fp8Rows {
  SwizzledTile<TOKENS, F::WIDTH / 2> codes;
  alignas(16) u32 scales[TOKENS];
};

template <class F, int TOKENS> struct Fp8Loader : RowLoader<F, TOKENS> {
  using RowLoader<F, TOKENS>::RowLoader;

  DEVICE void load(Fp8Rows<F, TOKENS>& rows, Side side, Mbarrier& full, bool once = false,
                   bool with_scales = true) const {
    RowLoader<F, TOKENS>::load(rows.codes, side, full, once);
    const auto source_of = [&](Place at) { return token_scales(this->of, at); };
    if constexpr (F::TOKEN_SCALES)
      if (with_scales) this->boxes.template load<4 * F::BOX_TOKENS>(rows.scales, source_of, full, once);
  }
};

// A lane's four codes of a key are neighbours. Weights are BF16, whose range holds any value's scale.
template <class F> struct Fp8Reader : ReaderDefaults<F, 4> {
  using Key = typename F::Element;
  using Value = BF16;
  static constexpr int OWN_SLICES = ReaderDefaults<F>::OWN_SLICES;
  static constexpr bool HAS_STORED_SCALES = F::TOKEN_SCALES;

  using Stage = Fp8Rows<F, TILE_TOKENS>;

  struct Loader : Fp8Loader<F, TILE_TOKENS> {
    using Fp8Loader<F, TILE_TOKENS>::Fp8Loader;

    DEVICE void load(Stage& stage, Side side, Mbarrier& full, bool once) const {
      Fp8Loader<F, TILE_TOKENS>::load(stage, side, full, once, side == VALUES);
    }
  };

  const int rank;
  const float head_scales[2];

  template <class Shared>
  DEVICE Fp8Reader(const Shared&, const Sequence& of, int rank)
      : rank(rank),
        head_scales{F::TOKEN_SCALES ? 0.f : head_scale(of, KEYS), F::TOKEN_SCALES ? 0.f : head_scale(of, VALUES)} {}

  static DEVICE u32 address(const Stage& stage, u32 row, u32 slice) {
    return shared_address(stage.codes.chunks[slice / 8]) + swizzled_offset(row, slice % 8);
  }

  DEVICE void load_keys(Operands (&a)[2], const Stage& stage, int pair, int) const {
#pragma unroll
    for (int step = 0; step < WARP_STEPS; ++step) {
      u32 codes[4];
      ldmatrix_x4(codes, address(stage, lane_id() % 16, 2 * pair + lane_id() / 16) +
                             (2 * rank + step) * MMA_ROWS * CHUNK_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 four = widen_four<Key>(codes[i]);
        a[i / 2][step][i % 2] = four.x, a[i / 2][step][i % 2 + 2] = four.y;
      }
    }
  }

  // Transposed as 16-bit items, a word has two dimensions of two tokens.
  DEVICE void load_values(Operands (&a)[OWN_SLICES], const Stage& stage, int quarter) const {
#pragma unroll
    for (int own = 0; own < OWN_SLICES; ++own) {
      u32 codes[4];
      const int slice = min(rank * OWN_SLICES + own, F::SLICES - 1);
      ldmatrix_x4_trans(codes, address(stage, lane_id(), slice) + quarter * WARP_TOKENS * CHUNK_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 four = widen_four<Value, true>(codes[i]);
        a[own][i / 2][i % 2 * 2] = four.x, a[own][i / 2][i % 2 * 2 + 1] = four.y;
      }
    }
  }

  static DEVICE int dimension(int slice, int half) { return slice * MMA_ROWS + 2 * lane_g() + half; }

  DEVICE QuadScales scales(const Stage& stage, Side side, int step, float factor) const {
    QuadScales found;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = F::TOKEN_SCALES ? scale_in(stage.scales[quad_token(step, i)], side) : head_scales[side];
      found.at[i] = side == KEYS ? scale * factor : scale;
    }
    return found;
  }
};

// A lane takes one token.
template <class F> struct Fp8Expander {
  static constexpr bool EXPANDS = true;
  static constexpr int QUERY_RUN = 4;
  using Loader = Fp8Loader<F, WARP_TOKENS>;
  using Slot = ScaledSlot<F>;
  using Stored = Fp8Rows<F, WARP_TOKENS>;

  static DEVICE void expand(Slot& slot, Stored& stored, const NoTables&, int rank, Side side, const Sequence& of,
                            float factor) {
    auto& tile = slot.tile;
    const u32 lane = lane_id_again(), row = rank * WARP_TOKENS + lane;
    const u32 source = shared_address(&stored.codes) + swizzled_offset(lane, 0);
    const u32 target = shared_address(&tile) + swizzled_offset(row, 0);
    const float scale = F::TOKEN_SCALES ? scale_in(stored.scales[lane], side) : head_scale(of, side);
    Vector<u32, 4> next = in_shared<Vector<u32, 4>>(source);
#pragma unroll
    for (int slice = 0; slice < F::SLICES; ++slice) {
      const Vector<u32, 4> codes = next;  // the compiler moves no load above a store
      if (slice + 1 < F::SLICES) next = in_shared<Vector<u32, 4>>(stored.codes.moved(source, slice + 1));
      Vector<u32, 4> pieces[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 four = side == KEYS ? widen_four<typename F::Element>(codes.at[i]) : widen_four<BF16>(codes.at[i]);
        if (side == KEYS) pieces[0].at[i] = four.x, pieces[1].at[i] = four.y;
        else pieces[i / 2].at[i % 2 * 2] = four.x, pieces[i / 2].at[i % 2 * 2 + 1] = four.y;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) in_shared<Vector<u32, 4>>(tile.moved(target, 2 * slice + i)) = pieces[i];
    }
    slot.scale(row) = side == KEYS ? scale * factor : scale;
  }
};

template <class Traits> struct Fp8Format : FormatDefaults<Traits> {
  using Stored = u8;
  using Encoder = Fp8Encoder<Fp8Format>;
  using Decoder = RowDecoder<Fp8Format>;
  using Reader = Fp8Reader<Fp8Format>;
  using Expander = Fp8Expander<Fp8Format>;

  static DEVICE float value_at(const Sequence& of, Side side, Place place, int column) {
    const float code = e4m3_to_float(of.view.at(side, place, of.head)[column], 0);
    return code * (Traits::TOKEN_SCALES ? scale_in(*token_scales(of, place), side) : head_scale(of, side));
  }
};

}  // namespace metrale::kv
