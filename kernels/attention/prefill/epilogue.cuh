// Writes a work item's results, as C::Output in rows of C::HEAD_DIM. If it IS_SPLIT, it leaves partials instead.
#pragma once
#include "attention/prefill/work.cuh"
#include "attention/softmax.cuh"

namespace metrale::attention::prefill {

// Word i of the quad's lane t becomes word t of lane i.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit), high = low + bit;
    const bool is_high = lane_id() & bit;
    const u32 traded = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[high], bit);
    words[low] = is_high ? traded : words[low], words[high] = is_high ? words[high] : traded;
  }
}

// The whole warp calls this. Lanes trade 16-bit values first, since stores of 4 bytes cost 3% on an H100.
template <int COLUMNS, class Float, class Sums>
DEVICE void store_row(Float* row, bool exists, const Sums& sums, int half, float factor) {
  constexpr int TILES = ceil_div(COLUMNS, MMA_COLUMNS);
  auto value = [&](int tile, int odd) { return sums[tile][2 * half + odd] * factor; };
  if constexpr (COLUMNS % MMA_COLUMNS) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      if (const int column = i / 2 * MMA_COLUMNS + 2 * lane_t() + i % 2; exists && column < COLUMNS)
        row[column] = round_to<Float>(value(i / 2, i % 2));
  } else if constexpr (is_same<Float, float>) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      if (exists) reinterpret_cast<float2*>(row)[4 * tile + lane_t()] = {value(tile, 0), value(tile, 1)};
  } else {
#pragma unroll
    for (int first = 0; first < TILES; first += 4) {
      Vector<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs.at[i] = round_to_pair<Float>(value(first + i, 0), value(first + i, 1));
      transpose_in_quad(pairs.at);
      if (exists && first + lane_t() < TILES) reinterpret_cast<Vector<u32, 4>*>(row)[first + lane_t()] = pairs;
    }
  }
}

template <class C, class Sums>
DEVICE void epilogue(const PrefillParams<C>& params, const Work<C>& work, int upper_row, const Sums& sums,
                     const RowSoftmax<typename C::Element> (&softmaxes)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float zeros[2] = {};  // or NaN, if a sum is not finite
#pragma unroll
    for (int i = 0; i < C::WIDTH / 4; ++i) zeros[i % 2] = fmaf(sums[i / 2][2 * half + i % 2], 0.f, zeros[i % 2]);
    const SoftmaxState state = softmaxes[half].state(zeros[0] + zeros[1]);
    const int row = upper_row + 8 * half;
    const u64 query = work.query_at(params.inputs, row);
    if constexpr (C::IS_SPLIT) {
      const bool exists = row < work.rows && work.split < work.stride;
      const PartialSlot slot = params.partials.slot(query, work.split, C::WIDTH);
      if (exists && lane_t() == 0) slot.state = state;
      store_row<C::WIDTH>(slot.sums, exists, sums, half, 1.f);
    } else {
      auto* const output = static_cast<typename C::Output*>(params.output.outputs) + query * C::HEAD_DIM;
      store_row<C::HEAD_DIM>(output, row < work.rows, sums, half, state.inverse_sum());
      if (!work.has_row(params.inputs, row)) continue;
      if (lane_t() == 0) params.output.write_lse(query, row < work.rows ? state : SoftmaxState{});
      if (row < work.rows) continue;
#pragma unroll 1
      for (int column = lane_t(); column < C::HEAD_DIM; column += 4) output[column] = {};
    }
  }
}

}  // namespace metrale::attention::prefill
