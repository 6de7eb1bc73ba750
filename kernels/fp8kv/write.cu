// Encodes rows of ELEMENT into a pool. A warp takes one token. Of the tokens that are bound for
// one place, only the one of the highest rank writes, so no row is torn and timing decides nothing.
#include "ptx/pdl.cuh"
#include "fp8kv/pool.cuh"
#include "formats/e4m3.cuh"

struct Bid {
  Place place;
  u64 rank;  // the highest wins
};

// A window is a table of one column, which holds the request's slot.
struct Tokens {
  Indices<INDEX_0> positions;
  Indices<INDEX_1> table;
  const bool* mask;  // may be null
  i64 capacity;      // in positions; at most 2^31
  int count, per_request;
  int ratio;          // positions to an entry, or 0 for a window
  int bids_on_slots;  // to find each slot's first token, instead of each place's last

  DEVICE i64 position(int token) const { return mask && !mask[token] ? -1 : positions[token]; }

  DEVICE Bid bid(const Pool& pool, int token) const {
    const Bid own = bid_on_place(pool, token);
    if (!bids_on_slots) return own;
    // A token that follows its neighbour cannot be the first, so a long prompt makes only one bid.
    const Bid before = token ? bid_on_place(pool, token - 1) : Bid{};
    if (before.place.block == own.place.block && before.rank < own.rank) return {};
    return {{own.place.block, 0}, ~own.rank};
  }

  // Ranked by position, and then by order in the call.
  DEVICE Bid bid_on_place(const Pool& pool, int token) const {
    const i64 at = position(token);
    if (at < 0) return {};
    if (at >= capacity) return {{Place::MISSING}};
    const u32 index = ratio ? u32(at) / ratio : u32(at) % pool.entries;
    return {pool.find(table, token / per_request, index), u64(at) << 32 | u32(token)};
  }
};

// A hash table of the best rank for each place. It starts as zeros, and is at most half full.
struct Claims {
  struct Claim { u64 key, rank; };
  Claim* claims;  // null if the tokens are few enough to compare each with each
  int bits;

  DEVICE u64* best_rank(const Pool& pool, Place place) const {
    const u32 key = pool.number_of(place) + 1;
    for (u32 i = key * 0x9E3779B1u >> (32 - bits);; i = (i + 1) & ((1u << bits) - 1)) {
      const u64 found = atomicCAS(&claims[i].key, u64(0), u64(key));
      if (found == 0 || found == key) return &claims[i].rank;
    }
  }
};

extern "C" __global__ void claim(const Pool pool, const Tokens tokens, const Claims claims) {
  if (thread_in_grid() >= tokens.count) return;
  const Bid bid = tokens.bid(pool, thread_in_grid());
  if (bid.place.exists()) atomicMax(claims.best_rank(pool, bid.place), bid.rank);
}

DEVICE bool is_outbid(const Pool& pool, const Tokens& tokens, const Claims& claims, const Bid& own) {
  bool is_beaten = false;
  if (claims.claims) {
    if (lane_id() == 0) is_beaten = *claims.best_rank(pool, own.place) > own.rank;
  } else {
    for (int token = lane_id(); token < tokens.count; token += WARP) {
      const Bid other = tokens.bid(pool, token);
      is_beaten |= other.place == own.place && other.rank > own.rank;
    }
  }
  return __any_sync(ALL_LANES, is_beaten);
}

using Values = Floats<ELEMENT, PIECE>;

// As bits, where NaN is above infinity.
DEVICE u32 amax_of(const Values& values) {
  u32 amax = 0;
#pragma unroll
  for (int i = 0; i < PIECE; i++) amax = max(amax, __float_as_uint(values.get(i)) & 0x7FFFFFFF);
  return amax;
}

DEVICE float scale_for(u32 amax_bits, float min_scale) {
  constexpr float TINY = 1e-12f;
  if (amax_bits >= INFINITY_BITS) return __uint_as_float(0x7FFFFFFF);
  const float amax = __uint_as_float(amax_bits);
  const float scale = fmaxf(amax > TINY ? amax / 448.f : TINY, min_scale);
  return UE8M0 ? __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & INFINITY_BITS) : scale;
}

DEVICE CodePiece encode_piece(const Values& values, float scale) {
  CodePiece codes = {};
#pragma unroll
  for (int i = 0; i < PIECE; i++) {
    const float value = values.get(i) / scale;
    const u32 code = value != value ? E4M3_NAN : encode_e4m3(fabsf(value)) | __float_as_uint(value) >> 31 << 7;
    codes.words[i / 4] |= code << i % 4 * 8;
  }
  return codes;
}

DEVICE void write_codes(const Row& target, const Span<Values, CODE_DIMS>& row, float min_scale) {
  constexpr int SHARING = UE8M0 ? SCALE_GROUP / PIECE : CODE_PIECES;  // pieces to a scale
  u32 amax = 0;
  if constexpr (!UE8M0) {
    for (int piece = lane_id(); piece < CODE_PIECES; piece += WARP) amax = max(amax, amax_of(row.load(piece)));
    amax = __reduce_max_sync(ALL_LANES, amax);
  }
  for (int first = 0; first < CODE_PIECES; first += WARP) {
    const int piece = first + lane_id();
    const Values values = piece < CODE_PIECES ? row.load(piece) : Values{};
    if constexpr (UE8M0) {
      amax = amax_of(values);
      for (int distance = 1; distance < SHARING; distance *= 2)
        amax = max(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
    }
    if (piece < CODE_PIECES) {
      const float scale = scale_for(amax, min_scale);
      target.codes.store(piece, encode_piece(values, scale));
      if (piece % SHARING == 0) target.scales.store(piece, scale);
    }
  }
}

DEVICE void write_rope(const Row& target, const Span<Values, ROPE_DIMS>& row) {
  for (int piece = lane_id(); piece < ROPE_PIECES; piece += WARP) {
    const Values values = row.load(piece);
    HalfPiece rounded;
#pragma unroll
    for (int i = 0; i < PIECE / 2; i++) rounded.set_pair(i, values.get(2 * i), values.get(2 * i + 1));
    target.rope.store(piece, rounded);
  }
}

// Empties each window from the first position that the tokens bring. It is emptied whole unless it holds the position
// before that one, since its rows are then another request's. `held` has the position of each row.
extern "C" __global__ void truncate_windows(const Pool pool, const Tokens tokens, const Claims claims,
                                            const Indices<INDEX_2> held) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = thread_in_grid() / WARP;
  if (token >= tokens.count) return;
  const Bid bid = tokens.bid(pool, token);
  if (!bid.place.exists() || is_outbid(pool, tokens, claims, bid)) return;

  INDEX_2* const ring = held.row(bid.place.block);
  const int first = tokens.position(token);
  const bool continues = __any_sync(ALL_LANES, first > 0 && ring[(first - 1) % pool.entries] == first - 1);
  for (int entry = lane_id(); entry < pool.entries; entry += WARP) {
    const INDEX_2 position = ring[entry];
    if (!continues) ring[entry] = -1;
    else if (position >= first) ring[entry] = position >= pool.entries ? ROLLED_BACK : -1;
  }
}

// `held` is given for a window. `overflow` may be null.
extern "C" __global__ void write_rows(const Pool pool, const Tokens tokens, const Claims claims,
                                      const Indices<INDEX_2> held, ELEMENT* rows, bool* overflow, float min_scale) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = thread_in_grid() / WARP;
  if (token >= tokens.count) return;
  const Bid bid = tokens.bid(pool, token);
  if (overflow && lane_id() == 0 && bid.place.is_missing()) *overflow = true;
  if (!bid.place.exists() || is_outbid(pool, tokens, claims, bid)) return;
  if (held.is_given() && lane_id() == 0) held[pool.number_of(bid.place)] = bid.rank >> 32;
  ELEMENT* row = rows + i64(token) * HEAD_DIMS;
  write_codes(pool.row(bid.place), {reinterpret_cast<u8*>(row)}, min_scale);
  write_rope(pool.row(bid.place), {reinterpret_cast<u8*>(row + CODE_DIMS)});
}
