// Shares attention out among a kernel's blocks, by the lengths that the batch holds when it runs.
//
// The units (attention/work.cuh) of C::ROUTE, of up to C::UNIT_ROWS queries, are laid end to end by their costs. Each
// block takes an equal share of that line, to the nearest part (stream-K), and works this out for itself.
//
// Costs are in tiles: C::OTHER_TILES for a unit's start and its exact tokens, and C::PARTIAL_TILES for a partial.
// A lane loads C::SCAN_AHEAD requests at once.
#pragma once
#include "attention/request_scan.cuh"
#include "attention/work.cuh"

namespace metrale::attention {

// A whole warp uses it.
template <class C> class StreamK {
  static constexpr int ROWS = C::UNIT_ROWS;
  static constexpr int TILE_COST = 1024;  // so fine that rounding a share up moves no boundary
  RequestScan scan;
  u64 share, begin, end;  // of the line
  int number;             // the next unit's request
  u32 unit;               // and its place among that request's. It starts at scan.at

  static DEVICE auto loader(const Inputs& in) {
    return [&in](int number) { return in.request_for(number, C::GQA_RATIO, C::ROUTE); };
  }
  static DEVICE u32 unit_cost(const Inputs& in, const kv::Request& request) {
    return (in.tiles_of(request) + C::OTHER_TILES) * TILE_COST;
  }

  // A causal request's last tiles cost the most, so they alternate with its first.
  DEVICE Work<C> parts_of(const Inputs& in, const kv::Request& request, u32 cost) const {
    const u64 at = scan.at;
    const u32 count = query_tiles<C>(request, ROWS), head = count == 1 ? unit : unit / count,
              turn = unit - head * count;
    const int first_row = (turn % 2 ? count - 1 - turn / 2 : turn / 2) * ROWS;
    Work<C> work = Work<C>::whole(in, request, head, first_row, ROWS);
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
  DEVICE void start(const Inputs& in, const Partials&, u32 block, u32 blocks) {
    const auto cost_of = [&](const kv::Request& request) {
      return u64(query_tiles<C>(request, ROWS) * in.view.heads) * unit_cost(in, request);
    };
    unit = 0;
    number = scan.find<C::SCAN_AHEAD>(in.batch.requests, loader(in), cost_of, [&](u64 total) {
      share = ceil_div(total, blocks), begin = block * share, end = min(begin + share, total);
      return begin;
    });
  }

  DEVICE Work<C> next(const Inputs& in) {
#pragma unroll 1
    for (; uniform(number < in.batch.requests && scan.at < end); ++number, unit = 0) {
      const kv::Request request = scan.request(number, loader(in));
      const u32 cost = unit_cost(in, request), units = query_tiles<C>(request, ROWS) * in.view.heads;
      if (scan.at < begin) unit = (begin - scan.at) / cost, scan.at += u64(unit) * cost;
#pragma unroll 1
      while (uniform(unit < units && scan.at < end)) {
        const Work<C> work = parts_of(in, request, cost);
        ++unit, scan.at += cost;
        if (uniform(work.first_part < work.end_part)) return work;
      }
    }
    return {};
  }

  // After `start`, reads a small batch again.
  DEVICE Change refresh(const Inputs& in) {
    if (in.batch.requests > WARP) return Change::COSTS;
    const kv::Request earlier = scan.own, now = scan.own = loader(in)(lane_id());
    if (__any_sync(ALL_LANES, now.count != earlier.count || in.tiles_of(now) != in.tiles_of(earlier)))
      return Change::COSTS;
    return __all_sync(ALL_LANES, now == earlier) ? Change::NOTHING : Change::DETAILS;
  }
};

}  // namespace metrale::attention
