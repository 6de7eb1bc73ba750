// The order of attention's sums, which every kernel follows. reference/attention/order.py is the specification.
//
// Tokens are cut into tiles by their position, and tile t belongs to chain t % CHAINS. A chain is one online softmax
// over its tiles, and the chains are merged in order. Tokens that a query does not see change none of its sums, so a
// kernel may visit any tiles beside those that it must.
#pragma once
#include "kv/view.cuh"

namespace metrale::attention {

constexpr int TILE_TOKENS = 128;

// The tiles that hold some tokens.
template <int CHAINS> struct Tiles {
  int begin, end;

  static DEVICE Tiles of(kv::Range tokens) {
    const int first = u32(tokens.begin) / TILE_TOKENS;
    return {first, tokens.end > tokens.begin ? int(ceil_div(u32(tokens.end), TILE_TOKENS)) : first};
  }

  DEVICE int count() const { return end - begin; }
  DEVICE int chains() const { return min(count(), CHAINS); }

  // Of the chains that have any, in their order. Its other tiles follow CHAINS apart.
  DEVICE int first_of_chain(int number) const {
    const int before_wrap = CHAINS - u32(begin) % CHAINS, wrapped = max(chains() - before_wrap, 0);
    return begin + (number < wrapped ? before_wrap + number : number - wrapped);
  }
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

}  // namespace metrale::attention
