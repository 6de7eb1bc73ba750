// Exponentials and logarithms from plain arithmetic, which reference/elementary.py repeats exactly.
// The GPU's own approximations cannot be reproduced on a CPU.
#pragma once
#include "common/types.cuh"

// Within 2 units in the last place. NaN gives NaN.
DEVICE float exp2_of(float x) {
  const float clamped = min_or_nan(max_or_nan(x, -160.f), 160.f);
  constexpr float ROUNDER = 0x1.8p23f;
  const float shifted = clamped + ROUNDER, fraction = clamped - (shifted - ROUNDER);
  float power = 0x1.4258d8p-13f;
  power = fmaf(power, fraction, 0x1.5f44dcp-10f);
  power = fmaf(power, fraction, 0x1.3b2cc4p-7f);
  power = fmaf(power, fraction, 0x1.c6aed6p-5f);
  power = fmaf(power, fraction, 0x1.ebfbdcp-3f);
  power = fmaf(power, fraction, 0x1.62e430p-1f);
  power = fmaf(power, fraction, 1.f);
  // Two factors reach the subnormals and infinity, with one rounding.
  const int whole = __float_as_int(shifted) - __float_as_int(ROUNDER), half = whole >> 1;
  return power * __int_as_float(half + 127 << 23) * __int_as_float(whole - half + 127 << 23);
}

DEVICE float exp_of(float x) { return exp2_of(x * 0x1.715476p0f); }

// 1 / (1 + e^-x), or 0 if that is 2^-125 or less. In this range one Newton step makes the reciprocal exact, as it
// does inside the compiler's own division, whose branch for other ranges is left out.
DEVICE float sigmoid(float x) {
  const float denominator = 1.f + exp_of(-x);
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(denominator));
  return denominator >= 0x1p125f ? 0.f : fmaf(guess, fmaf(-denominator, guess, 1.f), guess);
}

// log(1 + e^x), by the series of log(1 + t) = 2 atanh(t / (2 + t)) for t = e^-|x|.
DEVICE float softplus(float x) {
  const float t = exp_of(-fabsf(x)), ratio = t / (2.f + t), square = ratio * ratio;
  float series = 2.f / 15;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = fmaf(series, square, 2.f / odd);
  return fmaf(series, ratio, max_or_nan(x, 0.f));
}
