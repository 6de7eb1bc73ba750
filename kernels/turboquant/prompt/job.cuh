// A job is one split of one KV head's tokens, for ROWS of its queries. A KV head's rows are its HEAD_GROUP query heads,
// token by token.
//
// The job's queries share one list of entries, which is cut into tiles. First come the settled tokens: all of them or,
// in a paged cache, the sinks and the pages of the last query. Then come the exact tokens of the first query, and all
// later ones. So some tokens are listed twice, and each query leaves out one of the two entries.
#pragma once
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "ptx/mma.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "turboquant/attend/plan.cuh"

constexpr int CONSUMERS = 2, GROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS, ROWS = CONSUMERS * GROUP_ROWS;
constexpr int TILE_TOKENS = STEP_TOKENS;

// It serves the requests that `settled` holds.
struct Call {
  TmaDescriptor settled_maps[2];
  Decoded<Half> settled;  // a plain cache's own rows, or decoded ones
  Cache cache;
  Chunk<Half> chunk;
  Queries queries;
  Plan plan;
  Partials parts;
  Output results;
};

DEVICE int settled_at(int length) { return HAS_PAGES ? min(SINKS + pages_at(length) * PAGE_TOKENS, length) : length; }

// A query sees the entries before `end`, but for `repeats` of them from `gap` on.
struct Sight {
  int gap, repeats, end;

  DEVICE bool sees(int entry) const { return entry < end && !(HAS_PAGES && u32(entry - gap) < repeats); }
};

// Which job a block has in a round. A request's last rows see the most tokens, so they come first, and the blocks take
// the jobs back and forth.
struct Place {
  int request, head, split, first_row;

  DEVICE Place(const Call& call, u32 round) {
    const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const u32 splits = IS_SPLIT ? call.plan.round_splits : 1, run = index / splits / call.cache.heads;
    const u32 runs = ceil_div(u32(call.queries.tokens) * HEAD_GROUP, ROWS);
    split = index % splits, head = index / splits % call.cache.heads;
    request = call.settled.first_request + run / runs, first_row = (runs - 1 - run % runs) * ROWS;
  }

  DEVICE bool exists(const Call& call) const { return request < call.settled.end_request; }
  DEVICE bool has_row(const Call& call, int row) const { return first_row + row < call.queries.tokens * HEAD_GROUP; }

  DEVICE u32 query_at(const Call& call, u32 row) const {
    const u32 token = request * call.queries.tokens + (first_row + row) / HEAD_GROUP;
    return (token * call.cache.heads + head) * HEAD_GROUP + (first_row + row) % HEAD_GROUP;
  }
};

struct Job : Place {
  Span span;
  bool is_causal;
  int rows;  // not positive if the request has too few new tokens
  int settled, repeats, entries, seen_by_all;
  int stride, tiles;  // the splits take the tiles in turn

  DEVICE Job(const Call& call, const Place& place)
      : Place(place), span(call.cache.requests[request].span), is_causal(call.queries.is_causal) {
    rows = min(call.queries.tokens_of(span) * HEAD_GROUP - first_row, ROWS);
    const int shortest = tokens_seen_by(0), longest = tokens_seen_by(ROWS - 1);
    settled = settled_at(longest), seen_by_all = settled_at(shortest);
    repeats = HAS_PAGES ? (pages_at(longest) - pages_at(shortest)) * PAGE_TOKENS : 0;
    entries = longest + repeats;
    stride = IS_SPLIT ? max(call.plan.busy_splits(steps_at(span.length)), 1) : 1;
    tiles = rows > 0 && split < stride ? ceil_div(steps_at(entries) - split, stride) : 0;
  }

  DEVICE int first_entry(int tile) const { return (split + tile * stride) * TILE_TOKENS; }
  DEVICE bool is_masked(int tile) const { return first_entry(tile) + TILE_TOKENS > seen_by_all; }

  DEVICE int tokens_seen_by(int row) const {
    return is_causal ? span.before + u32(first_row + min(row, max(rows - 1, 0))) / HEAD_GROUP + 1 : span.length;
  }

  // With the entries counted from `first`.
  DEVICE Sight sight_of(int row, int first) const {
    const int length = tokens_seen_by(row);
    return {settled_at(length) - first, repeats, length + repeats - first};
  }
};
