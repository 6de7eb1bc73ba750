// The work of a block of prefill attention: first its share of the requests that are split, and then whole units of the
// others, each one KV head for ROWS of a request's queries.
#pragma once
#include "attention/stream_k.cuh"
#include "kv/ring.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::attention::prefill {

constexpr int CONSUMERS = 2, WARPGROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS, ROWS = CONSUMERS * WARPGROUP_ROWS;

template <class C> struct Work : UnitParts<C> {
  Range wanted, unmasked;  // the stored tokens that any query sees, and those that all do

  // A tile of exact tokens serves the queries of SPARE_TOKENS tokens.
  DEVICE int exact_tile_of(int row) const {
    return (this->row_in_request(row) / C::GQA_RATIO - u32(this->first_row) / C::GQA_RATIO) / kv::SPARE_TOKENS;
  }
  DEVICE int first_row_of_exact(int tile) const {
    return max(tile * kv::SPARE_TOKENS * C::GQA_RATIO - int(u32(this->first_row) % C::GQA_RATIO), 0);
  }
  DEVICE int exact_tiles() const { return this->has_exact() ? exact_tile_of(ROWS - 1) + 1 : 0; }
};

// The tiles of the chains from `chain` to before `end`, in order.
template <int CHAINS> struct TileOrder {
  const Tiles<CHAINS>& tiles;
  int chain, end, tile = chain < end ? tiles.first_of_chain(chain) : -1;

  DEVICE bool exists() const { return tile >= 0; }
  DEVICE int first_token() const { return tile * TILE_TOKENS; }  // negative at the end
  DEVICE bool starts_chain() const { return tile - CHAINS < tiles.begin; }
  DEVICE bool ends_chain() const { return tile + CHAINS >= tiles.end; }
  DEVICE void advance() { tile = !ends_chain() ? tile + CHAINS : ++chain < end ? tiles.first_of_chain(chain) : -1; }
};

// A whole warp uses it.
template <class C> class Scheduler {
  StreamK<C> stream;
  bool is_streaming;
  u32 wave = 0, units = ~0u;

  // A request's last rows see the most tokens, so they come first, and the blocks take the units back and forth.
  DEVICE UnitParts<C> next_whole(const Inputs& in, u32 block, u32 blocks) {
    const u32 index = wave * blocks + (wave % 2 ? blocks - 1 - block : block), heads = in.view.heads;
    ++wave;
    if (index >= units) return {};
    const auto load = [&](int number) { return in.request_for(number, C::GQA_RATIO, Route::WHOLE); };
    const auto units_of = [&](const kv::Request& request) { return query_tiles<C>(request, ROWS) * heads; };
    RequestLine line;
    const int number = line.find(in.batch.requests, load, units_of, [&](u64 total) { return units = total, index; });
    if (number == in.batch.requests) return {};
    const kv::Request request = line.request(number, load);
    const u32 own = index - line.at;
    const int first_row = (query_tiles<C>(request, ROWS) - 1 - own / heads) * ROWS;
    UnitParts<C> work = {{request, int(own % heads), first_row, min(request.count * C::GQA_RATIO - first_row, ROWS)}};
    work.tiles = work.find_tiles(in), work.end_part = work.parts();
    return work;
  }

 public:
  // The first `teams` blocks share the split requests.
  DEVICE Scheduler(const Inputs& in, u32 block, u32 teams) : is_streaming(C::SPLITS && block < teams) {
    if (is_streaming) stream.start(in, block, teams);
  }

  DEVICE Work<C> next(const Inputs& in, u32 block, u32 blocks) {
    UnitParts<C> parts;
    if (C::SPLITS && is_streaming) parts = stream.next(in), is_streaming = parts.rows;
    if (!C::SPLITS || !is_streaming) parts = next_whole(in, block, blocks);
    using F = typename C::Format;
    return {parts, parts.template stored_for_any<F>(in), parts.template stored_for_all<F>(in)};
  }
};

}  // namespace metrale::attention::prefill
