// The plain KV format, whose tokens are exact 16-bit rows. Other formats keep their prefix and ring in this way.
#pragma once
#include "attention/decode/steps.cuh"
#include "attention/mask.cuh"
#include "kv/rows.cuh"
#include "kv/view.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::kv {

using attention::Steps, attention::Visible;

struct NoTables {
  DEVICE void fill(const View&) {}
};

// A block copies one head's new keys and values to their slots.
template <class F> struct ExactWriter {
  const ExactRows<F> keys, values;

  DEVICE ExactWriter(const View& view, const NewTokens& tokens, int request, int head, int first_new)
      : keys(view, tokens, KEYS, request, head, first_new), values(view, tokens, VALUES, request, head, first_new) {}

  DEVICE void copy(int first, int end) const {
    constexpr int PIECES = F::WIDTH / 8, AHEAD = 2;
    const int count = (end - first) * PIECES;
#pragma unroll 1
    for (int start = threadIdx.x; start < count; start += AHEAD * CODEC_THREADS) {
      uint4 pieces[AHEAD][2];
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; ++i) {
        const int piece = min(start + i / 2 * CODEC_THREADS, count - 1);
        const auto* row = (i % 2 ? values : keys).new_row(first + piece / PIECES);
        pieces[i / 2][i % 2] = reinterpret_cast<const uint4*>(row)[piece % PIECES];
      }
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; ++i) {
        const int piece = start + i / 2 * CODEC_THREADS;
        auto* row = (i % 2 ? values : keys).slot(first + piece / PIECES);
        if (piece < count) reinterpret_cast<uint4*>(row)[piece % PIECES] = pieces[i / 2][i % 2];
      }
    }
  }

  DEVICE void fill_ring(Span span) const { copy(max(span.before, span.length - RING_TOKENS), span.length); }
};

// Each block takes 64 tokens.
template <class F> struct PlainEncoder {
  using Shared = NoTables;

  static DEVICE void append(const View& view, const NewTokens& tokens, CodecTask task, Span span, bool, const Shared&) {
    const int first = span.before + task.block * 64;
    ExactWriter<F>(view, tokens, task.request, task.head, span.before).copy(first, min(first + 64, span.length));
  }
};

// A warp takes one exact row at a time. So many quantisation groups lie between the prefix and the rest.
template <class F> struct ExactDecoder {
  using Shared = NoTables;

  template <class Float>
  static DEVICE void dequantize(const View& view, const DenseRows<Float>& dense, CodecTask task, Side side, int pair,
                                int length, const Shared&, int groups = 0) {
    const int count = dense.IS_NARROW ? min(length, EXACT_PREFIX) : length - groups * GROUP_TOKENS;
    const ExactRows<F> rows(view, {}, side, task.request, task.head, length);
#pragma unroll 1
    for (int number = 2 * task.block + pair; number < count; number += 2 * task.blocks) {
      const int position = number < EXACT_PREFIX ? number : number + groups * GROUP_TOKENS;
      for (int column = lane_id(); column < dense.columns; column += WARP) {
        const float value = to_float(rows.slot(position)[column]);
        const float tidy = value == value ? value : __uint_as_float(0x7FFFFFFF);  // the NaN that arithmetic gives
        dense.row(side, task.request, position, task.head, view.heads)[column] = round_to<Float>(tidy);
      }
    }
  }
};

// Reads 16 exact tokens a step: all of a plain cache, or the prefix or the ring of another.
template <class C> class ExactReader {
  using F = typename C::Format;
  using Half = typename F::Element;
  using Worker = attention::Worker<C>;
  static constexpr int SETS = C::SETS, SLICES = F::SLICES, TURN = longest_turn(SLICES);
  static constexpr bool IS_STREAMED = !F::HAS_RING && C::READ_ONCE;
  const typename C::Work& work;
  const ExactRows<F> key_rows, value_rows;
  Row<F> queries[SETS], keys[2];
  u32 values[4][SLICES];  // tokens 2t, 2t + 1, 2t + 8 and 2t + 9; each word has the rows g and g + 8 of an operand

  DEVICE int position(int step, int token) const { return origin + step * MMA_ROWS + token; }

  // Later positions read the last one instead, and are masked.
  DEVICE int readable(int step, int token) const { return min(position(step, token), min(work.longest(), limit) - 1); }

 public:
  using Shared = NoTables;
  using Operand = Half;
  static constexpr int TILES = 1, PREFETCHED = 0;
  static constexpr bool NEEDS_LENGTH = true;
  static constexpr bool LOADS_AHEAD = !F::HAS_RING;  // beside codes there are too few registers, and few steps
  int origin = 0, limit = 1 << 30;                   // the positions that the steps cover

  DEVICE ExactReader(const typename C::Work& work, const Shared& = {}, const Worker& = {})
      : work(work),
        key_rows(work.in.template exact_rows<F>(KEYS, work.request, work.head, work.in.mask.first_new(work.span))),
        value_rows(work.in.template exact_rows<F>(VALUES, work.request, work.head, key_rows.first_new)) {}

  DEVICE bool is_visible(int step, int token, Visible visible) const {
    const int at = position(step, token);
    return visible.before(limit).contains(at) && at >= (origin ? ring_start_at(visible.end) : 0);
  }

  DEVICE Steps unmasked(Visible first, Visible last) const {
    return {origin ? 2 * groups_at(last.end) : 0, (first.before(limit).end - origin) / MMA_ROWS};
  }

  DEVICE void prefetch(int step) const {
    if (!elect_one()) return;
    const int first = position(step, 0), bytes = min(MMA_ROWS, work.longest() - first) * F::WIDTH * sizeof(Half);
    prefetch_range(key_rows.slot(first), bytes);
    prefetch_range(value_rows.slot(first), bytes);
  }

  DEVICE void load_keys(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      keys[half].template load<IS_STREAMED>(key_rows.at(readable(step, lane_g() + 8 * half)));
  }

  DEVICE void load_values(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Half* row = value_rows.at(readable(step, 2 * lane_t() + i % 2 + i / 2 * 8));
      load_turns<8, TURN, IS_STREAMED>(values[i], row, lane_g());
    }
  }

  DEVICE void prefetch_start(const Worker&, Steps) const {}
  DEVICE void prepare_query(int, const Shared&) const {}
  DEVICE void prepare(const Worker&, Steps) {}
  DEVICE void start(const Worker&) { work.load_queries(queries); }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
    if (!LOADS_AHEAD) work.load_queries(queries);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int set = 0; set < SETS; ++set)
        multiply<Half>(scores[0][set], keys, slice, queries[set].low(slice), queries[set].high(slice));
#pragma unroll
    for (int i = 0; i < 4 * SETS; ++i) scores[0][i / 4][i % 4] *= work.in.factor;
  }

  DEVICE void zero_non_finite(bool (&was_non_finite)[TILES][2]) {
    if (work.in.batch.tokens == 1) return;  // it reads only what it sees
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 zeros = 0;
#pragma unroll
      for (u32 pair : values[i]) zeros = fma_pairs<Half>(pair, 0, zeros);
#pragma unroll
      for (u32& pair : values[i]) pair = zeros ? 0 : pair;
      const u32 lanes = __ballot_sync(ALL_LANES, zeros);
      if (lane_g() % 2 == i % 2) was_non_finite[0][i / 2] = lanes >> lane_g() / 2 & 0x11111111;
    }
  }

  static DEVICE float value_scale(int, int) { return 1.f; }

  DEVICE void value_operand(u32 (&operand)[4], int, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] = __byte_perm(values[i / 2 * 2][slice], values[i / 2 * 2 + 1][slice], i % 2 ? 0x7632 : 0x5410);
  }

  static DEVICE void store_sums(const u32 (&sums)[2 * SLICES], float* row) {
    store_turns<8, 2 * TURN>(sums, row, lane_g());
  }

  static DEVICE void store_partial(const WarpRow<F>& sums, const Shared&, float* row) {
    if (lane_id() >= 16) return;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) row[16 * slice + sums.k()] = sums.at[slice][0];
  }
};

template <class Traits> struct PlainFormat : RowShape<Traits> {
  static constexpr bool HAS_RING = false;
  using Encoder = PlainEncoder<PlainFormat>;
  using Decoder = ExactDecoder<PlainFormat>;
  template <class Config> using Reader = ExactReader<Config>;
};

}  // namespace metrale::kv
