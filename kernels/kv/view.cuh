// Where a KV cache keeps its tokens. A view owns nothing, and its format (formats/kv/format.cuh) gives its arrays their
// meaning. docs/layouts.md has the bytes, and reference/kv/formats.py their sizes.
#pragma once
#include "kv/lengths.cuh"

namespace metrale::kv {

enum Side { KEYS, VALUES };

// A format that HAS_RING keeps a request's first tokens exact, and its latest ones too, in a ring. It quantises those
// between in groups, each once the latest 32 tokens all lie beyond it.
constexpr int EXACT_PREFIX = 4, GROUP_TOKENS = 32, RING_TOKENS = 2 * GROUP_TOKENS;
DEVICE int groups_at(int length) { return max(length - EXACT_PREFIX - GROUP_TOKENS, 0) / GROUP_TOKENS; }
DEVICE int ring_start_at(int length) { return EXACT_PREFIX + groups_at(length) * GROUP_TOKENS; }

struct View {
  u8* sides[2];  // exact rows, or QJL's regions
  u8* groups;
  signed char* means;
  float* mean_steps;
  int heads, capacity;
  u32 sign_bits[2][8];  // set for each dimension that the rotation, or QJL's second one, negates

  DEVICE u8* side(Side which) const { return which == KEYS ? sides[KEYS] : sides[VALUES]; }
  DEVICE i64 head_index(int request, int head) const { return i64(request) * heads + head; }
  DEVICE i64 first_group(int request, int head) const { return head_index(request, head) * groups_at(capacity); }
};

// Keys and values to append, [request][token][head][WIDTH]. A request has counts[request] tokens, or all if it is null.
struct NewTokens {
  const void* sides[2];
  const int* counts;
  int tokens;

  template <class F> DEVICE auto first_row(Side side, int request, int head, int heads) const {
    return static_cast<const typename F::Element*>(sides[side]) + (i64(request) * tokens * heads + head) * F::WIDTH;
  }
};

// Some requests' tokens as rows of floats: float32 [request][token][head][columns], or 16-bit with the head first.
template <class Float> struct DenseRows {
  static constexpr bool IS_NARROW = sizeof(Float) == 2;
  Float *keys, *values;
  int tokens, columns, first_request, end_request;

  DEVICE Float* row(Side side, int request, int position, int head, int heads) const {
    const i64 in_request = IS_NARROW ? i64(head) * tokens + position : i64(position) * heads + head;
    return (side == KEYS ? keys : values) + (i64(request - first_request) * tokens * heads + in_request) * columns;
  }

  // The error of a code must not carry a large FP16 value to infinity.
  static DEVICE float in_range(float value) {
    return is_same<Float, F16> ? min_or_nan(max_or_nan(value, -LARGEST_F16), LARGEST_F16) : value;
  }
};

// One head's exact keys or values in format F: held by the cache or, from `first_new` on, still among the new tokens.
template <class F> struct ExactRows {
  using Element = typename F::Element;
  Element* held;
  const Element* fresh;
  int first_new, heads;

  DEVICE ExactRows(const View& view, const NewTokens& tokens, Side side, int request, int head, int first_new)
      : held(reinterpret_cast<Element*>(view.side(side)) +
             view.head_index(request, head) * (F::HAS_RING ? EXACT_PREFIX + RING_TOKENS : view.capacity) * F::WIDTH),
        fresh(tokens.first_row<F>(side, request, head, view.heads)), first_new(first_new), heads(view.heads) {}

  static DEVICE u32 slot_of(u32 position) {
    return !F::HAS_RING || position < EXACT_PREFIX ? position : EXACT_PREFIX + (position - EXACT_PREFIX) % RING_TOKENS;
  }
  DEVICE Element* slot(int position) const { return held + u64(slot_of(position)) * F::WIDTH; }
  DEVICE auto new_row(int position) const { return fresh + u64(u32(position - first_new) * heads) * F::WIDTH; }

  DEVICE const Element* at(int position) const {
    const bool is_held = !F::HAS_RING || position < first_new;
    const u32 held_row = slot_of(position), fresh_row = u32(position - first_new) * heads;
    return (is_held ? held : fresh) + u64(is_held ? held_row : fresh_row) * F::WIDTH;
  }
};

// The blocks that encode or decode one head of a request have four warps each, and take its tokens in turn.
constexpr int CODEC_WARPS = 4, CODEC_THREADS = CODEC_WARPS * WARP;
struct CodecTask { int request, head, block, blocks; };

}  // namespace metrale::kv
