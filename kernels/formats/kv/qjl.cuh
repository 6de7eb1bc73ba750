// The KV format of TurboQuant's paper, with QJL's estimate of a key's residual. It keeps no token exact.
//
// Traits: Element, WIDTH, and the constants of turboquant/qjl.cuh. For the tensor core, MAGNITUDES are integers in the
// ratio of the centroids. LEVEL_GAIN takes one, rotated back, to its centroid, and SIGN_GAIN does the like for the
// signs, relative to that.
#pragma once
#include "formats/kv/plain.cuh"
#include "formats/kv/rotated.cuh"
#include "turboquant/qjl.cuh"

namespace metrale::kv {

// Each block takes 8 tokens. Its even warps take their keys, and its odd ones their values.
template <class F> struct QjlEncoder {
  using Shared = NoTables;

  static DEVICE void append(const View& view, const NewTokens& tokens, CodecTask task, Span span, bool, const Shared&) {
    const Side side = Side(warp_id() % 2);
    const turboquant::Regions<F> regions(view, side, task.request, task.head);
    const auto* rows = tokens.first_row<F>(side, task.request, task.head, view.heads);
    const int end = min((task.block + 1) * 8, span.length - span.before);
    for (int token = task.block * 8 + warp_id() / 2; token < end; token += CODEC_WARPS / 2) {
      const auto* row = rows + i64(token) * view.heads * F::WIDTH;
      regions.encode(view, side, span.before + token, turboquant::Spread<F::WIDTH>::load(row));
    }
  }
};

template <class F> struct QjlDecoder {
  using Shared = NoTables;

  template <class Float>
  static DEVICE void dequantize(const View& view, const DenseRows<Float>& dense, CodecTask task, Side side, int pair,
                                int length, const Shared&) {
    const turboquant::Regions<F> regions(view, side, task.request, task.head);
    for (int position = 2 * task.block + pair; position < length; position += 2 * task.blocks) {
      const auto x = regions.decode(view, side, position);
      Float* const row = dense.row(side, task.request, position, task.head, view.heads);
#pragma unroll
      for (int i = 0; i < F::WIDTH / WARP; ++i)
        if (const int column = i * WARP + lane_id(); column < dense.columns)
          row[column] = round_to<Float>(dense.in_range(x.at[i]));
    }
  }
};

template <class C> struct QjlWorkerShared { RotatedQueries<C> queries, sign_queries; };

// Reads 32 tokens a step.
template <class C> class QjlReader : public RotatedReader<C, QjlWorkerShared<C>> {
 public:
  using typename QjlReader::RotatedReader::Shared, QjlReader::RotatedReader::TILES;

 private:
  using F = typename C::Format;
  using Regions = turboquant::Regions<F>;
  using Worker = attention::Worker<C>;
  static constexpr int SETS = C::SETS, SLICES = F::SLICES, STEP_TOKENS = TILES * MMA_ROWS;
  static constexpr int CODE_WORDS = Regions::CODE_WORDS, SIGN_WORDS = Regions::SIGN_WORDS;
  const typename C::Work& work;
  const turboquant::Levels<F> levels;
  QjlWorkerShared<C>& shared;
  const Regions key_regions, value_regions;
  Row<F> queries[SETS], sign_queries[SETS];
  // Lane t has a quarter of the keys g and g + 8 of each tile, and lane g an eighth of four values.
  Bytes<CODE_WORDS> key_codes[TILES][2];
  Bytes<SIGN_WORDS> key_signs[TILES][2];
  Bytes<CODE_WORDS / 2> value_codes[TILES][4];
  const u32 own_lane = opaque(lane_id());  // the compiler would otherwise read it again for each load
  const u32* line = nullptr;  // that this lane prefetches
  int line_step = 0;
  u32 key_norms[TILES][2], value_norms[TILES][2];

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

 public:
  DEVICE QjlReader(const typename C::Work& work, Shared& block, const Worker& worker)
      : work(work), levels(block.table), shared(block.workers[worker.index]),
        key_regions(work.in.view, KEYS, work.request, work.head),
        value_regions(work.in.view, VALUES, work.request, work.head) {
    // A step has as many cache lines of a region as a token has words there. Each line gets a lane to prefetch it.
    int lane = lane_id();
    auto assign = [&](const u32* region, int words) {
      if (lane >= 0 && lane < words) line = region + lane * STEP_TOKENS, line_step = words * STEP_TOKENS;
      lane -= words;
    };
    assign(key_regions.norms, 1), assign(value_regions.norms, 1), assign(key_regions.signs, SIGN_WORDS);
    assign(key_regions.codes, CODE_WORDS), assign(value_regions.codes, CODE_WORDS);
  }

  static DEVICE int position(int step, int token) { return step * STEP_TOKENS + token; }
  static DEVICE bool is_visible(int step, int token, Visible seen) { return seen.contains(position(step, token)); }
  static DEVICE Steps unmasked(Visible first, Visible) { return {0, first.end / STEP_TOKENS}; }

  DEVICE void prefetch(int step) const {
    if (line_step) prefetch_line(line + i64(step) * line_step);
  }

  DEVICE void load_keys(int step) {
    const i64 first = position(step, own_lane / 4);
    const u8* codes = reinterpret_cast<const u8*>(key_regions.codes + first * CODE_WORDS) + own_lane % 4 * CODE_WORDS;
    const u8* bits = reinterpret_cast<const u8*>(key_regions.signs + first * SIGN_WORDS) + own_lane % 4 * SIGN_WORDS;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      key_codes[i / 2][i % 2] = Bytes<CODE_WORDS>::load(codes + 8 * i * CODE_WORDS * 4);
      key_signs[i / 2][i % 2] = Bytes<SIGN_WORDS>::load(bits + 8 * i * SIGN_WORDS * 4);
      key_norms[i / 2][i % 2] = key_regions.norms[first + 8 * i];
      value_norms[i / 2][i % 2] = value_regions.norms[first + 8 * i];
    }
  }

  DEVICE void load_values(int step) {
    const i64 first = position(step, 2 * (own_lane % 4));
    const u8* codes = reinterpret_cast<const u8*>(value_regions.codes + first * CODE_WORDS) +
                      own_lane / 4 * CODE_WORDS / 2;
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i)
      value_codes[i / 4][i % 4] = Bytes<CODE_WORDS / 2>::load(codes + (i / 2 * 8 + i % 2) * CODE_WORDS * 4);
  }

  DEVICE void prepare_query(int row, const Shared& block) const {
    BF16* const once = shared.queries.rows[row];
    turboquant::rotate_query<F>(once, work.query(row), block.signs.bits[0], work.in.factor * F::LEVEL_GAIN);
    __syncwarp();
    turboquant::rotate_query<F>(shared.sign_queries.rows[row], once, block.signs.bits[1], F::SIGN_GAIN);
  }

  DEVICE void prefetch_start(const Worker&, Steps) const {}
  DEVICE void prepare(const Worker&, Steps) {}

  DEVICE void start(const Worker& worker) {
    worker.sync();
    shared.queries.get(queries), shared.sign_queries.get(sign_queries);
  }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
    float residuals[TILES][SETS][4] = {};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const u32 upper = key_codes[tile][0].at[slice / 4], lower = key_codes[tile][1].at[slice / 4];
        u32 operand[4], sign_operand[4];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          levels.look_up_half(operand, half, interleave<4>(upper, lower, half), slice % 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) sign_operand[i] = sign_pair(key_signs[tile][i % 2], 4 * slice + i / 2 * 2);
#pragma unroll
        for (int set = 0; set < SETS; ++set) {
          mma<BF16>(scores[tile][set], operand, queries[set].low(slice), queries[set].high(slice));
          mma<BF16>(residuals[tile][set], sign_operand, sign_queries[set].low(slice), sign_queries[set].high(slice));
        }
      }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int tile = i / 2, half = i % 2;
      const float norm = turboquant::norm_in(key_norms[tile][half]);
      const float residual_norm = turboquant::residual_norm_in(key_norms[tile][half]);
#pragma unroll
      for (int query = 0; query < 2 * SETS; ++query) {
        float& score = scores[tile][query / 2][2 * half + query % 2];
        score = fmaf(residuals[tile][query / 2][2 * half + query % 2], residual_norm, score) * norm;
      }
      this->value_scales[tile][half] = turboquant::norm_in(value_norms[tile][half]) * F::LEVEL_GAIN;
    }
  }

  DEVICE void value_operand(u32 (&operand)[4], int tile, int slice) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 even = value_codes[tile][2 * half].at[slice / 8], odd = value_codes[tile][2 * half + 1].at[slice / 8];
      levels.look_up_half(operand, half, interleave<2>(even, odd, slice % 2), slice % 8 / 2);
    }
  }

  // Two slices have four neighbouring dimensions, in turns.
  static DEVICE void store_sums(const u32 (&sums)[2 * SLICES], float* row) {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i += 4)
      *reinterpret_cast<uint4*>(row + lane_g() * 2 * SLICES + i) = {sums[i], sums[i + 2], sums[i + 1], sums[i + 3]};
  }
};

template <class Traits> struct QjlFormat : RowShape<Traits> {
  static constexpr bool HAS_RING = false;
  static constexpr int RUN = Traits::WIDTH / 4, BITS = 2, ROTATIONS = 2;
  using Encoder = QjlEncoder<QjlFormat>;
  using Decoder = QjlDecoder<QjlFormat>;
  template <class Config> using Reader = QjlReader<Config>;

  static DEVICE int rotated_dimension(int slice, int k) { return 16 * slice + k; }
};

}  // namespace metrale::kv
