// A block's work item in either attention kernel.
//
// A unit is one KV head of a request, for a tile of its queries. Its parts are its chains and, in a format with a ring,
// then its exact tokens. A work item is some neighbouring parts of one unit.
#pragma once
#include "attention/inputs.cuh"
#include "attention/partials.cuh"

namespace metrale::attention {

// No rows mean that the block is done.
template <class C> struct Work : QueryTile<C::GQA_RATIO> {
  Tiles<C::CHAINS> tiles;
  int first_part, end_part;
  u32 first_area;  // for its rows' partials, unless the areas are by query

  static DEVICE Work whole(const Inputs& in, const kv::Request& request, int head, int first_row, int most_rows) {
    Work work = {{request, head, first_row, min(request.count * C::GQA_RATIO - first_row, most_rows)}};
    work.tiles = Tiles<C::CHAINS>::of(work.template stored_for_any<typename C::Format>(in));
    work.end_part = work.parts();
    return work;
  }

  DEVICE int parts() const { return max(tiles.chains() + C::Format::HAS_RING, 1); }
  DEVICE bool is_whole() const { return end_part - first_part == parts(); }
  DEVICE int end_chain() const { return min(end_part, tiles.chains()); }
  DEVICE bool has_exact() const { return C::Format::HAS_RING && end_part > tiles.chains(); }

  DEVICE u32 partial_of_chain(const Inputs& in, const Partials& partials, int row, int chain) const {
    return partials.of_chain(partials.areas_are_by_query ? this->query_at(in, row) : first_area + row, chain);
  }

  // The block that has a unit's first chain merges its own into one partial. Any other stores each chain.
  DEVICE u32 partial_of(const Inputs& in, const Partials& partials, int row, int chain) const {
    return first_part ? partial_of_chain(in, partials, row, chain) : this->query_at(in, row);
  }
  DEVICE PartialHeader header_of(const Inputs& in, const Partials& partials, int row, SoftmaxState state) const {
    return {state, partial_of_chain(in, partials, row, end_chain()), u32(tiles.chains() - end_chain())};
  }
};

template <class C> DEVICE u32 query_tiles(const kv::Request& request, int rows) {
  return ceil_div(u32(request.count) * C::GQA_RATIO, rows);
}

// What a scheduler finds when it reads the batch again. Only after COSTS must it start anew.
enum class Change { NOTHING, DETAILS, COSTS };

}  // namespace metrale::attention
