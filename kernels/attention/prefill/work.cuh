// A work item of prefill attention is one split of one KV head's tokens, for ROWS of its queries.
//
// Those queries share one list of entries, which is cut into tiles. First come the dense rows: all tokens or, in a
// format with a ring, the exact prefix and the last query's quantisation groups. Then come the first query's ring, and
// all later tokens. So some tokens are listed twice, and each query leaves out one of the two entries.
#pragma once
#include "attention/inputs.cuh"
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "attention/split_kv.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::attention::prefill {

constexpr int CONSUMERS = 2, WARPGROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS, ROWS = CONSUMERS * WARPGROUP_ROWS;

template <class Traits> struct Config : Traits {
  using Element = typename Traits::Format::Element;
  static constexpr int WIDTH = Traits::Format::WIDTH, TILE_TOKENS = Traits::Splits::STEP_TOKENS;
  static constexpr bool HAS_RING = Traits::Format::HAS_RING;
};

template <class C> struct PrefillParams {
  TmaDescriptor descriptors[2];              // of the dense keys and values
  kv::DenseRows<typename C::Element> dense;  // a plain cache's own rows, or dequantised ones, of the requests to serve
  Inputs inputs;
  SplitPlan<typename C::Splits> plan;
  Partials partials;
  Output output;
};

template <class C> struct Coordinates {
  int request, head, split, first_row;

  DEVICE bool exists(const PrefillParams<C>& params) const { return request < params.dense.end_request; }
  DEVICE bool has_row(const Inputs& in, int row) const { return first_row + row < in.batch.tokens * C::GQA_RATIO; }
  DEVICE u32 query_at(const Inputs& in, u32 row) const {
    return in.query_at<C::GQA_RATIO>(request, head, first_row + row);
  }
};

// A request's last rows see the most tokens, so they come first, and the blocks take the items back and forth.
struct TileScheduler {
  u32 block, blocks;

  template <class C> DEVICE Coordinates<C> item(const PrefillParams<C>& params, u32 wave) const {
    const Inputs& in = params.inputs;
    const u32 index = wave * blocks + (wave % 2 ? blocks - 1 - block : block);
    const u32 splits = C::IS_SPLIT ? params.plan.wave_splits : 1, tile = index / splits / in.view.heads;
    const u32 tiles = ceil_div(u32(in.batch.tokens) * C::GQA_RATIO, ROWS);
    const int split = index % splits, head = index / splits % in.view.heads;
    return {int(params.dense.first_request + tile / tiles), head, split, int((tiles - 1 - tile % tiles) * ROWS)};
  }
};

// The mask in terms of entries: a query leaves out `repeats` of them from `gap` on.
template <bool HAS_REPEATS> struct VisibleEntries {
  int gap, repeats;
  Visible visible;

  DEVICE bool contains(int entry) const {
    return visible.contains(entry) && !(HAS_REPEATS && u32(entry - gap) < repeats);
  }
};

template <class C> struct Work : Coordinates<C> {
  kv::Span span;
  Mask mask;
  int rows;  // not positive if the request has too few new tokens
  int dense, repeats, entries, unmasked;
  int stride, tiles;  // the splits take the tiles in turn

  DEVICE Work(const PrefillParams<C>& params, const Coordinates<C>& at)
      : Coordinates<C>(at), span(params.inputs.batch.lengths[at.request].span), mask(params.inputs.mask) {
    rows = min(mask.queries_of(span, params.inputs.batch.tokens) * C::GQA_RATIO - at.first_row, ROWS);
    const int shortest = visible_to(0).end, longest = visible_to(ROWS - 1).end;
    dense = dense_at(longest), unmasked = dense_at(shortest);
    repeats = C::HAS_RING ? (kv::groups_at(longest) - kv::groups_at(shortest)) * kv::GROUP_TOKENS : 0;
    entries = longest + repeats;
    stride = C::IS_SPLIT ? max(params.plan.busy_splits_at(span.length), 1) : 1;
    tiles = rows > 0 && at.split < stride ? ceil_div(params.plan.steps_at(entries) - at.split, stride) : 0;
  }

  static DEVICE int dense_at(int length) { return C::HAS_RING ? min(kv::ring_start_at(length), length) : length; }
  DEVICE int first_entry(int tile) const { return (this->split + tile * stride) * C::TILE_TOKENS; }
  DEVICE bool is_masked(int tile) const { return first_entry(tile) + C::TILE_TOKENS > unmasked; }

  DEVICE Visible visible_to(int row) const {
    return mask.visible_to(span, u32(this->first_row + min(row, max(rows - 1, 0))) / C::GQA_RATIO);
  }

  // With the entries counted from `first`.
  DEVICE VisibleEntries<C::HAS_RING> entries_of(int row, int first) const {
    const Visible visible = visible_to(row);
    return {dense_at(visible.end) - first, repeats, visible.shifted(repeats).shifted(-first)};
  }
};

}  // namespace metrale::attention::prefill
