// One warp attends to its steps, for any format. The tokens are the tensor core's A operand, and go from global memory
// straight to registers: values are loaded while keys are scored, and the next keys while values are added.
//
// A reader has steps of TILES tiles of 16 tokens, and these methods:
//   position, is_seen, seen_by_all   whether a query that sees `length` tokens takes a token from this reader
//   prefetch_start, prefetch         bring a job's start, or a step, into the L2 cache
//   load_keys, load_values           bring a step into registers
//   prepare_query, prepare, start    a warp's share of the team's preparations, and its use of them
//   score                            multiplies the queries by the loaded keys
//   disarm                           zeroes the values that are not finite, and says which they were
//   value_scale, value_operand       the factors of the weighted sum
//   store_sums                       puts a lane's sums in their places in a row
#pragma once
#include "attention/softmax.cuh"
#include "turboquant/attend/job.cuh"

// Four queries fill only half the columns, so the other half weighs a step's second tile.
template <class Reader> constexpr bool FOLDS = ROWS == 4 && Reader::TILES == 2;
template <class Reader> using Running = Softmax<SETS, GROUPS, FOLDS<Reader>>;

// A weight of zero does not hide a NaN or an infinity, so such a value becomes zero and its score a NaN, to be masked.
template <class Reader>
DEVICE void mask(float (&scores)[Reader::TILES][SETS][4], Reader& reader, const Job& job, int step) {
  bool was_harmful[Reader::TILES][2] = {};
  reader.disarm(was_harmful);
  const int lane = opaque(lane_id());  // keeps this rare path out of the loop's registers
#pragma unroll
  for (int query = 0; query < 2 * SETS; ++query) {
    const int length = job.tokens_seen_by(column_of(query, lane));
#pragma unroll
    for (int i = 0; i < 2 * Reader::TILES; ++i) {
      float& score = scores[i / 2][query / 2][i % 2 * 2 + query % 2];
      if (was_harmful[i / 2][i % 2]) score = __uint_as_float(~0u);
      if (!reader.is_seen(reader.position(step, 8 * i + lane / 4), length)) score = MASKED;
    }
  }
}

template <class Reader>
DEVICE void add_values(Running<Reader>& running, const Reader& reader, float (&scores)[Reader::TILES][SETS][4]) {
  using Operand = typename Reader::Operand;
  auto operand_of = [](const float (&weights)[4], int half, float scale) {
    return movmatrix_trans(round_to_pair<Operand>(weights[2 * half] * scale, weights[2 * half + 1] * scale));
  };
  u32 pairs[Reader::TILES][SETS][2];
  if constexpr (FOLDS<Reader>) {
    const bool is_second = lane_t() >= 2;
    float own[1][1][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[0][0][i] = is_second ? scores[1][0][i] : scores[0][0][i];
    running.weigh(own);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = is_second ? reader.value_scale(1, half) : reader.value_scale(0, half);
      pairs[0][0][half] = operand_of(own[0][0], half, scale);
      pairs[1][0][half] = __shfl_xor_sync(ALL_LANES, pairs[0][0][half], WARP / 2);
    }
  } else {
    running.weigh(scores);
#pragma unroll
    for (int tile = 0; tile < Reader::TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 2 * SETS; ++i)
        pairs[tile][i / 2][i % 2] = operand_of(scores[tile][i / 2], i % 2, reader.value_scale(tile, i % 2));
  }
#pragma unroll
  for (int tile = 0; tile < Reader::TILES; ++tile)
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      u32 operand[4];
      reader.value_operand(operand, tile, group);
#pragma unroll
      for (int set = 0; set < SETS; ++set)
        mma<Operand>(running.sums[group][set], operand, pairs[tile][set][0], pairs[tile][set][1]);
    }
}

template <class Reader> DEVICE void load_first(Reader& reader, Steps steps) {
  if (steps.first < steps.end) reader.load_keys(steps.first);
}

// If the reader LOADS_AHEAD, load_first must have been called.
template <class Reader> DEVICE void walk(Running<Reader>& running, Reader& reader, const Job& job, Steps steps) {
  const Steps unmasked = reader.seen_by_all(job.tokens_seen_by(0), job.longest());
#pragma unroll 1
  for (int step = steps.first; step < steps.end; step += steps.stride) {
    if (!Reader::LOADS_AHEAD) reader.load_keys(step);
    reader.load_values(step);
    float scores[Reader::TILES][SETS][4] = {};
    reader.score(scores);
    if (Reader::LOADS_AHEAD && step + steps.stride < steps.end) reader.load_keys(step + steps.stride);
    if (const int later = step + Reader::PREFETCHED * steps.stride; Reader::PREFETCHED && later < steps.end)
      reader.prefetch(later);
    if (step < unmasked.first || step >= unmasked.end) mask(scores, reader, job, step);
    add_values(running, reader, scores);
  }
}

// Writes a warp's part of each query to slot_of(row).
template <class Reader, class SlotOf> DEVICE void put(const Running<Reader>& running, const Job& job, SlotOf slot_of) {
#pragma unroll
  for (int query = 0; query < 2 * SETS; ++query) {
    if (column_of(query) >= job.rows) continue;
    const int set = query / 2, odd = query % 2;
    const Slot slot = slot_of(column_of(query));
    if (lane_g() == 0) slot.state = running.states[set][odd];
    u32 own[2 * GROUPS];
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) own[i] = __float_as_uint(running.sums[i / 2][set][i % 2 * 2 + odd]);
    Reader::store_sums(own, slot.sums);
  }
}
