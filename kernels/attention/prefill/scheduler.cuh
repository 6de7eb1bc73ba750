// The work of a block of prefill attention: first its share of the requests that are split, and then whole units of the
// others, each one KV head for ROWS of a request's queries.
#pragma once
#include "attention/prefill/expanded.cuh"
#include "attention/stream_k.cuh"
#include "kv/ring.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::attention::prefill {

constexpr int CONSUMERS = 2, WARPGROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS, ROWS = CONSUMERS * WARPGROUP_ROWS;

template <class C> struct Work : attention::Work<C> {
  Range wanted, unmasked;  // the stored tokens that any query sees, and those that all do
  Range expanded_tiles;    // the request's, in the workspace

  // Values that a query does not see may have to be replaced, which only expanding them does.
  DEVICE bool finds_expanded(int first_token) const {
    return expanded_tiles.contains(u32(first_token) / TILE_TOKENS) && unmasked.covers(first_token, TILE_TOKENS);
  }

  // A tile of exact tokens serves the queries of SPARE_TOKENS tokens.
  DEVICE int exact_tile_of(int row) const {
    return (this->row_in_request(row) / C::GQA_RATIO - u32(this->first_row) / C::GQA_RATIO) / kv::SPARE_TOKENS;
  }
  DEVICE int first_row_of_exact(int tile) const {
    return max(tile * kv::SPARE_TOKENS * C::GQA_RATIO - int(u32(this->first_row) % C::GQA_RATIO), 0);
  }
  DEVICE int exact_tiles() const { return this->has_exact() ? exact_tile_of(ROWS - 1) + 1 : 0; }
};

// A whole warp uses it.
template <class C> class Scheduler {
  using Parts = attention::Work<C>;
  StreamK<C> stream;
  bool is_streaming;
  u32 wave = 0, units = ~0u;

  // A request's last rows see the most tokens, so they come first, and the blocks take the units back and forth.
  DEVICE Parts next_whole(const Inputs& in, u32 block, u32 blocks) {
    const u32 index = wave * blocks + (wave % 2 ? blocks - 1 - block : block), heads = in.view.heads;
    ++wave;
    if (index >= units) return {};
    const auto load = [&](int number) { return in.request_for(number, C::GQA_RATIO, Route::WHOLE); };
    const auto units_of = [&](const kv::Request& request) { return query_tiles<C>(request, ROWS) * heads; };
    RequestScan scan;
    const int number =
        scan.find<C::SCAN_AHEAD>(in.batch.requests, load, units_of, [&](u64 total) { return units = total, index; });
    if (number == in.batch.requests) return {};
    const kv::Request request = scan.request(number, load);
    const u32 own = index - scan.at;
    const int first_row = (query_tiles<C>(request, ROWS) - 1 - own / heads) * ROWS;
    return Parts::whole(in, request, own % heads, first_row, ROWS);
  }

 public:
  // The first `resident` blocks share the split requests.
  DEVICE Scheduler(const Inputs& in, const Partials& partials, u32 block, u32 resident)
      : is_streaming(C::SPLITS && block < resident) {
    if (is_streaming) stream.start(in, partials, block, resident);
  }

  DEVICE Work<C> next(const Inputs& in, const ExpandedTiles& expanded, u32 block, u32 blocks) {
    Parts parts;
    if (C::SPLITS && is_streaming) parts = stream.next(in), is_streaming = parts.rows;
    if (!C::SPLITS || !is_streaming) parts = next_whole(in, block, blocks);
    using F = typename C::Format;
    return {parts, parts.template stored_for_any<F>(in), parts.template stored_for_all<F>(in),
            F::Expander::EXPANDS ? expanded.of<F>(in, parts.request, C::GQA_RATIO) : Range{}};
  }
};

}  // namespace metrale::attention::prefill
