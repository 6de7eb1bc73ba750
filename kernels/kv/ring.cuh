// A format that HAS_RING keeps a request's first tokens exact, and its latest ones too, in the request's slot. It
// quantises those between in groups, each once the latest 32 tokens all lie beyond it.
#pragma once
#include "kv/view.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::kv {

constexpr int EXACT_PREFIX = 4, GROUP_TOKENS = 32;
// A query needs two groups' worth. The third lets a request go back, or append before it attends.
constexpr int SPARE_TOKENS = GROUP_TOKENS, RING_TOKENS = 2 * GROUP_TOKENS + SPARE_TOKENS;
constexpr int EXACT_ROWS = RING_TOKENS + EXACT_PREFIX;

DEVICE int groups_at(int length) { return max(length - EXACT_PREFIX - GROUP_TOKENS, 0) / GROUP_TOKENS; }
DEVICE int ring_start_at(int length) { return EXACT_PREFIX + groups_at(length) * GROUP_TOKENS; }

// The ring comes first, and the prefix after it.
DEVICE u32 exact_row_of(u32 position) {
  return position < EXACT_PREFIX ? RING_TOKENS + position : (position - EXACT_PREFIX) % RING_TOKENS;
}

// Some positions of the prefix, and at most RING_TOKENS later ones, by their rows.
struct ExactRange {
  Range prefix, ring;
  int first_row;  // of the ring's

  // For queries that see `seen` between them, the first of which ends at `first_end`.
  DEVICE ExactRange(Range seen, int first_end)
      : prefix{seen.begin, min(seen.end, EXACT_PREFIX)}, ring{max(seen.begin, ring_start_at(first_end)), seen.end},
        first_row(exact_row_of(ring.begin)) {}

  DEVICE int position_of(int row) const {
    return row >= RING_TOKENS ? row - RING_TOKENS : ring.begin + row - first_row + (row < first_row ? RING_TOKENS : 0);
  }
  // The row is first + offset, and both are on the same side of the ring's end.
  DEVICE bool contains(int first, int offset = 0) const {
    if (first >= RING_TOKENS) return prefix.contains(first - RING_TOKENS, offset);
    const u32 distance = first + (offset - first_row);
    return min(distance, distance + RING_TOKENS) < max(ring.end - ring.begin, 0);
  }
};

// A sequence's keys or its values, from its slot and then from the new tokens.
template <class F> struct ExactTokens {
  const typename F::Element *in_slot, *fresh;
  int known;
  u32 heads;

  DEVICE auto at(int position) const {
    const bool is_known = position < known;
    return (is_known ? in_slot : fresh) +
           u64(is_known ? exact_row_of(position) : (position - known) * heads) * F::WIDTH;
  }
};

// What a sequence keeps in its slot.
template <class F> struct Slot {
  using Element = typename F::Element;
  const Sequence& of;
  const i64 index = i64(max(of.request.slot, 0)) * of.view.heads + of.head;

  DEVICE u8* gains() const { return of.view.gains + index * F::WIDTH; }
  DEVICE Element* row(Side side, int position) const {
    return reinterpret_cast<Element*>(of.view.exact_rows) +
           ((2 * index + side) * EXACT_ROWS + exact_row_of(position)) * F::WIDTH;
  }

  // For a warp.
  DEVICE void prefetch_state() const {
    if (lane_id() * 32 < F::WIDTH) prefetch_line(gains() + lane_id() * 32);
    if (lane_id() == 0) prefetch_line(of.view.held + index);
  }

  // The tokens that the slot must hold, since the call does not bring them.
  DEVICE int known() const { return of.fresh.sides[KEYS] ? of.request.before() : of.request.length; }
  // After the append, whether it has the new tokens too.
  DEVICE bool has_all() const { return !of.fresh.sides[KEYS] || of.request.count <= SPARE_TOKENS; }
  DEVICE ExactTokens<F> tokens(Side side) const {
    return {row(side, EXACT_PREFIX), of.template new_row<F>(side, known()), known(), u32(of.view.heads)};
  }

  DEVICE Held held() const {
    if (of.batch.counters) return {0, of.request.length};  // a cache never goes back
    const int2 stored = __ldcg(reinterpret_cast<const int2*>(of.view.held + index));
    return {stored.x, stored.y};
  }

  // Whether it has the exact tokens of every length from `shortest` on. It has not if a request went back too far, or
  // if it shares a prefix whose slot was never copied.
  DEVICE bool serves(Held held, int shortest) const {
    return !of.request.is_bad() && (!known() || (known() <= held.length && held.oldest <= ring_start_at(shortest)));
  }

  // A block moves the new tokens in. All its threads must have read `held`, and the rows that they need.
  DEVICE void advance(Held held) const {
    constexpr int PIECES = F::WIDTH / 8, AHEAD = 2;
    const int before = of.request.before(), length = of.request.length;
    const int in_prefix = max(min(length, EXACT_PREFIX) - before, 0);
    const int skipped = max(length - RING_TOKENS - before - in_prefix, 0), count = (length - before - skipped) * PIECES;
    const auto position_of = [&](int piece) {
      return before + piece / PIECES + (piece < in_prefix * PIECES ? 0 : skipped);
    };
#pragma unroll 1
    for (int start = threadIdx.x; start < count; start += AHEAD * CODEC_THREADS) {
      uint4 pieces[2 * AHEAD];
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; ++i) {
        const int piece = min(start + i / 2 * CODEC_THREADS, count - 1);
        const auto* source = of.template new_row<F>(Side(i % 2), position_of(piece));
        pieces[i] = reinterpret_cast<const uint4*>(source)[piece % PIECES];
      }
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; ++i)
        if (const int piece = start + i / 2 * CODEC_THREADS; piece < count)
          reinterpret_cast<uint4*>(row(Side(i % 2), position_of(piece)))[piece % PIECES] = pieces[i];
    }
    if (threadIdx.x == 0) of.view.held[index] = {max(before ? held.oldest : 0, length - RING_TOKENS), length};
  }
};

}  // namespace metrale::kv
