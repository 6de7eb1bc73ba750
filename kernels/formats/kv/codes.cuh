// The KV format of TurboQuant's 2, 3 or 4 bits: an exact prefix, quantisation groups of Lloyd-Max codes, and a ring of
// the latest tokens. Traits: Element, WIDTH, BITS, MAGNITUDES, CELL_GAIN and HARTLEY, as in kernels/turboquant.
#pragma once
#include "attention/output.cuh"
#include "formats/kv/plain.cuh"
#include "formats/kv/rotated.cuh"
#include "turboquant/encode.cuh"

namespace metrale::kv {

// The blocks take two groups each, in turn, and a warp the keys or the values of one.
template <class F> struct CodesEncoder {
  struct Shared {
    turboquant::Signs<F> signs;
    turboquant::Cells<F> cells;

    DEVICE void fill(const View& view) { signs.fill(view.sign_bits), cells.fill(); }
  };

  static DEVICE void append(const View& view, const NewTokens& tokens, CodecTask task, Span span, bool advances_ring,
                            const Shared& shared) {
    const ExactWriter<F> exact(view, tokens, task.request, task.head, span.before);
    const int warp = warp_id(), end = groups_at(span.length);
    // Keys take longer than values, so a warp takes them in turn.
    int group = groups_at(span.before) + 2 * task.block + warp / 2;
#pragma unroll 1
    for (int side = warp % 2; group < end; group += 2 * task.blocks, side ^= 1) {
      const i64 index = view.first_group(task.request, task.head) + group;
      const int first = EXACT_PREFIX + group * GROUP_TOKENS;
      if (side == KEYS) turboquant::encode_group<KEYS>(view, index, exact.keys, first, shared.signs, shared.cells);
      else turboquant::encode_group<VALUES>(view, index, exact.values, first, shared.signs, shared.cells);
    }
    if (task.block) return;
    __syncthreads();  // only this block's groups read the ring
    exact.copy(span.before, min(span.length, EXACT_PREFIX));
    if (advances_ring) exact.fill_ring(span);
  }
};

// The blocks take the groups in turn, and a warp one of the two tiles of a group's keys or values.
template <class F> struct CodesDecoder {
  using Codes = turboquant::Codes<F>;
  using Group = turboquant::QuantizedGroup<F>;
  static constexpr int SLICES = F::SLICES;

  struct Shared {
    turboquant::Signs<F> signs;

    DEVICE void fill(const View& view) { signs.fill(view.sign_bits), __syncthreads(); }
  };

  // A tile's levels, for the tokens g and g + 8.
  static DEVICE void load_levels(Row<F> (&levels)[2], const Group& group, Side side, int tile) {
    Codes codes;
    codes.load(group.codes[side]);
    const u32 own_level = round_to<BF16>(turboquant::level_of<F>(lane_id() % (1 << F::BITS))).bits;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const u32 fragment = tile ? codes.fragment(SLICES + slice) : codes.fragment(slice);
      auto level = [&](int i) { return __shfl_sync(ALL_LANES, own_level, fragment >> Codes::place_of(i)); };
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = level(2 * i) | level(2 * i + 1) << 16;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        levels[i % 2].pairs[2 * slice + i / 2] = side == KEYS ? pairs[i] : movmatrix_trans(pairs[i % 2 * 2 + i / 2]);
    }
  }

  template <class Float>
  static DEVICE void decode_tile(const View& view, const DenseRows<Float>& dense, const Shared& shared, Side side,
                                 int request, int head, int number, int tile) {
    const i64 index = view.first_group(request, head) + number;
    Group& group = reinterpret_cast<Group*>(view.groups)[index];
    ByteRow<F> means = {};
    if (side == KEYS) means.load(view.means + index * F::WIDTH);
    const float mean_step = side == KEYS ? view.mean_steps[index] : 0.f;
    const int token = tile * MMA_ROWS + lane_g();
    const float scales[2] = {to_float(group.scale(side, token)), to_float(group.scale(side, token + 8))};
    Row<F> levels[2], flips;
    load_levels(levels, group, side, tile);
    flips.load(shared.signs.bits[0]);
    float rotated[SLICES][8];
    turboquant::rotate<BF16, false>(rotated, levels, Row<F>{});

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = EXACT_PREFIX + number * GROUP_TOKENS + token + 8 * half;
      Float* const row = dense.row(side, request, position, head, view.heads);
      Row<F> narrow;
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        attention::Partial::Sums four;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 sign = flips.pairs[2 * slice + i / 2] << (1 - i % 2) * 16 & 0x80000000;
          const float value = __uint_as_float(__float_as_uint(rotated[slice][i / 2 * 4 + 2 * half + i % 2]) ^ sign);
          const float mean = static_cast<signed char>(means.fours[slice] >> 8 * i) * mean_step;
          four.at[i] = dense.in_range(fmaf(value, scales[half], mean));
        }
        if constexpr (DenseRows<Float>::IS_NARROW) {
          narrow.pairs[2 * slice] = round_to_pair<Float>(four.at[0], four.at[1]);
          narrow.pairs[2 * slice + 1] = round_to_pair<Float>(four.at[2], four.at[3]);
        } else if (const int column = dimension_of<F::RUN>(slice, 2 * lane_t()); column < dense.columns) {
          attention::store_columns<float>(row, dense.columns, 0, column, four);
        }
      }
      if constexpr (DenseRows<Float>::IS_NARROW) store_turns<4, F::RUN / 2>(narrow.pairs, row, lane_t());
    }
  }

  template <class Float>
  static DEVICE void dequantize(const View& view, const DenseRows<Float>& dense, CodecTask task, Side side, int pair,
                                int length, const Shared& shared) {
    const int groups = groups_at(length);
#pragma unroll 1
    for (int group = task.block; group < groups; group += task.blocks)
      decode_tile(view, dense, shared, side, task.request, task.head, group, pair);
    ExactDecoder<F>::dequantize(view, dense, task, side, pair, length, {}, groups);
  }
};

template <class C> struct CodesWorkerShared {
  RotatedQueries<C> queries;
  alignas(8) float biases[C::SEGMENT_STEPS][C::ROWS];  // each group's mean key times each query
};

// Reads one quantisation group a step.
template <class C> class CodesReader : public RotatedReader<C, CodesWorkerShared<C>> {
 public:
  using typename CodesReader::RotatedReader::Shared, CodesReader::RotatedReader::TILES;

 private:
  using F = typename C::Format;
  using Codes = turboquant::Codes<F>;
  using Group = turboquant::QuantizedGroup<F>;
  using Worker = attention::Worker<C>;
  static constexpr int SETS = C::SETS, SLICES = F::SLICES;
  const typename C::Work& work;
  const turboquant::Levels<F> levels;
  CodesWorkerShared<C>& shared;
  const i64 first_group;
  Row<F> queries[SETS];
  Codes keys, values;
  Floats<BF16, 8> scales;
  const float* biases;  // this lane's, for the next step

  DEVICE auto& group(int step) const { return reinterpret_cast<const Group*>(work.in.view.groups)[first_group + step]; }

  DEVICE void operand_of(u32 (&operand)[4], const Codes& codes, int index) const {
    if constexpr (F::BITS == 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        levels.look_up_half(operand, half, codes.words[index / 2], index % 2 * 2 + half);
    } else {
      levels.look_up(operand, codes.fragment(index));
    }
  }

  // For 16 of the steps. The means are not rotated, so a large one meets the query unrounded, as an exact key does.
  DEVICE void find_biases(Steps steps, int first) {
    ByteRow<F> means[2];
    float mean_steps[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = steps.first + (first + lane_g() + 8 * half) * steps.stride;
      const i64 index = first_group + min(step, steps.end - 1);
      means[half].load(work.in.view.means + index * F::WIDTH);
      mean_steps[half] = work.in.view.mean_steps[index];
    }
    Row<F> plain[SETS];
    work.load_queries(plain);
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      float sums[4] = {};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        multiply<typename F::Element>(sums, means, slice, plain[set].low(slice), plain[set].high(slice));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (const int row = attention::column_of(2 * set + i % 2); row < C::ROWS)
          shared.biases[first + lane_g() + i / 2 * 8][row] = sums[i] * mean_steps[i / 2] * work.in.factor;
    }
  }

 public:
  DEVICE CodesReader(const typename C::Work& work, Shared& block, const Worker& worker)
      : work(work), levels(block.table), shared(block.workers[worker.index]),
        first_group(work.in.view.first_group(work.request, work.head)) {}

  // A group is quantised only once it lies wholly before a query's end.
  static DEVICE bool is_visible(int step, int, Visible visible) { return step < groups_at(visible.end); }
  static DEVICE Steps unmasked(Visible first, Visible) { return {0, groups_at(first.end)}; }

  DEVICE void prefetch(int step) const {
    if (elect_one()) prefetch_range(&group(step), sizeof(Group));
  }

  // The means for the first biases that this warp finds.
  DEVICE void prefetch_start(const Worker& worker, Steps steps) const {
    const int step = steps.first + (worker.rank * MMA_ROWS + lane_id() / 2) * steps.stride;
    if (step >= steps.end) return;
    prefetch_line(work.in.view.means + (first_group + step) * F::WIDTH + lane_id() % 2 * F::WIDTH / 2);
    prefetch_line(work.in.view.mean_steps + first_group + step);
  }

  DEVICE void load_keys(int step) {
    keys.template load<C::READ_ONCE>(group(step).codes[KEYS]);
    scales = reinterpret_cast<const Floats<BF16, 8>*>(group(step).scales)[lane_g()];
  }

  DEVICE void load_values(int step) { values.template load<C::READ_ONCE>(group(step).codes[VALUES]); }

  DEVICE void prepare_query(int row, const Shared& block) const {
    turboquant::rotate_query<F>(shared.queries.rows[row], work.query(row), block.signs.bits[0], work.in.factor);
  }

  DEVICE void prepare(const Worker& worker, Steps steps) {
#pragma unroll 1
    for (int first = worker.rank * MMA_ROWS; steps.first + first * steps.stride < steps.end;
         first += C::KV_WARPS * MMA_ROWS)
      find_biases(steps, first);
  }

  DEVICE void start(const Worker& worker) {
    worker.sync();
    shared.queries.get(queries);
    biases = &shared.biases[worker.rank][2 * lane_t() % C::ROWS];
  }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        u32 operand[4];
        operand_of(operand, keys, tile * SLICES + slice);
#pragma unroll
        for (int set = 0; set < SETS; ++set)
          mma<BF16>(scores[tile][set], operand, queries[set].low(slice), queries[set].high(slice));
      }
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const int set = query / 2, odd = query % 2;
      const float bias = biases[8 * set + odd];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        float& score = scores[i / 2][set][i % 2 * 2 + odd];
        score = fmaf(score, scales.get(i), bias);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) this->value_scales[i / 2][i % 2] = scales.get(2 * TILES + i);
    biases += C::KV_WARPS * C::ROWS;
  }

  DEVICE void value_operand(u32 (&operand)[4], int tile, int slice) const {
    operand_of(operand, values, tile * SLICES + slice);
  }

  static DEVICE void store_sums(const u32 (&sums)[2 * SLICES], float* row) { store_turns<8, 1>(sums, row, lane_g()); }
};

template <class Traits> struct CodesFormat : RowShape<Traits> {
  static constexpr bool HAS_RING = true;
  static constexpr int ROTATIONS = 1;
  using Encoder = CodesEncoder<CodesFormat>;
  using Decoder = CodesDecoder<CodesFormat>;
  template <class Config> using Reader = CodesReader<Config>;

  static DEVICE int rotated_dimension(int slice, int k) { return dimension_of<CodesFormat::RUN>(slice, k); }
};

}  // namespace metrale::kv
