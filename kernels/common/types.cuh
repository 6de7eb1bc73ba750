// Integer names, the two 16-bit float types, and conversions. No CUDA header is needed.
#pragma once

namespace metrale {

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct BF16 { u16 bits; };
struct F16 { u16 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Conditional = typename Choice<FIRST, A, B>::Type;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 INFINITY_BITS = 0x7F800000;
#define NOT_A_NUMBER __uint_as_float(0x7FFFFFFF)  // the one that arithmetic gives
constexpr float LARGEST_F16 = 65504.f, LARGEST_BF16 = 0x1.FEp127f;

template <class Int> __host__ DEVICE constexpr Int ceil_div(Int a, int b) { return (a + b - 1) / b; }

DEVICE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE int lane_id() { return threadIdx.x % WARP; }

// Tells the compiler that the whole warp agrees, so that branches on the value do not diverge.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_id() { return uniform(threadIdx.x / WARP); }

// Hides where a value came from, so that it is kept in a register and not recomputed in a loop.
DEVICE u32 opaque(u32 value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

// The reverse: what follows from it is worked out anew, where there are no registers to keep that.
DEVICE int lane_id_again() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// (a & b) | c in one instruction; the compiler spends two when b and c are constants.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE u32 and_xor(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The bits of a where the mask is set, and of b elsewhere.
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(a), "r"(b));
  return result;
}

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(BF16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(F16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Unlike fminf and fmaxf, these pass a NaN on.
DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// To nearest, ties to even.
template <class Float> DEVICE Float round_to(float value) {
  Float narrow;
  if constexpr (is_same<Float, BF16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  else if constexpr (is_same<Float, F16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  else narrow = value;
  return narrow;
}

// A pair is two 16-bit floats in one register, the first in the low half.
template <class Half> DEVICE u32 round_to_pair(float first, float second) {
  u32 pair;
  if constexpr (is_same<Half, BF16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <class Half> DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_same<Half, BF16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Written as an FMA with -0, because sm_80 has no BF16 multiply.
template <class Half> DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<Half>(a, b, 0x80008000); }

// One half of a pair, in both halves. The compiler folds this into the operand of the next multiply.
DEVICE u32 repeat_half(u32 pair, bool high) {
  u32 result;
  if (high) asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi};}" : "=r"(result) : "r"(pair));
  else asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo};}" : "=r"(result) : "r"(pair));
  return result;
}

// Unlike a shift, this folds into the instruction that uses it.
DEVICE u16 half_of(u32 word, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[high];
}

// COUNT consecutive values, moved with 16-byte accesses.
template <class Value, int COUNT> struct alignas(16) Vector { Value at[COUNT]; };

// The same for floats, held as whole words so that 16-bit values stay two to a register.
template <class Float, int COUNT> struct alignas(16) Floats {
  u32 words[COUNT * sizeof(Float) / 4];

  DEVICE float get(int i) const {
    if constexpr (sizeof(Float) == 4) return __uint_as_float(words[i]);
    else if constexpr (is_same<Float, BF16>)
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    else return to_float(Float{u16(words[i / 2] >> i % 2 * 16)});
  }

  DEVICE void set_pair(int pair, float first, float second) {
    if constexpr (sizeof(Float) == 2) words[pair] = round_to_pair<Float>(first, second);
    else words[2 * pair] = __float_as_uint(first), words[2 * pair + 1] = __float_as_uint(second);
  }
};

// Keeps the compiler from recomputing a value, or moving its uses across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Item, int COUNT> DEVICE void pin(Item (&items)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(items[i]);
}

}  // namespace metrale
