// Where a cache keeps its tokens. docs/layouts.md has the bytes, and reference/turboquant/layout.py their sizes.
//
// ELEMENT is the type of exact tokens, and WIDTH the head size after padding. BITS is 2, 3 or 4 for pages and 16 for a
// plain cache; QJL selects the region format. MAGNITUDES holds the positive levels, a byte each from the smallest.
#pragma once
#include "ptx/pdl.cuh"
#include "kv/lengths.cuh"

using Half = ELEMENT;

constexpr bool IS_PLAIN = BITS == 16, HAS_PAGES = !IS_PLAIN && !QJL;
constexpr int GROUPS = WIDTH / 16;  // of the 16 dimensions that one tensor-core step takes
constexpr int PAGE_TOKENS = 32, SINKS = 4, RING_TOKENS = 2 * PAGE_TOKENS;

// A page is encoded once the latest 32 tokens all lie beyond it.
DEVICE int pages_at(int length) { return max(length - SINKS - PAGE_TOKENS, 0) / PAGE_TOKENS; }

DEVICE float level_of(int code) {
  constexpr int POSITIVE = 1 << (IS_PLAIN ? 0 : BITS - 1);
  const float magnitude = u8(u64(MAGNITUDES) >> 8 * (code < POSITIVE ? POSITIVE - 1 - code : code - POSITIVE));
  return code < POSITIVE ? -magnitude : magnitude;
}

enum Side { KEYS, VALUES };

struct Cache {
  Request* requests;
  u8* sides[2];  // exact rows, or regions
  u8* pages;
  signed char* means;
  float* mean_steps;
  int heads, capacity;
  u32 negated[2][8];  // a bit for each dimension that the rotation, or QJL's second one, negates

  DEVICE i64 stream(int request, int head) const { return i64(request) * heads + head; }
  DEVICE i64 first_page(int request, int head) const { return stream(request, head) * pages_at(capacity); }
  DEVICE bool negates(int rotation, int index) const { return negated[rotation][index / 32] >> index % 32 & 1; }
};

// New keys and values, [request][token][head][WIDTH]. A request has counts[request] tokens, or all if that is null.
template <class Float> struct Chunk {
  const Float* sides[2];
  const int* counts;
  int tokens;

  DEVICE const Float* first_row(Side side, int request, int head, int heads) const {
    return sides[side] + (i64(request) * tokens * heads + head) * WIDTH;
  }
};

// Decoded keys and values. Floats are [request][token][head][columns]; 16-bit ones, for attention, have the head first.
template <class Float> struct Decoded {
  static constexpr bool IS_NARROW = sizeof(Float) == 2;
  Float *keys, *values;
  int tokens, columns, first_request, end_request;
  int skips_idle;  // those that the latest append gave no tokens

  DEVICE int length_of(const Cache& cache, int request) const {
    const Span span = request < end_request ? cache.requests[request].span : Span{};
    return skips_idle && span.length == span.before ? 0 : span.length;
  }

  DEVICE Float* row(Side side, int request, int position, int head, int heads) const {
    const i64 in_request = IS_NARROW ? i64(head) * tokens + position : i64(position) * heads + head;
    return (side == KEYS ? keys : values) + (i64(request - first_request) * tokens * heads + in_request) * columns;
  }

  // The error of a code must not carry a large FP16 value to infinity.
  static DEVICE float in_range(float value) {
    return is_same<Float, F16> ? min_or_nan(max_or_nan(value, -LARGEST_F16), LARGEST_F16) : value;
  }
};

// One head's exact keys or values: held by the cache or, from `fresh_from` on, still in the chunk.
struct ExactRows {
  Half* held;
  const Half* fresh;
  int fresh_from, heads;

  DEVICE ExactRows(const Cache& cache, const Chunk<Half>& chunk, Side side, int request, int head, int fresh_from)
      : held(reinterpret_cast<Half*>(side == KEYS ? cache.sides[KEYS] : cache.sides[VALUES]) +
             cache.stream(request, head) * (IS_PLAIN ? cache.capacity : SINKS + RING_TOKENS) * WIDTH),
        fresh(chunk.first_row(side, request, head, cache.heads)), fresh_from(fresh_from), heads(cache.heads) {}

  static DEVICE u32 slot_of(u32 position) {
    return IS_PLAIN || position < SINKS ? position : SINKS + (position - SINKS) % RING_TOKENS;
  }
  DEVICE Half* slot(int position) const { return held + u64(slot_of(position)) * WIDTH; }
  DEVICE const Half* in_chunk(int position) const { return fresh + u64(u32(position - fresh_from) * heads) * WIDTH; }

  DEVICE const Half* at(int position) const {
    const bool is_held = IS_PLAIN || position < fresh_from;
    const u32 held_row = slot_of(position), fresh_row = u32(position - fresh_from) * heads;
    return (is_held ? held : fresh) + u64(is_held ? held_row : fresh_row) * WIDTH;
  }
};

// A block's part in an append, for which its first thread reads the length.
class Reservation {
  Request& request;
  const u32 blocks;
  Growth growth;

 public:
  Span span;

  template <class Float>
  DEVICE Reservation(const Cache& cache, const Chunk<Float>& chunk, int index, u32 blocks)
      : request(cache.requests[index]), blocks(blocks) {
    __shared__ Span agreed;
    if (threadIdx.x == 0) {
      const int count = chunk.counts ? chunk.counts[index] : chunk.tokens;
      growth.measure(request.span.length, count, chunk.tokens, cache.capacity);
      agreed = growth.span;
    }
    __syncthreads();
    growth.span = span = agreed;
    if (threadIdx.x == 0) growth.report(request, blocks);
  }

  DEVICE ~Reservation() { growth.settle(request, blocks); }
};
