// The KV format of TurboQuant's paper, with QJL's estimate of a key's residual. It keeps no token exact. Its regions
// (turboquant/qjl.cuh) are whole requests, so only a cache has it.
//
// Traits: Element, WIDTH, and the constants of turboquant/qjl.cuh. For the tensor core, MAGNITUDES are integers in the
// ratio of the centroids. LEVEL_GAIN takes one, rotated back, to its centroid, and SIGN_GAIN does the like for the
// signs, relative to that.
#pragma once
#include "formats/kv/plain.cuh"
#include "formats/kv/rotated.cuh"
#include "turboquant/qjl.cuh"

namespace metrale::kv {

// A block's even warps take keys, and its odd ones values.
template <class F> struct QjlEncoder {
  using Shared = NoTables;

  static DEVICE void append(const Sequence& of, Shard shard, const Shared&) {
    const Side side = Side(warp_id() % 2);
    const turboquant::Regions<F> regions(of, side);
    for (int at = of.request.before() + 2 * shard.index + warp_id() / 2; at < of.request.length; at += 2 * shard.count)
      regions.encode(of.view, side, at, turboquant::Spread<F::WIDTH>::load(of.new_row<F>(side, at)));
  }
};

template <class F> struct QjlDecoder {
  using Shared = NoTables;

  static DEVICE void dequantize(const Sequence& of, const Decoded& to, Shard shard, Side side, int pair, NoTables) {
    const turboquant::Regions<F> regions(of, side);
    for (int position = 2 * shard.index + pair; position < of.request.length; position += 2 * shard.count) {
      const auto x = regions.decode(of.view, side, position);
#pragma unroll
      for (int i = 0; i < F::WIDTH / WARP; ++i)
        if (const int column = i * WARP + lane_id(); column < to.columns) to.row(of, side, position)[column] = x.at[i];
    }
  }
};

// The first product is with a key's levels, and the second with its signs.
template <class F> struct QjlReader : RotatedReader<F> {
  using Base = RotatedReader<F>;
  using Base::Base, Base::OWN_SLICES, Base::OWN_QUADS;
  using Regions = turboquant::Regions<F>;
  static constexpr int PRODUCTS = 2, CODE_WORDS = Regions::CODE_WORDS, SIGN_WORDS = Regions::SIGN_WORDS;
  static constexpr bool USES_CP_ASYNC = true;

  struct alignas(16) Stage {
    u32 codes[2][TILE_TOKENS][CODE_WORDS], signs[TILE_TOKENS][SIGN_WORDS], norms[2][TILE_TOKENS];
  };

  struct Loader {
    const Regions sides[2];
    const i64 first;
    const int tokens;

    DEVICE Loader(const Sequence& of, const TmaDescriptor (&)[2], int first, Range wanted)
        : sides{{of, KEYS}, {of, VALUES}}, first(first), tokens(min(wanted.end - first, TILE_TOKENS)) {}

    DEVICE void prefetch(Side) const {
      const auto of = [&](const u32* region, int words) {
        prefetch_range(region + first * words, tokens * words / 4 * 16);
      };
      if (tokens < 4 || !elect_one()) return;
      for (const Regions& side : sides) of(side.codes, CODE_WORDS), of(side.norms, 1);
      of(sides[KEYS].signs, SIGN_WORDS);
    }

    // A region is only as aligned as one token's words.
    template <int WORDS> DEVICE void copy(void* target, const u32* region) const {
      constexpr int PIECE = WORDS < 4 ? 4 * WORDS : 16;
      const u32 destination = shared_address(target) + lane_id() * PIECE;
      const u8* const source = reinterpret_cast<const u8*>(region + first * WORDS) + lane_id() * PIECE;
#pragma unroll
      for (int byte = 0; byte < 4 * WORDS * TILE_TOKENS; byte += WARP * PIECE)
        if (byte + lane_id() * PIECE < 4 * WORDS * tokens) cp_async<PIECE>(destination + byte, source + byte);
    }

    DEVICE void load(Stage& stage, Side, Mbarrier&, bool) const {
#pragma unroll
      for (int side = KEYS; side <= VALUES; ++side)
        copy<CODE_WORDS>(stage.codes[side], sides[side].codes), copy<1>(stage.norms[side], sides[side].norms);
      copy<SIGN_WORDS>(stage.signs, sides[KEYS].signs);
    }
  };

  // The even or the odd fields of a and b, in turns.
  template <int FIELD_BITS> static DEVICE u32 interleave(u32 a, u32 b, bool odd) {
    constexpr u32 EVEN = FIELD_BITS == 4 ? 0x0F0F0F0F : 0x33333333;
    return odd ? select_bits(EVEN, a >> FIELD_BITS, b) : select_bits(EVEN, a, b << FIELD_BITS);
  }

  // The bits `index` and `index + 1`, as plus or minus one.
  static DEVICE u32 sign_pair(const Bytes<SIGN_WORDS>& bits, int index) {
    const u32 word = bits.at[index / 32];
    const u32 apart = __byte_perm(word, word >> 1, index % 32 < 16 ? 0x5410 : 0x7632);
    return and_xor(apart * (1 << 15 - index % 16), 0x80008000, 0xBF80BF80);
  }

  template <class Queries>
  static DEVICE void prepare_query(Queries* queries, int row, const typename F::Element* query, const u8*,
                                   const View& view, float factor) {
    const auto once = [&](int dimension) -> BF16& { return queries[0].template at<F::RUN, BF16>(row, dimension); };
    const auto twice = [&](int dimension) -> BF16& { return queries[1].template at<F::RUN, BF16>(row, dimension); };
    turboquant::rotate_query<F>([&](int at) { return to_float(query[at]); }, view.sign_bits[0], factor * F::LEVEL_GAIN,
                                once);
    __syncwarp();
    turboquant::rotate_query<F>([&](int at) { return to_float(once(at)); }, view.sign_bits[1], F::SIGN_GAIN, twice);
  }

  // Lane t has a quarter of the keys g and g + 8.
  template <int WORDS> DEVICE Bytes<WORDS> quarter_of(const u32 (&keys)[TILE_TOKENS][WORDS], int step, int half) const {
    const int token = this->rank * WARP_TOKENS + step * MMA_ROWS + 8 * half;
    return Bytes<WORDS>::load(reinterpret_cast<const u8*>(keys[token]) + lane_id() * WORDS);
  }

  DEVICE void load_keys(Operands (&a)[2], const Stage& stage, int pair, int product) const {
#pragma unroll
    for (int i = 0; i < 2 * WARP_STEPS; ++i) {
      const int slice = 2 * pair + i / 2, step = i % 2;
      const auto codes = [&](int half) { return quarter_of(stage.codes[KEYS], step, half).at[slice / 4]; };
#pragma unroll
      for (int half = 0; half < 2 && product == 0; ++half)
        this->levels.look_up_half(a[i / 2][step], half, interleave<4>(codes(0), codes(1), half), slice % 4);
#pragma unroll
      for (int j = 0; j < 4 && product == 1; ++j)
        a[i / 2][step][j] = sign_pair(quarter_of(stage.signs, step, j % 2), 4 * slice + j / 2 * 2);
    }
  }

  // Lane g has a byte of each value: four neighbouring dimensions, which two slices share in turns.
  DEVICE void load_values(Operands (&a)[OWN_SLICES], const Stage& stage, int quarter) const {
#pragma unroll
    for (int own = 0; own < OWN_QUADS; ++own) {
      const auto of_tokens = [&](int odd) {  // a byte for each eight
        const u8* const first =
            reinterpret_cast<const u8*>(stage.codes[VALUES][quarter * WARP_TOKENS + 2 * lane_t() + odd]);
        const auto of = [&](int eight) -> u32 {
          return first[8 * eight * 4 * CODE_WORDS + 8 * this->own_quad(own) + lane_g()];
        };
        return of(0) + (of(1) << 8) + (of(2) << 16) + (of(3) << 24);
      };
      const bool is_swapped = lane_t() / 2;  // which halves the bank conflicts
      const u32 first = of_tokens(is_swapped), second = of_tokens(!is_swapped);
      const u32 even = is_swapped ? second : first, odd = is_swapped ? first : second;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        this->levels.look_up_half(a[2 * own + i / 4][i / 2 % 2], i % 2, interleave<2>(even, odd, i / 4), i % 4);
    }
  }

  static DEVICE int dimension(int slice, int half) { return slice / 2 * 32 + 4 * lane_g() + 2 * half + slice % 2; }
  static DEVICE float second_scale(const Stage& stage, int token) {
    return turboquant::residual_norm_in(stage.norms[KEYS][token]);
  }

  DEVICE QuadScales scales(const Stage& stage, Side side, int step, float) const {
    QuadScales found;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      found.at[i] = turboquant::norm_in(stage.norms[side][quad_token(step, i)]) * (side == KEYS ? 1.f : F::LEVEL_GAIN);
    return found;
  }
};

template <class Traits> struct QjlFormat : FormatDefaults<Traits> {
  static constexpr bool IS_ROTATED = true;
  static constexpr int RUN = Traits::WIDTH / 4, BITS = 2;
  using Encoder = QjlEncoder<QjlFormat>;
  using Decoder = QjlDecoder<QjlFormat>;
  using Reader = QjlReader<QjlFormat>;

  static DEVICE int rotated_dimension(int slice, int k) { return 16 * slice + k; }
};

}  // namespace metrale::kv
