// The KV format of TurboQuant's 2, 3 or 4 bits: an exact prefix, quantisation groups of Lloyd-Max codes, and a ring of
// the latest tokens. Traits: BITS, MAGNITUDES, CELL_GAIN and HARTLEY, as in kernels/turboquant.
#pragma once
#include "attention/output.cuh"
#include "formats/kv/codes_operands.cuh"
#include "formats/kv/exact.cuh"
#include "turboquant/encode.cuh"
#include "turboquant/gains.cuh"

namespace metrale::kv {

// A warp takes the keys or the values of one group at a time. All keys come first, since the instruction cache holds
// only one side's code.
template <class F> struct CodesEncoder {
  using Half = typename F::Element;

  struct Shared {
    alignas(16) Half factors[2][F::WIDTH];  // of each side's channels: the rotation's signs, over the keys' gains
    turboquant::Cells<F> cells;

    DEVICE void fill(int thread, int threads) { cells.fill(thread, threads); }
  };

  static DEVICE void append(const Sequence& of, Shard shard, Shared& shared) {
    const Slot<F> slot = {of};
    const Held held = slot.held();
    const int before = of.request.before(), first = groups_at(before), groups = groups_at(of.request.length) - first;
    const int own = shard.index * CODEC_WARPS + warp_id(), warps = shard.count * CODEC_WARPS;
    const bool is_served = slot.serves(held, before);
    if (shard.index * CODEC_WARPS < 2 * groups) {
      turboquant::for_each_gain(slot, shard.index == 0 && is_served, [&](int channel, int exponent) {
        const float sign = turboquant::signed_by(of.view.sign_bits[0], channel, 1.f);
        shared.factors[KEYS][channel] = round_to<Half>(sign * turboquant::power_of_two(-exponent));
        shared.factors[VALUES][channel] = round_to<Half>(sign);
      });
      __syncthreads();
    }
    if (!is_served) return;
#pragma unroll 1
    for (int item = own; item < 2 * groups; item += warps) {
      if (item < groups) turboquant::encode_group<KEYS>(slot, first + item, shared.factors[KEYS], shared.cells);
      else turboquant::encode_group<VALUES>(slot, first + item - groups, shared.factors[VALUES], shared.cells);
    }
    if (shard.index || of.request.count > SPARE_TOKENS) return;
    __syncthreads();
    slot.advance(held);
  }
};

// The blocks take the groups in turn, and a warp one of the two steps of a group's keys or values.
template <class F> struct CodesDecoder {
  using Shared = NoTables;
  using Quad = turboquant::Quad<F>;
  static constexpr int SLICES = F::SLICES;

  // A step's levels, for the tokens g and g + 8.
  static DEVICE void load_levels(Row<F> (&levels)[2], const u32* codes, Side side, int step) {
    const u32 own_level = round_to<BF16>(turboquant::level_of<F>(lane_id() % (1 << F::BITS))).bits;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const Quad quad = Quad::load(codes, slice / 2);
      const u32 fragment = step ? quad.fragment(slice % 2 * 2 + 1) : quad.fragment(slice % 2 * 2);
      auto level = [&](int i) { return __shfl_sync(ALL_LANES, own_level, fragment >> Quad::place_of(i)); };
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = level(2 * i) | level(2 * i + 1) << 16;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        levels[i % 2].pairs[2 * slice + i / 2] = side == KEYS ? pairs[i] : movmatrix_trans(pairs[i % 2 * 2 + i / 2]);
    }
  }

  static DEVICE void decode_step(const Sequence& of, const Decoded& to, Side side, int number, int step) {
    const turboquant::StoredGroup<F> group(of, number);
    const int token = step * MMA_ROWS + lane_g(), position = EXACT_PREFIX + number * GROUP_TOKENS + token;
    if (!group.halves[0]) {
      for (int i = lane_t(); i < 2 * to.columns; i += 4)
        to.row(of, side, position + i / to.columns * 8)[i % to.columns] = NOT_A_NUMBER;
      return;
    }
    auto& own = group.side(side);
    Row<F> levels[2], ones;
    load_levels(levels, own.codes, side, step);
    for (u32& pair : ones.pairs) pair = round_to_pair<BF16>(1.f, 1.f);
    float rotated[SLICES][8];
    turboquant::rotate<BF16, false>(rotated, levels, ones);

#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const int column = dimension_of<F::RUN>(slice, 2 * lane_t());
      const u32 means = side == KEYS ? group.mean(column) : 0;
      const u32 exponents = side == KEYS ? reinterpret_cast<const u32&>(Slot<F>{of}.gains()[column]) : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        attention::Columns four;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float gain = turboquant::power_of_two(u8(exponents >> 8 * i));
          const float value = rotated[slice][i / 2 * 4 + 2 * half + i % 2] *
                              turboquant::signed_by(of.view.sign_bits[0], column + i, gain);
          const float mean = side == KEYS ? static_cast<signed char>(means >> 8 * i) * own.mean_step : 0.f;
          four.at[i] = fmaf(value, to_float(own.scale(token + 8 * half)), mean);
        }
        if (column < to.columns)
          attention::store_columns<float>(to.row(of, side, position + 8 * half), to.columns, 0, column, four);
      }
    }
  }

  static DEVICE void dequantize(const Sequence& of, const Decoded& to, Shard shard, Side side, int pair, NoTables) {
#pragma unroll 1
    for (int group = shard.index; group < groups_at(of.request.length); group += shard.count)
      decode_step(of, to, side, group, pair);
    dequantize_exact<F>(of, to, shard, side, pair);
  }
};

template <class Traits> struct CodesFormat : RowShape<Traits> {
  static constexpr bool HAS_RING = true, IS_ROTATED = true;
  using Encoder = CodesEncoder<CodesFormat>;
  using Decoder = CodesDecoder<CodesFormat>;
  using Reader = CodesReader<CodesFormat>;
  using Expander = CodesExpander<CodesFormat>;

  // Its tiles start after the prefix.
  static DEVICE Range stored(Range seen) {
    return {max(seen.begin - EXACT_PREFIX, 0), groups_at(seen.end) * GROUP_TOKENS};
  }
  static DEVICE int rotated_dimension(int slice, int k) { return dimension_of<CodesFormat::RUN>(slice, k); }
};

}  // namespace metrale::kv
