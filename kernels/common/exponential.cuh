// Exponentials and logarithms, which reference/ex2.py and reference/elementary.py repeat exactly.
#pragma once
#include "common/types.cuh"

namespace metrale {

constexpr float LOG2_E = 0x1.715476p0f, LN_2 = 0x1.62e430p-1f;

// The GPU's own 2^x, in one instruction. Below 2^-126 it gives zero.
DEVICE float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 2^fraction, from -1/2 to 1/2.
DEVICE float exp2_near_zero(float fraction) {
  float power = 0x1.4258d8p-13f;
  power = fmaf(power, fraction, 0x1.5f44dcp-10f);
  power = fmaf(power, fraction, 0x1.3b2cc4p-7f);
  power = fmaf(power, fraction, 0x1.c6aed6p-5f);
  power = fmaf(power, fraction, 0x1.ebfbdcp-3f);
  power = fmaf(power, fraction, LN_2);
  return fmaf(power, fraction, 1.f);
}

// Within 2 units in the last place. NaN gives NaN.
DEVICE float exp2_of(float x) {
  const float clamped = min_or_nan(max_or_nan(x, -160.f), 160.f);
  constexpr float ROUNDER = 0x1.8p23f;
  const float shifted = clamped + ROUNDER, power = exp2_near_zero(clamped - (shifted - ROUNDER));
  // Two factors reach the subnormals and infinity, with one rounding.
  const int whole = __float_as_int(shifted) - __float_as_int(ROUNDER), half = whole >> 1;
  return power * __int_as_float(half + 127 << 23) * __int_as_float(whole - half + 127 << 23);
}

// The same in fewer instructions, for x below 127. Below -126.5 it gives zero.
DEVICE float exp2_of_negative(float x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
  const float clamped = max_or_nan(x, -127.f), shifted = clamped + ROUNDER;
  return exp2_near_zero(clamped - (shifted - ROUNDER)) * __uint_as_float(__float_as_uint(shifted) << 23);
}

DEVICE float exp_of(float x) { return exp2_of(x * LOG2_E); }

// 1 / x from 1 on, or 0 if that is 2^-125 or less. In this range one Newton step makes it exact, as it does inside the
// compiler's own division, whose branch for other ranges is left out.
DEVICE float reciprocal(float x) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return x >= 0x1p125f ? 0.f : fmaf(guess, fmaf(-x, guess, 1.f), guess);
}

DEVICE float sigmoid(float x) { return reciprocal(1.f + exp_of(-x)); }

// log(1 + t) + addend, for t from 0 to 1, by the series of 2 atanh(t / (2 + t)).
DEVICE float log1p_plus(float t, float addend) {
  const float ratio = t / (2.f + t), square = ratio * ratio;
  float series = 2.f / 15;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = fmaf(series, square, 2.f / odd);
  return fmaf(series, ratio, addend);
}

// log(1 + e^x)
DEVICE float softplus(float x) { return log1p_plus(exp_of(-fabsf(x)), max_or_nan(x, 0.f)); }

// log(x * 2^power), for a normal, positive x.
DEVICE float log_of_scaled(float x, float power) {
  const int bits = __float_as_int(x);
  return log1p_plus(__int_as_float(bits & 0x7FFFFF | 127 << 23) - 1.f, (power + float((bits >> 23) - 127)) * LN_2);
}

}  // namespace metrale
