// Quantises rows into a pool. Of the tokens that are bound for one place, only that of the highest position writes,
// and among equals the last, so no row is torn and timing decides nothing.
//
// Shapes: rows[token][HEAD_DIMS] of Traits::Element, in a Traits::Format. Position, Block and Held are the index types.
// Grid: `rank_tokens` has a thread for each token, and the others a warp. No barriers.
#pragma once
#include "formats/e4m3.cuh"
#include "fp8kv/pool.cuh"
#include "ptx/pdl.cuh"

namespace metrale::fp8kv {

// A token's place, and its rank among the tokens that compete for it. The highest wins.
struct Candidate {
  Place place;
  u64 rank;
};

// A window is a table of one column, which holds the request's slot.
template <class Traits> struct Tokens {
  IndexArray<typename Traits::Position> positions;
  IndexArray<typename Traits::Block> table;
  const bool* mask;  // may be null
  i64 capacity;      // in positions; at most 2^31
  int count, per_request;
  int ratio;  // positions to an entry, or 0 for a window

  DEVICE i64 position(int token) const { return mask && !mask[token] ? -1 : positions[token]; }

  // Ranked by position, and then by order in the call.
  DEVICE Candidate for_row(const Pool& pool, int token) const {
    const i64 at = position(token);
    if (at < 0) return {};
    if (at >= capacity) return {{Place::MISSING}};
    const u32 index = ratio ? u32(at) / ratio : u32(at) % pool.entries;
    return {pool.find(table, token / per_request, index), u64(at) << 32 | u32(token)};
  }

  // Ranked the other way, to find each slot's first token. One that follows its neighbour cannot be the first.
  DEVICE Candidate for_slot(const Pool& pool, int token) const {
    const Candidate own = for_row(pool, token), before = token ? for_row(pool, token - 1) : Candidate{};
    if (before.place.block == own.place.block && before.rank < own.rank) return {};
    return {{own.place.block, 0}, ~own.rank};
  }
};

// A hash table of the best rank for each place. It starts as zeros, and is at most half full.
struct BestRanks {
  struct Entry { u64 key, rank; };
  Entry* entries;  // null if the tokens are few enough to compare each with each
  int bits;

  DEVICE u64* of(const Pool& pool, Place place) const {
    const u32 key = pool.number_of(place) + 1;
    for (u32 i = key * 0x9E3779B1u >> (32 - bits);; i = (i + 1) & ((1u << bits) - 1)) {
      const u64 found = atomicCAS(&entries[i].key, u64(0), u64(key));
      if (found == 0 || found == key) return &entries[i].rank;
    }
  }

  // The whole warp calls this for one of the `count` tokens.
  template <class CandidateOf>
  DEVICE bool wins(const Pool& pool, const Candidate& own, int count, CandidateOf candidate_of) const {
    if (!own.place.exists()) return false;
    bool loses = false;
    if (entries) {
      if (lane_id() == 0) loses = *of(pool, own.place) > own.rank;
    } else {
      for (int token = lane_id(); token < count; token += WARP) {
        const Candidate other = candidate_of(token);
        loses |= other.place == own.place && other.rank > own.rank;
      }
    }
    return !__any_sync(ALL_LANES, loses);
  }
};

template <class Traits> struct WriteParams {
  Pool pool;
  Tokens<Traits> tokens;
  BestRanks of_rows, of_slots;
  IndexArray<typename Traits::Held> held;  // for a window, the position of each row
  typename Traits::Element* rows;
  bool* overflow;  // may be null
  float min_scale;
};

// Fills the hash tables.
template <class Traits> __global__ void rank_tokens(const WriteParams<Traits> params) {
  const Pool& pool = params.pool;
  if (thread_in_grid() >= params.tokens.count) return;
  const auto enter = [&](const BestRanks& ranks, const Candidate& own) {
    if (own.place.exists()) atomicMax(ranks.of(pool, own.place), own.rank);
  };
  enter(params.of_rows, params.tokens.for_row(pool, thread_in_grid()));
  if (is_given<typename Traits::Held>) enter(params.of_slots, params.tokens.for_slot(pool, thread_in_grid()));
}

// Empties each window from the first position that the tokens bring. It is emptied whole unless it holds the position
// before that one, since its rows are then another request's.
template <class Traits> __global__ void truncate_windows(const WriteParams<Traits> params) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = thread_in_grid() / WARP, entries = params.pool.entries;
  if (token >= params.tokens.count) return;
  const auto candidate_of = [&](int each) { return params.tokens.for_slot(params.pool, each); };
  const Candidate own = candidate_of(token);
  if (!params.of_slots.wins(params.pool, own, params.tokens.count, candidate_of)) return;

  auto* const ring = params.held.row(own.place.block);
  const int first = params.tokens.position(token);
  const bool continues = __any_sync(ALL_LANES, first > 0 && ring[(first - 1) % entries] == first - 1);
  for (int entry = lane_id(); entry < entries; entry += WARP) {
    const auto position = ring[entry];
    if (!continues) ring[entry] = -1;
    else if (position >= first) ring[entry] = position >= entries ? ROLLED_BACK : -1;
  }
}

// A warp's part in writing one row.
template <class Format, class Element> struct RowQuantizer {
  using Values = Floats<Element, PIECE>;
  template <int DIMS> using Source = Span<Values, DIMS, Format::IS_ALIGNED>;

  // As bits, where NaN is above infinity.
  static DEVICE u32 amax_of(const Values& values) {
    u32 amax = 0;
#pragma unroll
    for (int i = 0; i < PIECE; i++) amax = max(amax, __float_as_uint(values.get(i)) & 0x7FFFFFFF);
    return amax;
  }

  static DEVICE float scale_for(u32 amax_bits, float min_scale) {
    constexpr float TINY = 1e-12f;
    if (amax_bits >= INFINITY_BITS) return __uint_as_float(0x7FFFFFFF);
    const float amax = __uint_as_float(amax_bits);
    const float scale = fmaxf(amax > TINY ? amax / 448.f : TINY, min_scale);
    return Format::IS_UE8M0 ? __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & INFINITY_BITS) : scale;
  }

  static DEVICE CodePiece encode_piece(const Values& values, float scale) {
    CodePiece codes = {};
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
      const float value = values.get(i) / scale;
      const u32 code = value != value ? E4M3_NAN : encode_e4m3(fabsf(value)) | __float_as_uint(value) >> 31 << 7;
      codes.words[i / 4] |= code << i % 4 * 8;
    }
    return codes;
  }

  static DEVICE void write_codes(const Row<Format>& target, const Source<Format::CODE_DIMS>& row, float min_scale) {
    constexpr int SHARING = Format::IS_UE8M0 ? SLICE / PIECE : Format::CODE_PIECES;  // pieces to a scale
    u32 amax = 0;
    if constexpr (!Format::IS_UE8M0) {
      for (int piece = lane_id(); piece < Format::CODE_PIECES; piece += WARP)
        amax = max(amax, amax_of(row.load(piece)));
      amax = __reduce_max_sync(ALL_LANES, amax);
    }
    for (int first = 0; first < Format::CODE_PIECES; first += WARP) {
      const int piece = first + lane_id();
      const Values values = piece < Format::CODE_PIECES ? row.load(piece) : Values{};
      if constexpr (Format::IS_UE8M0) {
        amax = amax_of(values);
        for (int distance = 1; distance < SHARING; distance *= 2)
          amax = max(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
      }
      if (piece < Format::CODE_PIECES) {
        const float scale = scale_for(amax, min_scale);
        target.codes.store(piece, encode_piece(values, scale));
        if (piece % SHARING == 0) target.scales.store(piece, scale);
      }
    }
  }

  static DEVICE void write_rope(const Row<Format>& target, const Source<Format::ROPE_DIMS>& row) {
    for (int piece = lane_id(); piece < Format::ROPE_PIECES; piece += WARP) {
      const Values values = row.load(piece);
      HalfPiece rounded;
#pragma unroll
      for (int i = 0; i < PIECE / 2; i++) rounded.set_pair(i, values.get(2 * i), values.get(2 * i + 1));
      target.rope.store(piece, rounded);
    }
  }
};

template <class Traits> __global__ void write_rows(const WriteParams<Traits> params) {
  using Format = typename Traits::Format;
  using Quantizer = RowQuantizer<Format, typename Traits::Element>;
  pdl_launch_dependents();
  pdl_wait();
  const Pool& pool = params.pool;
  const int token = thread_in_grid() / WARP;
  if (token >= params.tokens.count) return;
  const auto candidate_of = [&](int each) { return params.tokens.for_row(pool, each); };
  const Candidate own = candidate_of(token);
  if (params.overflow && lane_id() == 0 && own.place.is_missing()) *params.overflow = true;
  if (!params.of_rows.wins(pool, own, params.tokens.count, candidate_of)) return;
  if constexpr (is_given<typename Traits::Held>)
    if (lane_id() == 0) params.held[pool.number_of(own.place)] = own.rank >> 32;
  auto* const row = params.rows + i64(token) * Format::HEAD_DIMS;
  Quantizer::write_codes(pool.row<Format>(own.place), {reinterpret_cast<u8*>(row)}, params.min_scale);
  Quantizer::write_rope(pool.row<Format>(own.place), {reinterpret_cast<u8*>(row + Format::CODE_DIMS)});
}

}  // namespace metrale::fp8kv
