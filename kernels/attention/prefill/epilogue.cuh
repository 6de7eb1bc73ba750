// Writes a work item's results, as C::Output in rows of C::HEAD_DIM.
#pragma once
#include "attention/prefill/shared.cuh"

namespace metrale::attention::prefill {

// Of a lane's two rows. Columns past PASS_WIDTH only round up to one of wgmma's widths.
template <class C> using Accumulators = float[ceil_div(C::PASS_WIDTH, 32) * 4][4];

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

template <class C> struct Epilogue {
  using F = typename C::Format;
  using Float = typename C::Output;
  static constexpr int EIGHTS = C::PASS_WIDTH / MMA_COLUMNS;
  const PrefillParams& params;
  const Work<C>& work;
  const int upper_row;
  u32 spoiled = 0;  // a bit for each row that has had a sum that is not finite

  // The whole warp stores value(eight, odd) in a row's first columns. Lanes trade 16-bit values first, since stores of
  // 4 bytes cost 3% on an H100.
  template <class Value> static DEVICE void store_row(Float* row, int columns, Value value) {
    if constexpr (F::IS_ROTATED) {
#pragma unroll
      for (int slice = 0; slice < F::SLICES; ++slice)
        if (const int column = F::rotated_dimension(slice, 2 * lane_t()); column < columns)
          store_columns<Float>(
              row, C::HEAD_DIM, 0, column,
              {value(2 * slice, 0), value(2 * slice, 1), value(2 * slice + 1, 0), value(2 * slice + 1, 1)});
    } else if constexpr (C::HEAD_DIM % MMA_COLUMNS || is_same<Float, float>) {
#pragma unroll
      for (int i = 0; i < 2 * EIGHTS; ++i)
        if (const int column = i / 2 * MMA_COLUMNS + 2 * lane_t() + i % 2; column < columns)
          row[column] = round_to<Float>(value(i / 2, i % 2));
    } else {
#pragma unroll
      for (int first = 0; first < EIGHTS; first += 4) {
        Vector<u32, 4> pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs.at[i] = round_to_pair<Float>(value(first + i, 0), value(first + i, 1));
        transpose_in_quad(pairs.at);
        if (MMA_COLUMNS * (first + lane_t()) < columns)
          reinterpret_cast<Vector<u32, 4>*>(row)[first + lane_t()] = pairs;
      }
    }
  }

  // As number_of(row). The sums of exact values have their columns in the rotation's order.
  template <class NumberOf>
  DEVICE void store_partial(int pass, const SoftmaxState (&states)[2], const Accumulators<C>& sums, bool is_exact,
                            NumberOf number_of) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = upper_row + 8 * half;
      if (row >= work.rows) continue;
      auto& stored = params.partials.template at<C::WIDTH>(number_of(row));
      if (lane_t() == 0) stored.header = work.header_of(params.inputs, params.partials, row, states[half]);
      const float zero = C::PASSES > 1 ? states[half].sum * 0.f : 0.f;  // a NaN must outlast the next pass's header
#pragma unroll
      for (int eight = 0; eight < EIGHTS; ++eight) {
        const int k = eight % 2 * 8 + 2 * lane_t();
        const int column =
            pass * C::PASS_WIDTH + (is_exact ? kv::dimension_of<F::RUN>(eight / 2, k) : eight / 2 * MMA_DEPTH + k);
        if (column < C::WIDTH)
          reinterpret_cast<float2&>(stored.sums[column]) = {sums[eight][2 * half] + zero,
                                                            sums[eight][2 * half + 1] + zero};
      }
    }
  }

  DEVICE void write(int pass, SoftmaxState (&states)[2], Accumulators<C>& sums) {
    const Inputs& in = params.inputs;
    if (in.sinks) {
      const auto kept = [&](int half) {
        return states[half].merge(SoftmaxState::of_sink(in.sinks[work.query_head(upper_row + 8 * half)])).own;
      };
      rescale_rows(sums, {kept(0), kept(1)});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxState state = states[half];
      float zeros[2] = {state.sum * 0.f};  // or NaN
#pragma unroll
      for (int i = 0; i < 2 * EIGHTS; ++i) zeros[i % 2] = fmaf(sums[i / 2][2 * half + i % 2], 0.f, zeros[i % 2]);
      spoiled |= (sum_across<1, 2>(zeros[0] + zeros[1]) != 0.f) << half;
      if (spoiled >> half & 1) state.sum = NOT_A_NUMBER;

      const bool exists = upper_row + 8 * half < work.rows;
      const u32 query = work.query_at(in, upper_row + 8 * half);
      const float inverse = state.inverse_sum();
      Float* const row = static_cast<Float*>(params.output.outputs) + u64(query) * C::HEAD_DIM;
      store_row(row + pass * C::PASS_WIDTH, exists ? C::HEAD_DIM - pass * C::PASS_WIDTH : 0,
                [&](int eight, int odd) { return normalized(sums[eight][2 * half + odd], inverse); });
      if (pass && __any_sync(ALL_LANES, spoiled))
        store_row(row, exists && spoiled >> half & 1 ? C::PASS_WIDTH : 0, [](int, int) { return NOT_A_NUMBER; });
      if (!exists || lane_t()) continue;
      params.output.write_lse(query, state);
      if (C::SPLITS) params.partials.template at<C::WIDTH>(query).header.count = PartialHeader::WRITTEN;
    }
  }
};

// If no other kernel follows, so many warps write the results of the tokens that belong to no request. The batch is
// then a cache's, or has one request.
template <class C> DEVICE void zero_padding(const PrefillParams& params, u32 warp, u32 warps) {
  const Inputs& in = params.inputs;
  const u32 heads = in.view.heads * C::GQA_RATIO;
#pragma unroll 1
  for (u32 first = warp; first < in.batch.tokens; first += WARP * warps) {
    const u32 own = first + lane_id() * warps, exists = own < in.batch.tokens;
    const kv::Request request = in.request(in.batch.counters && exists ? own / in.batch.mean_count : 0);
#pragma unroll 1
    for (u32 left = __ballot_sync(ALL_LANES, exists && !request.has(own)); left; left &= left - 1) {
      const u64 query = u64(first + (__ffs(left) - 1) * warps) * heads;
      auto* const row = static_cast<typename C::Output*>(params.output.outputs) + query * C::HEAD_DIM;
      for (u32 i = lane_id(); i < heads * C::HEAD_DIM; i += WARP) row[i] = {};
      for (u32 head = lane_id(); params.output.lses && head < heads; head += WARP)
        params.output.lses[query + head] = MASKED;
    }
  }
}

}  // namespace metrale::attention::prefill
