// A workspace of tiles that expand.cu has expanded once, for all the work items that would each expand them.
//
// Each request that is not split has room for `tokens_per_query` times its queries, and keeps its first whole tiles
// there. So the workspace follows the call's size, and the prefill kernel expands whatever does not fit.
#pragma once
#include "attention/inputs.cuh"

namespace metrale::attention::prefill {

struct ExpandedTiles {
  void* slots;  // [tile][head][side]
  u32 tokens_per_query;

  DEVICE int room_of(int queries) const { return u64(queries) * tokens_per_query / TILE_TOKENS; }

  // Their numbers in the request.
  template <class F> DEVICE Range of(const Inputs& in, const kv::Request& request, int gqa_ratio) const {
    if (in.route_of(request, gqa_ratio) != Route::WHOLE) return {};
    const int first = ceil_div(u32(F::stored(in.mask.visible_to(request, 0)).begin), TILE_TOKENS);
    const int end = u32(F::stored(in.mask.visible_to(request, request.count - 1)).end) / TILE_TOKENS;
    return {first, min(end, first + room_of(request.count))};
  }

  // `index` counts from the request's first.
  template <class F> DEVICE auto& at(const kv::Sequence& of, int index, kv::Side side) const {
    const u64 tile = room_of(of.request.first_token) + index;
    return static_cast<typename F::Expander::Slot*>(slots)[2 * (tile * of.view.heads + of.head) + side];
  }
};

}  // namespace metrale::attention::prefill
