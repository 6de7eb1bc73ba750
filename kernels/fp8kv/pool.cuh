// A pool of rows in blocks, as three strided arrays, and the block tables that lead to a row.
#pragma once
#include "common/index_array.cuh"
#include "fp8kv/format.cuh"

namespace metrale::fp8kv {

// In a window's `held` positions: a row that is gone, because a token that was later rolled back replaced it.
constexpr int ROLLED_BACK = -0x7FFFFFFF - 1;

// A negative index or id asks for no row. One past the end asks for a row that is missing, which is an error.
struct Place {
  static constexpr int NONE = -1, MISSING = -2;
  int block = NONE, entry = 0;

  DEVICE bool exists() const { return block >= 0; }
  DEVICE bool is_missing() const { return block == MISSING; }
  DEVICE bool operator==(Place other) const { return block == other.block && entry == other.entry; }
};

// COUNT values, `stride` bytes apart, that move as pieces. Past the last one, loads give zeros.
template <class Piece, int COUNT, bool IS_ALIGNED> struct Span {
  static constexpr int VALUE_BYTES = sizeof(Piece) / PIECE;
  u8* start;
  i64 stride = VALUE_BYTES;

  // Calls use(byte in memory, its word in the piece, its shift in that word).
  template <class Use> DEVICE void for_each_byte(int piece, Use use) const {
#pragma unroll
    for (int i = 0; i < PIECE * VALUE_BYTES; i++) {
      const int value = piece * PIECE + i / VALUE_BYTES;
      if (value < COUNT) use(start[value * stride + i % VALUE_BYTES], i / 4, i % 4 * 8);
    }
  }

  DEVICE Piece load(int piece) const {
    Piece values = {};
    if constexpr (IS_ALIGNED) values = reinterpret_cast<const Piece*>(start)[piece];
    else for_each_byte(piece, [&](u8 byte, int word, int shift) { values.words[word] |= u32(byte) << shift; });
    return values;
  }

  DEVICE void store(int piece, const Piece& values) const {
    if constexpr (IS_ALIGNED) reinterpret_cast<Piece*>(start)[piece] = values;
    else for_each_byte(piece, [&](u8& byte, int word, int shift) { byte = u8(values.words[word] >> shift); });
  }
};

// A row's scales, each found by a piece of the codes that it multiplies.
template <class Format> struct Scales {
  u8* start;
  i64 stride;

  DEVICE u8& byte_for(u32 piece) const { return start[piece / (SLICE / PIECE) * (Format::IS_ALIGNED ? 1 : stride)]; }

  // As stored, so that nothing waits for the load until `decode_scale`.
  DEVICE u32 load(int piece) const {
    if constexpr (Format::IS_UE8M0) return byte_for(piece);
    else if constexpr (Format::IS_ALIGNED) return *reinterpret_cast<const u32*>(start);
    else return start[0] | start[1] << 8 | start[2] << 16 | u32(start[3]) << 24;
  }

  DEVICE void store(int piece, float scale) const {
    const u32 bits = __float_as_uint(scale);
    if constexpr (Format::IS_UE8M0) byte_for(piece) = u8(bits >> 23);
    else if constexpr (Format::IS_ALIGNED) *reinterpret_cast<u32*>(start) = bits;
    else for (int i = 0; i < 4; i++) start[i] = u8(bits >> 8 * i);
  }
};

// The span or the scales that another lane has.
template <class Format, class Part> DEVICE Part in_lane(const Part& own, int lane) {
  void* start = __cvta_global_to_generic(__shfl_sync(ALL_LANES, u64(__cvta_generic_to_global(own.start)), lane));
  return {static_cast<u8*>(start), Format::IS_ALIGNED ? 0 : __shfl_sync(ALL_LANES, own.stride, lane)};
}

template <class Format> struct Row {
  Span<CodePiece, Format::CODE_DIMS, Format::IS_ALIGNED> codes;
  Span<HalfPiece, Format::ROPE_DIMS, Format::IS_ALIGNED> rope;
  Scales<Format> scales;
};

// Never written. Read as any part of a row, it decodes to zeros.
template <int DIMS> alignas(16) __device__ u8 zero_row[2 * DIMS + 2];

// One of a pool's three arrays. Strides are in bytes.
struct StridedArray {
  u8* base;
  i64 block_stride, entry_stride, value_stride;

  DEVICE u8* row(Place place) const { return base + u32(place.block) * block_stride + u32(place.entry) * entry_stride; }
};

struct Pool {
  StridedArray codes, rope, scales;
  int blocks, entries;

  DEVICE Place place(i64 block, int entry) const {
    return {block < 0 ? Place::NONE : block < blocks ? int(block) : Place::MISSING, entry};
  }
  DEVICE int number_of(Place place) const { return place.block * entries + place.entry; }

  // Where a request keeps the entry of this index. With no table, the index counts through the pool.
  template <class Int> DEVICE Place find(const IndexArray<Int>& table, int request, i64 index) const {
    if (u64(index) >= u64(is_given<Int> ? table.columns : blocks) * entries) return {};
    const u32 column = u32(index) / entries;
    if constexpr (is_given<Int>) return place(table.row(request)[column], u32(index) % entries);
    else return place(column, u32(index) % entries);
  }

  template <class Format> DEVICE Row<Format> row(Place place) const {
    return {{codes.row(place), codes.value_stride}, {rope.row(place), rope.value_stride},
            {scales.row(place), scales.value_stride}};
  }

  // Spares the loads a branch, at whose end the compiler tends to wait for them.
  template <class Format> DEVICE Row<Format> row_or_zeros(Place place) const {
    u8* const zeros = zero_row<Format::HEAD_DIMS>;
    return place.exists() ? row<Format>(place) : Row<Format>{{zeros, 0}, {zeros, 0}, {zeros, 0}};
  }
};

}  // namespace metrale::fp8kv
