// What attention reads: a view of a pool, a batch, queries and a mask. It owns none of them.
#pragma once
#include "attention/mask.cuh"
#include "attention/order.cuh"
#include "ptx/tma.cuh"

namespace metrale::attention {

// A request's rows for one KV head decide its route, which changes no result. With few it goes to the decode kernel.
// The prefill kernel splits its tokens among the blocks, unless it has rows enough to keep them busy, or no more
// than `short_tiles`. Among long requests' chains, short ones would leave some blocks with a whole chain too many.
enum class Route { DECODE, SPLIT, WHOLE };
struct Routing { int least_split_rows, least_whole_rows, short_tiles; };

struct Inputs {
  kv::View view;
  kv::Batch batch;
  kv::NewTokens fresh;  // written already, but perhaps not yet to a ring
  const void* queries;  // [token][head][WIDTH]
  const float* sinks;   // [head]; may be null
  Mask mask;
  SoftCap cap;
  float factor;  // from a product to a score in units of log 2
  Routing routing;

  DEVICE kv::Request request(int number) const { return batch.request(number, mask.is_causal); }

  // The shortest length whose exact tokens a slot must have.
  DEVICE int shortest(const kv::Request& request) const { return mask.is_causal ? request.before() : request.length; }

  // No fewer than any one of its queries has.
  DEVICE int tiles_of(const kv::Request& request) const {
    return ceil_div(u32(min(request.length, mask.window + TILE_TOKENS - 1)), TILE_TOKENS);
  }

  DEVICE Route route_of(const kv::Request& request, int gqa_ratio) const {
    const int rows = request.count * gqa_ratio;
    if (rows < routing.least_split_rows) return Route::DECODE;
    return rows >= routing.least_whole_rows || tiles_of(request) <= routing.short_tiles ? Route::WHOLE : Route::SPLIT;
  }

  // With no queries if it takes another route, or is past the last.
  DEVICE kv::Request request_for(int number, int gqa_ratio, Route route) const {
    kv::Request found = request(min(number, batch.requests - 1));
    if (number >= batch.requests || route_of(found, gqa_ratio) != route) found.count = 0;
    return found;
  }
};

// On Hopper: of the keys and the values in a format that stores rows, or of the slots in one with a ring.
struct Descriptors { TmaDescriptor sides[2]; };

// Neighbouring rows of one KV head's queries. GQA: its rows are its GQA_RATIO query heads, token by token.
template <int GQA_RATIO> struct QueryTile {
  kv::Request request;
  int head, first_row, rows;

  DEVICE bool has_queries_of(const QueryTile& other) const {
    return request.first_token == other.request.first_token && request.slot == other.request.slot &&
           head == other.head && first_row == other.first_row && rows == other.rows;
  }

  // Spare rows of the tensor core repeat the last.
  DEVICE u32 row_in_request(int row) const { return first_row + min(row, rows - 1); }
  DEVICE int query_head(int row) const { return head * GQA_RATIO + row_in_request(row) % GQA_RATIO; }
  DEVICE u32 query_at(const Inputs& in, int row) const {
    return (request.first_token + row_in_request(row) / GQA_RATIO) * in.view.heads * GQA_RATIO + query_head(row);
  }

  template <class F> DEVICE auto query(const Inputs& in, int row) const {
    return static_cast<const typename F::Element*>(in.queries) + u64(query_at(in, row)) * F::WIDTH;
  }

  DEVICE Range visible_to(const Inputs& in, int row) const {
    return in.mask.visible_to(request, row_in_request(row) / GQA_RATIO);
  }

  // The same, among the tokens that format F keeps in its blocks.
  template <class F> DEVICE Range stored_for(const Inputs& in, int row) const { return F::stored(visible_to(in, row)); }
  template <class F> DEVICE Range stored_for_any(const Inputs& in) const {
    return {stored_for<F>(in, 0).begin, stored_for<F>(in, rows - 1).end};
  }
  template <class F> DEVICE Range stored_for_all(const Inputs& in) const {
    return {stored_for<F>(in, rows - 1).begin, stored_for<F>(in, 0).end};
  }

  DEVICE kv::Sequence sequence(const Inputs& in) const { return {in.view, in.batch, in.fresh, request, head}; }
};

}  // namespace metrale::attention
