// Reads the QJL format, 32 tokens a step. walk.cuh describes a reader.
//
// LEVEL_GAIN takes a level, rotated back, to its centroid. SIGN_GAIN does the like for the signs, relative to that.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "turboquant/attend/job.cuh"
#include "turboquant/attend/levels.cuh"
#include "turboquant/regions.cuh"

class RegionReader : public ScaledValues {
 public:
  struct TeamShared { SharedQueries queries, sign_queries; };

 private:
  const Task& task;
  const Levels levels;
  TeamShared& shared;
  const Regions key_regions, value_regions;
  Row queries[SETS], sign_queries[SETS];
  // Lane t has a quarter of the keys g and g + 8 of each tile, and lane g an eighth of four values.
  Bytes<CODE_WORDS> key_codes[TILES][2];
  Bytes<SIGN_WORDS> key_signs[TILES][2];
  Bytes<CODE_WORDS / 2> value_codes[TILES][4];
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
  DEVICE RegionReader(const Task& task, const LevelTable& table, TeamShared& shared)
      : task(task), levels(table), shared(shared), key_regions(task.cache, KEYS, task.request, task.head),
        value_regions(task.cache, VALUES, task.request, task.head) {
    // A step has as many lines of a region as a token has words there.
    int lane = lane_id();
    auto claim = [&](const u32* region, int words) {
      if (lane >= 0 && lane < words) line = region + lane * PAGE_TOKENS, line_step = words * PAGE_TOKENS;
      lane -= words;
    };
    claim(key_regions.norms, 1), claim(value_regions.norms, 1), claim(key_regions.signs, SIGN_WORDS);
    claim(key_regions.codes, CODE_WORDS), claim(value_regions.codes, CODE_WORDS);
  }

  static DEVICE int position(int step, int token) { return step * PAGE_TOKENS + token; }
  static DEVICE bool is_seen(int position, int length) { return position < length; }
  static DEVICE Steps seen_by_all(int shortest, int) { return {0, shortest / PAGE_TOKENS}; }

  DEVICE void prefetch(int step) const {
    if (line_step) prefetch_line(line + i64(step) * line_step);
  }

  DEVICE void load_keys(int step) {
    const i64 first = position(step, lane_g());
    const u8* codes = reinterpret_cast<const u8*>(key_regions.codes + first * CODE_WORDS) + lane_t() * CODE_WORDS;
    const u8* bits = reinterpret_cast<const u8*>(key_regions.signs + first * SIGN_WORDS) + lane_t() * SIGN_WORDS;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      key_codes[i / 2][i % 2] = Bytes<CODE_WORDS>::load(codes + 8 * i * CODE_WORDS * 4);
      key_signs[i / 2][i % 2] = Bytes<SIGN_WORDS>::load(bits + 8 * i * SIGN_WORDS * 4);
      key_norms[i / 2][i % 2] = key_regions.norms[first + 8 * i];
      value_norms[i / 2][i % 2] = value_regions.norms[first + 8 * i];
    }
  }

  DEVICE void load_values(int step) {
    const i64 first = position(step, 2 * lane_t());
    const u8* codes = reinterpret_cast<const u8*>(value_regions.codes + first * CODE_WORDS) + lane_g() * CODE_WORDS / 2;
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i)
      value_codes[i / 4][i % 4] = Bytes<CODE_WORDS / 2>::load(codes + (i / 2 * 8 + i % 2) * CODE_WORDS * 4);
  }

  DEVICE void prepare_query(int row, const Signs& signs) const {
    rotate_query(shared.queries.rows[row], task.query(row), signs.bits[0], task.queries.factor * LEVEL_GAIN);
    __syncwarp();
    rotate_query(shared.sign_queries.rows[row], shared.queries.rows[row], signs.bits[1], SIGN_GAIN);
  }

  DEVICE void prefetch_start(const Team&, Steps) const {}
  DEVICE void prepare(const Team&, Steps) {}

  DEVICE void start(const Team& team) {
    team.sync();
    shared.queries.get(queries), shared.sign_queries.get(sign_queries);
  }

  DEVICE void score(float (&scores)[TILES][SETS][4]) {
    float residuals[TILES][SETS][4] = {};
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const u32 upper = key_codes[tile][0].at[group / 4], lower = key_codes[tile][1].at[group / 4];
        u32 operand[4], sign_operand[4];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          levels.look_up_half(operand, half, interleave<4>(upper, lower, half), group % 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) sign_operand[i] = sign_pair(key_signs[tile][i % 2], 4 * group + i / 2 * 2);
#pragma unroll
        for (int set = 0; set < SETS; ++set) {
          mma<BF16>(scores[tile][set], operand, queries[set].low(group), queries[set].high(group));
          mma<BF16>(residuals[tile][set], sign_operand, sign_queries[set].low(group), sign_queries[set].high(group));
        }
      }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int tile = i / 2, half = i % 2;
      const float norm = norm_in(key_norms[tile][half]), residual_norm = residual_norm_in(key_norms[tile][half]);
#pragma unroll
      for (int query = 0; query < 2 * SETS; ++query) {
        float& score = scores[tile][query / 2][2 * half + query % 2];
        score = fmaf(residuals[tile][query / 2][2 * half + query % 2], residual_norm, score) * norm;
      }
      value_scales[tile][half] = norm_in(value_norms[tile][half]) * LEVEL_GAIN;
    }
  }

  DEVICE void value_operand(u32 (&operand)[4], int tile, int group) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 even = value_codes[tile][2 * half].at[group / 8], odd = value_codes[tile][2 * half + 1].at[group / 8];
      levels.look_up_half(operand, half, interleave<2>(even, odd, group % 2), group % 8 / 2);
    }
  }

  // Two groups have four neighbouring dimensions, in turns.
  static DEVICE void store_sums(const u32 (&sums)[2 * GROUPS], float* row) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i += 4)
      *reinterpret_cast<uint4*>(row + lane_g() * 2 * GROUPS + i) = {sums[i], sums[i + 2], sums[i + 1], sums[i + 3]};
  }
};
