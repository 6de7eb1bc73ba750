// One warp attends to its steps, through the Reader of any KV format. The tokens are the A operand of mma.sync and the
// queries its columns, so one read serves all the query heads of a KV head. The tokens go from global memory straight
// to registers: values are loaded while keys are scored, and the next keys while values are added.
#pragma once
#include "attention/decode/work.cuh"
#include "attention/merge.cuh"
#include "attention/softmax.cuh"

namespace metrale::attention::decode {

template <class C, class Reader> struct Mainloop {
  using Operand = typename Reader::Operand;
  static constexpr int TILES = Reader::TILES, SETS = C::SETS, SLICES = C::Format::SLICES;
  // Four queries fill only half the columns, so the other half weighs a step's second tile.
  static constexpr bool FOLDS = C::ROWS == 4 && TILES == 2;
  using Scores = float[TILES][SETS][4];
  ColumnSoftmax<SETS, SLICES, FOLDS> softmax;

  // A weight of zero does not hide a NaN or an infinity, so such a value becomes zero and its score a maskable NaN.
  static DEVICE void apply_mask(Scores& scores, Reader& reader, const Work<C>& work, int step) {
    bool was_non_finite[TILES][2] = {};
    reader.zero_non_finite(was_non_finite);
    const int lane = opaque(lane_id());  // keeps this rare path out of the loop's registers
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      const Visible visible = work.visible_to(column_of(query, lane));
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        float& score = scores[i / 2][query / 2][i % 2 * 2 + query % 2];
        if (was_non_finite[i / 2][i % 2]) score = __uint_as_float(~0u);
        if (!reader.is_visible(step, 8 * i + lane / 4, visible)) score = MASKED;
      }
    }
  }

  DEVICE void add_values(const Reader& reader, Scores& scores) {
    auto operand_of = [](const float (&weights)[4], int half, float scale) {
      return movmatrix_trans(round_to_pair<Operand>(weights[2 * half] * scale, weights[2 * half + 1] * scale));
    };
    u32 pairs[TILES][SETS][2];
    if constexpr (FOLDS) {
      const bool is_second = lane_t() >= 2;
      float own[1][1][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) own[0][0][i] = is_second ? scores[1][0][i] : scores[0][0][i];
      softmax.update(own);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float scale = is_second ? reader.value_scale(1, half) : reader.value_scale(0, half);
        pairs[0][0][half] = operand_of(own[0][0], half, scale);
        pairs[1][0][half] = __shfl_xor_sync(ALL_LANES, pairs[0][0][half], WARP / 2);
      }
    } else {
      softmax.update(scores);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
        for (int i = 0; i < 2 * SETS; ++i)
          pairs[tile][i / 2][i % 2] = operand_of(scores[tile][i / 2], i % 2, reader.value_scale(tile, i % 2));
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        u32 operand[4];
        reader.value_operand(operand, tile, slice);
#pragma unroll
        for (int set = 0; set < SETS; ++set)
          mma<Operand>(softmax.sums[slice][set], operand, pairs[tile][set][0], pairs[tile][set][1]);
      }
  }

  // If the reader LOADS_AHEAD, it must hold the first step's keys.
  DEVICE void run(Reader& reader, const Work<C>& work, Steps steps) {
    const Steps unmasked = reader.unmasked(work.visible_to(0), work.visible_to(C::ROWS - 1));
#pragma unroll 1
    for (int step = steps.first; step < steps.end; step += steps.stride) {
      if (!Reader::LOADS_AHEAD) reader.load_keys(step);
      reader.load_values(step);
      Scores scores = {};
      reader.score(scores);
      if (Reader::LOADS_AHEAD && step + steps.stride < steps.end) reader.load_keys(step + steps.stride);
      if (const int later = step + Reader::PREFETCHED * steps.stride; Reader::PREFETCHED && later < steps.end)
        reader.prefetch(later);
      if (step < unmasked.first || step >= unmasked.end) apply_mask(scores, reader, work, step);
      add_values(reader, scores);
    }
  }

  // Writes the warp's partial of each query to slot_of(row).
  template <class SlotOf> DEVICE void store(const Work<C>& work, SlotOf slot_of) const {
#pragma unroll
    for (int query = 0; query < 2 * SETS; ++query) {
      if (column_of(query) >= work.rows) continue;
      const int set = query / 2, odd = query % 2;
      const PartialSlot slot = slot_of(column_of(query));
      if (lane_g() == 0) slot.state = softmax.states[set][odd];
      u32 own[2 * SLICES];
#pragma unroll
      for (int i = 0; i < 2 * SLICES; ++i) own[i] = __float_as_uint(softmax.sums[i / 2][set][i % 2 * 2 + odd]);
      Reader::store_sums(own, slot.sums);
    }
  }
};

}  // namespace metrale::attention::decode
