// Where a pool keeps its tokens. A view owns nothing, and its format (formats/kv/format.cuh) gives its arrays their
// meaning. docs/layouts.md has the bytes.
#pragma once
#include "common/divisor.cuh"
#include "kv/batch.cuh"

namespace metrale::kv {

enum Side { KEYS, VALUES };

// Positions from `begin` to before `end`.
struct Range {
  int begin, end;

  // The position is first + offset. With a constant `first`, that takes two instructions.
  DEVICE bool contains(int first, int offset = 0) const { return u32(first + (offset - begin)) < max(end - begin, 0); }
  DEVICE bool overlaps(int first, int count) const { return first < end && first + count > begin; }
  DEVICE bool covers(int first, int count) const { return first >= begin && first + count <= end; }
  DEVICE Range shifted(int distance) const { return {begin + distance, end + distance}; }
};

struct Place {
  static constexpr int MISSING = -1;  // the id is outside the pool: a write is dropped, and a read gives NaN
  static constexpr int UNWANTED = -2;
  int block, offset;

  DEVICE Place of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, block, lane), __shfl_sync(ALL_LANES, offset, lane)};
  }
};

// A block's id whose load has been issued. Nothing waits for it until `place`.
struct Lookup {
  int id = 0, offset = Place::UNWANTED;

  DEVICE Place place(int blocks) const {
    return {offset < 0 ? Place::UNWANTED : u32(id) < blocks ? id : Place::MISSING, offset};
  }
};

// The tokens that a slot's ring holds.
struct alignas(8) Held { int oldest, length; };

struct View {
  u8* sides[2];  // keys and values; quantisation groups are all in the first
  i64 block_bytes, head_bytes, token_bytes;
  u32* scales;   // FP8's
  u8 *exact_rows, *gains;  // these two and `held` are [slot][head], in a format with a ring (kv/ring.cuh)
  Held* held;
  int blocks, heads;
  FastDivisor block_tokens;
  u32 sign_bits[2][8];  // set for each dimension that the rotation, or QJL's second one, negates

  DEVICE u8* head_of(Side side, int block, int head) const {
    return (side == KEYS ? sides[KEYS] : sides[VALUES]) + block * block_bytes + head * head_bytes;
  }
  DEVICE u8* at(Side side, Place place, int head) const {
    return head_of(side, place.block, head) + place.offset * token_bytes;
  }
};

// Keys and values to append, [token][head][WIDTH]; null if a call has none.
struct NewTokens {
  const void* sides[2];
  const int* counts;  // for a cache's batch; may be null
};

// One KV head of one request.
struct Sequence {
  const View& view;
  const Batch& batch;
  const NewTokens& fresh;
  Request request;
  int head;

  // For a position below the request's length.
  DEVICE Lookup look_up(int position) const {
    if (batch.counters) return {request.number, position};
    if (request.is_bad()) return {Place::MISSING, 0};
    const u32 column = view.block_tokens.quotient(position);
    const int id = __ldcg(batch.block_table + i64(request.number) * batch.columns + column);
    return {id, int(position - column * view.block_tokens.value)};
  }
  DEVICE Place find(int position) const { return look_up(position).place(view.blocks); }

  template <class F> DEVICE auto new_row(Side side, int position) const {
    const i64 row = i64(request.first_token + position - request.before()) * view.heads + head;
    return static_cast<const typename F::Element*>(side == KEYS ? fresh.sides[KEYS] : fresh.sides[VALUES]) +
           row * F::WIDTH;
  }
};

// The blocks that encode or decode a sequence have four warps each, and take its tokens in turn.
constexpr int CODEC_WARPS = 4, CODEC_THREADS = CODEC_WARPS * WARP;
struct Shard { int index, count; };  // of those blocks

// Decoded tokens, float32 [request][token][head][columns].
struct Decoded {
  float *keys, *values;
  int tokens, columns;

  DEVICE float* row(const Sequence& of, Side side, int position) const {
    const i64 row = (i64(of.request.number) * tokens + position) * of.view.heads + of.head;
    return (side == KEYS ? keys : values) + row * columns;
  }
};

// The Shared of an encoder, a decoder or a reader that needs none.
struct NoTables {
  DEVICE void fill(int thread, int threads) {}
};

}  // namespace metrale::kv
