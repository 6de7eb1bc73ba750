// Reads 16-bit tokens: all of a plain cache, or the sinks or the ring of a paged one. walk.cuh describes a reader.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "turboquant/attend/job.cuh"

class ExactReader {
  static constexpr int TURN = longest_turn(GROUPS);
  static constexpr bool IS_STREAMED = IS_PLAIN && READ_ONCE;
  const Job& job;
  const ExactRows key_rows, value_rows;
  Row queries[SETS], keys[2];
  u32 values[4][GROUPS];  // tokens 2t, 2t + 1, 2t + 8 and 2t + 9; each word has the rows g and g + 8 of an operand

  // Later positions read the last one instead, and are masked.
  DEVICE int readable(int step, int token) const { return min(position(step, token), min(job.longest(), limit) - 1); }

 public:
  using Operand = Half;
  static constexpr int TILES = 1, PREFETCHED = 0;
  static constexpr bool LOADS_AHEAD = IS_PLAIN;  // beside pages there are too few registers, and few steps
  int origin = 0, limit = 1 << 30;  // the positions that this walk covers

  DEVICE ExactReader(const Job& job, const Chunk<Half>& chunk)
      : job(job),
        key_rows(job.cache, chunk, KEYS, job.request, job.head,
                 job.queries.is_causal ? job.span.before : job.span.length),
        value_rows(job.cache, chunk, VALUES, job.request, job.head, key_rows.fresh_from) {}

  DEVICE int position(int step, int token) const { return origin + step * MMA_ROWS + token; }

  DEVICE bool is_seen(int position, int length) const {
    return position < min(length, limit) && position >= (origin ? SINKS + pages_at(length) * PAGE_TOKENS : 0);
  }

  DEVICE Steps seen_by_all(int shortest, int longest) const {
    return {origin ? 2 * pages_at(longest) : 0, (min(shortest, limit) - origin) / MMA_ROWS};
  }

  DEVICE void prefetch(int step) const {
    if (!elect_one()) return;
    const int first = position(step, 0), bytes = min(MMA_ROWS, job.longest() - first) * WIDTH * sizeof(Half);
    prefetch_range(key_rows.slot(first), bytes);
    prefetch_range(value_rows.slot(first), bytes);
  }

  DEVICE void load_keys(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      keys[half].load<IS_STREAMED>(key_rows.at(readable(step, lane_g() + 8 * half)));
  }

  DEVICE void load_values(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Half* row = value_rows.at(readable(step, 2 * lane_t() + i % 2 + i / 2 * 8));
      load_turns<8, TURN, IS_STREAMED>(values[i], row, lane_g());
    }
  }

  DEVICE void prefetch_start(const Team&, Steps) const {}
  DEVICE void prepare_query(int, const Signs&) const {}
  DEVICE void prepare(const Team&, Steps) {}
  DEVICE void start(const Team&) { job.load_queries(queries); }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
    if (!LOADS_AHEAD) job.load_queries(queries);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
      for (int set = 0; set < SETS; ++set)
        multiply<Half>(scores[0][set], keys, group, queries[set].low(group), queries[set].high(group));
#pragma unroll
    for (int i = 0; i < 4 * SETS; ++i) scores[0][i / 4][i % 4] *= job.queries.factor;
  }

  DEVICE void disarm(bool (&was_harmful)[TILES][2]) {
    if (job.queries.tokens == 1) return;  // it reads only what it sees
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 zeros = 0;
#pragma unroll
      for (u32 pair : values[i]) zeros = fma_pairs<Half>(pair, 0, zeros);
#pragma unroll
      for (u32& pair : values[i]) pair = zeros ? 0 : pair;
      const u32 lanes = __ballot_sync(ALL_LANES, zeros);
      if (lane_g() % 2 == i % 2) was_harmful[0][i / 2] = lanes >> lane_g() / 2 & 0x11111111;
    }
  }

  static DEVICE float value_scale(int, int) { return 1.f; }

  DEVICE void value_operand(u32 (&operand)[4], int, int group) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] = __byte_perm(values[i / 2 * 2][group], values[i / 2 * 2 + 1][group], i % 2 ? 0x7632 : 0x5410);
  }

  static DEVICE void store_sums(const u32 (&sums)[2 * GROUPS], float* row) {
    store_turns<8, 2 * TURN>(sums, row, lane_g());
  }
};
