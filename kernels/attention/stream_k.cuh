// Shares attention out among a kernel's teams, by the lengths that the batch holds when it runs.
//
// A unit is one KV head of a request, for a tile of up to C::UNIT_ROWS of its queries. Its parts are its chains and, in
// a format with a ring, then its exact tokens. The units of C::ROUTE are laid end to end by their costs, and each team
// takes an equal share of that line, to the nearest part (stream-K). Every team works this out for itself.
//
// Costs are in tiles: C::OTHER_TILES for a unit's start and its exact tokens, and C::PARTIAL_TILES for a partial.
#pragma once
#include "attention/inputs.cuh"
#include "attention/partials.cuh"
#include "attention/request_line.cuh"

namespace metrale::attention {

// A team's parts of one unit. No rows mean that the team is done.
template <class C> struct UnitParts : QueryTile<C::GQA_RATIO> {
  Tiles<C::CHAINS> tiles;
  int first_part, end_part;
  u32 first_area;  // for its rows' partials, unless the areas are by query

  DEVICE int parts() const { return max(tiles.chains() + C::Format::HAS_RING, 1); }
  DEVICE bool is_whole() const { return end_part - first_part == parts(); }
  DEVICE int end_chain() const { return min(end_part, tiles.chains()); }
  DEVICE bool has_exact() const { return C::Format::HAS_RING && end_part > tiles.chains(); }

  DEVICE Tiles<C::CHAINS> find_tiles(const Inputs& in) const {
    return Tiles<C::CHAINS>::of(this->template stored_for_any<typename C::Format>(in));
  }

  DEVICE u32 partial_of_chain(const Inputs& in, const Partials& partials, int row, int chain) const {
    return partials.of_chain(partials.areas_are_by_query ? this->query_at(in, row) : first_area + row, chain);
  }

  // The team that has a unit's first chain merges its own into one partial. Any other stores each chain.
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

enum class Change { NOTHING, DETAILS, COSTS };

// A whole warp uses it.
template <class C> class StreamK {
  static constexpr int ROWS = C::UNIT_ROWS;
  static constexpr int TILE_COST = 1024;  // so fine that rounding a share up moves no boundary
  RequestLine line;
  u64 share, begin, end;  // of the line
  int number;             // the next unit's request
  u32 unit;               // and its place among that request's. It starts at line.at

  static DEVICE auto loader(const Inputs& in) {
    return [&in](int number) { return in.request_for(number, C::GQA_RATIO, C::ROUTE); };
  }
  static DEVICE u32 unit_cost(const Inputs& in, const kv::Request& request) {
    return (in.tiles_of(request) + C::OTHER_TILES) * TILE_COST;
  }

  // A causal request's last tiles cost the most, so they alternate with its first.
  DEVICE UnitParts<C> parts_of(const Inputs& in, const kv::Request& request, u32 cost) const {
    const u64 at = line.at;
    const u32 count = query_tiles<C>(request, ROWS), head = count == 1 ? unit : unit / count,
              turn = unit - head * count;
    const int first_row = (turn % 2 ? count - 1 - turn / 2 : turn / 2) * ROWS;
    UnitParts<C> work = {{request, int(head), first_row, min(request.count * C::GQA_RATIO - first_row, ROWS)}};
    work.tiles = work.find_tiles(in);
    const int parts = work.parts();
    const bool splits = float(work.tiles.count()) > C::PARTIAL_TILES * parts || 2 * u64(cost) > 3 * share;
    const auto part_at = [&](u64 boundary) {
      if (boundary <= at || boundary >= at + cost) return boundary <= at ? 0 : parts;
      const float fraction = __fdividef(u32(boundary - at), cost);
      return splits ? min(int(fmaf(fraction, parts, 0.5f)), parts) : fraction < 0.5f ? 0 : parts;
    };
    work.first_part = part_at(begin), work.end_part = part_at(end);
    // A boundary lies within a unit that is split, so no other such unit starts in the same share.
    if (!work.is_whole()) work.first_area = at / share * ROWS;
    return work;
  }

 public:
  DEVICE void start(const Inputs& in, u32 team, u32 teams) {
    const auto cost_of = [&](const kv::Request& request) {
      return u64(query_tiles<C>(request, ROWS) * in.view.heads) * unit_cost(in, request);
    };
    unit = 0;
    number = line.find(in.batch.requests, loader(in), cost_of, [&](u64 total) {
      share = ceil_div(total, teams), begin = team * share, end = min(begin + share, total);
      return begin;
    });
  }

  DEVICE UnitParts<C> next(const Inputs& in) {
#pragma unroll 1
    for (; number < in.batch.requests && line.at < end; ++number, unit = 0) {
      const kv::Request request = line.request(number, loader(in));
      const u32 cost = unit_cost(in, request), units = query_tiles<C>(request, ROWS) * in.view.heads;
      if (line.at < begin) unit = (begin - line.at) / cost, line.at += u64(unit) * cost;
#pragma unroll 1
      while (unit < units && line.at < end) {
        const UnitParts<C> work = parts_of(in, request, cost);
        ++unit, line.at += cost;
        if (work.first_part < work.end_part) return work;
      }
    }
    return {};
  }

  // After `start`, reads a small batch again. Unless its costs have changed, it need not start anew.
  DEVICE Change refresh(const Inputs& in) {
    if (in.batch.requests > WARP) return Change::COSTS;
    const kv::Request earlier = line.own, now = line.own = loader(in)(lane_id());
    const bool is_same =
        now.length == earlier.length && now.first_token == earlier.first_token && now.slot == earlier.slot;
    if (__any_sync(ALL_LANES, now.count != earlier.count || in.tiles_of(now) != in.tiles_of(earlier)))
      return Change::COSTS;
    return __all_sync(ALL_LANES, is_same) ? Change::NOTHING : Change::DETAILS;
  }
};

}  // namespace metrale::attention
