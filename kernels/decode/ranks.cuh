// A row of logits as a block of SAMPLE_THREADS sees it. A logit's rank is an integer of its width, in the same order.
#pragma once
#include "common/warp.cuh"

namespace metrale::decode {

constexpr int SAMPLE_THREADS = WARP * WARP, PIECE = 8;

template <class Element> struct LogitRow {
  static constexpr bool IS_WIDE = is_same<Element, float>;
  static constexpr u32 SIGN = IS_WIDE ? 0x80000000 : 0x8000;

  // NaN ranks lowest, and the two zeros alike.
  static DEVICE u32 rank_of(u32 bits) {
    constexpr u32 INFINITE = IS_WIDE ? INFINITY_BITS : is_same<Element, BF16> ? 0x7F80 : 0x7C00;
    const u32 size = bits & SIGN - 1;
    return size > INFINITE ? 0 : bits & SIGN ? SIGN - size : SIGN + size;
  }

  static DEVICE float logit_of(u32 rank) {
    return Floats<Element, 2>{rank >= SIGN ? rank - SIGN : 2 * SIGN - rank}.get(0);
  }

  static DEVICE u32 bits_of(Element logit) {
    if constexpr (IS_WIDE) return __float_as_uint(logit);
    else return logit.bits;
  }

  // Of two words, each a float or a pair of 16-bit floats. Ignores NaN.
  static DEVICE u32 max_words(u32 a, u32 b) {
    if constexpr (IS_WIDE) a = __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
    else if constexpr (is_same<Element, BF16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  struct alignas(16) Piece {
    static constexpr int WORDS = IS_WIDE ? PIECE : PIECE / 2;
    u32 words[WORDS];

    DEVICE u32 rank(int i) const { return rank_of(IS_WIDE ? words[i] : half_of(words[i / 2], i % 2)); }
    DEVICE u32 top_rank() const {
      u32 top = words[0];
#pragma unroll
      for (int i = 1; i < WORDS; ++i) top = max_words(top, words[i]);
      return rank_of(IS_WIDE ? top : u16(max_words(top, top >> 16)));
    }
  };

  const Element* logits;
  u32 size;

  DEVICE u32 rank(u32 id) const { return rank_of(bits_of(logits[id])); }

  // Calls visit(piece, its first id) for every `stride`-th piece from `first`, a multiple of PIECE. NaN follows `end`.
  template <class Visit> DEVICE void for_pieces(u32 first, u32 end, u32 stride, Visit visit) const {
    const u32 whole_end = u64(logits) % alignof(Piece) ? 0 : end / PIECE * PIECE;
    u32 id = first;
#pragma unroll 4
    for (; id < whole_end; id += stride * PIECE) visit(Piece(reinterpret_cast<const Piece&>(logits[id])), id);
#pragma unroll 1
    for (; id < end; id += stride * PIECE) {
      auto bits = [&](u32 i) { return id + i < end ? bits_of(logits[id + i]) : SIGN - 1; };
      Piece piece;
#pragma unroll
      for (int i = 0; i < Piece::WORDS; ++i) piece.words[i] = IS_WIDE ? bits(i) : bits(2 * i) | bits(2 * i + 1) << 16;
      visit(piece, id);
    }
  }
};

// Gives each lane the value of the last lane in the warp of its own number.
DEVICE u64 of_warps(u64 value) {
  __shared__ u64 values[WARP];
  __syncthreads();
  if (lane_id() == WARP - 1) values[threadIdx.x / WARP] = value;
  __syncthreads();
  return values[lane_id()];
}

DEVICE u64 max_across_block(u64 value) {
  auto across_warp = [](u64 own) {
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) own = max(own, __shfl_xor_sync(ALL_LANES, own, bit));
    return own;
  };
  return across_warp(of_warps(across_warp(value)));
}

}  // namespace metrale::decode
