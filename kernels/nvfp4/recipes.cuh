// The recipes that turn 16 floats into a block. reference/nvfp4/recipes.py states the same
// arithmetic; every operation rounds once, in the order written.
//
// A recipe has global_scale(amax), and quantize(values, their largest magnitude, global scale),
// which returns the scale byte and leaves the values in units of codes.
#pragma once
#include "nvfp4/block.cuh"

namespace metrale::nvfp4 {

using Values = float[BLOCK];

// values /= divisor, rounded as IEEE division does, except that -0 comes out as +0.
template <class Source> DEVICE void divide(Values& values, float largest, float divisor) {
  // One correction of a product by the reciprocal is exact if nothing under- or overflows.
  // These bounds ensure that for every quotient that could decide a code or a sign.
  if (sizeof(Source) == 2 && divisor >= 0x1p-90f && divisor <= 0x1p14f && largest <= divisor * 0x1p20f) {
    const float reciprocal = 1.f / divisor;
#pragma unroll
    for (float& value : values) {
      const float guess = value * reciprocal;
      value = fmaf(fmaf(-guess, divisor, value), reciprocal, guess);
    }
  } else {
#pragma unroll
    for (float& value : values) value = value / divisor + 0.f;
  }
}

// values *= factor, except that -0 comes out as +0.
DEVICE void multiply(Values& values, float factor) {
#pragma unroll
  for (float& value : values) value = value * factor + 0.f;
}

DEVICE float amax_over(float amax, float span) { return amax > 0 ? amax / span : 1.f; }

struct Defaults {
  static constexpr bool TIES_DOWN = false;
  static constexpr float LEAST_GLOBAL_SCALE = 0x1p-140f;  // keeps later steps finite and non-zero
  DEVICE static float global_scale(float amax) { return amax_over(amax, 2688.f); }
};

template <class Source> struct ModelOpt : Defaults {
  DEVICE static u32 quantize(Values& values, float largest, float global) {
    const float wanted = largest / (6.f * global);
    const u32 scale = encode_e4m3(wanted == 0 ? 1.f : fmaxf(wanted, 0x1p-9f));
    divide<Source>(values, largest, decode_e4m3(scale) * global);
    return scale;
  }
};

template <class Source> struct CompressedTensors : Defaults {
  DEVICE static float narrow(float value) { return is_same<Source, BF16> ? to_float(round_to<BF16>(value)) : value; }

  DEVICE static float global_scale(float amax) {
    const float divisor = narrow(narrow(1.f / fmaxf(amax, 0x1p-126f)) * 2688.f);
    return isfinite(divisor) ? divisor : 1.f;
  }

  DEVICE static u32 quantize(Values& values, float largest, float global) {
    u32 scale = encode_e4m3(global * narrow(largest / 6.f));
    if (scale == 0) scale = encode_e4m3(.125f);
    divide<Source>(values, largest, decode_e4m3(scale) / global);
    return scale;
  }
};

template <class Source> struct TorchAO : Defaults {
  static constexpr float LEAST_GLOBAL_SCALE = 0x1p-121f;

  DEVICE static u32 quantize(Values& values, float largest, float global) {
    const u32 scale = encode_e4m3(fmaxf(largest / 6.f / global, 0x1p-6f));
    const float factor = 1.f / global / decode_e4m3(scale);
#pragma unroll
    for (float& value : values) value *= factor;  // this recipe alone keeps the sign of -0
    return scale;
  }
};

template <class Source> struct SingleLevel : Defaults {
  static constexpr bool TIES_DOWN = true;
  DEVICE static float global_scale(float) { return 1.f; }

  DEVICE static u32 quantize(Values& values, float largest, float) {
    const u32 scale = encode_e4m3(largest > 0 ? largest / 6.f : 1.f);
    multiply(values, scale ? 1.f / decode_e4m3(scale) : 0.f);
    return scale;
  }
};

template <class Source> struct Search : Defaults {
  DEVICE static float global_scale(float amax) { return amax_over(amax, 1536.f); }

  DEVICE static float squared_error(const Values& values, float scale) {
    const float reciprocal = 1.f / scale;
    float errors[BLOCK];
#pragma unroll
    for (int i = 0; i < BLOCK; i++) {
      const float size = fabsf(values[i]);
      const float error = fmaf(-nearest_e2m1(size * reciprocal), scale, size);  // the product is exact
      errors[i] = error * error;
    }
#pragma unroll
    for (int width = BLOCK / 2; width; width /= 2)
#pragma unroll
      for (int i = 0; i < width; i++) errors[i] += errors[i + width];
    return errors[0];
  }

  DEVICE static u32 quantize(Values& values, float largest, float global) {
#pragma unroll
    for (float& value : values) value /= global;
    // The best scale may round the largest value up, but not out of a 16-bit type that held it.
    const float ceiling = largest <= LARGEST_F16 ? LARGEST_F16 : LARGEST_BF16;
    largest /= global;
    const auto error_with = [&](u32 byte) {
      const float scale = decode_e4m3(byte);
      const bool overflows = nearest_e2m1(largest * (1.f / scale)) * (scale * global) > ceiling;
      const float error = squared_error(values, scale);
      return overflows ? __uint_as_float(INFINITY_BITS) : error;
    };
    const int usual = encode_e4m3(largest / 6.f);
    u32 best = max(encode_e4m3(largest / 4.f), 1u);
    float least = error_with(best);
#pragma unroll 1
    for (int offset = -2; offset <= 6; offset++) {
      const u32 scale = min(max(usual + offset, 1), int(E4M3_LARGEST));
      const float error = error_with(scale);
      if (error < least) least = error, best = scale;
    }
    multiply(values, 1.f / decode_e4m3(best));
    return best;
  }
};

// The bits of the largest magnitude: at least INFINITY_BITS if any value is not finite.
DEVICE u32 largest_bits(const Values& values) {
  float largest = 0;
#pragma unroll
  for (float value : values) largest = max_or_nan(largest, fabsf(value));
  return __float_as_uint(largest);
}

template <class Recipe, class Source> DEVICE Block quantize_block(const Floats<Source, BLOCK>& source, float global) {
  Values values;
#pragma unroll
  for (int i = 0; i < BLOCK; i++) values[i] = source.get(i);
  const u32 largest = largest_bits(values);
  if (largest >= INFINITY_BITS) return {{}, E4M3_NAN};

  Block block;
  block.scale = Recipe::quantize(values, __uint_as_float(largest), global);
#pragma unroll
  for (int i = 0; i < BLOCK / 2; i++)
    block.pairs[i] = encode_pair<Recipe::TIES_DOWN>(values[2 * i], values[2 * i + 1]);
  return block;
}

// code * scale, which Source holds exactly. That is how activations reach tensor cores that have no FP4.
template <class Recipe, class Source>
DEVICE Floats<Source, BLOCK> rounded_block(const Floats<Source, BLOCK>& source, float global) {
  return decode_block<Source>(quantize_block<Recipe>(source, global), [](float scale) { return scale; });
}

// Where the global scale comes from: itself or an amax, given by the host or read on the device.
struct ScaleSource {
  const float* on_device;
  float from_host;
  int is_amax;

  // The host cannot refuse a bad number that only the device sees, so it turns the results to NaN.
  template <class Recipe> DEVICE float global_scale() const {
    const float given = on_device ? *on_device : from_host;
    if (!isfinite(given) || given < 0 || (given == 0 && !is_amax)) return __uint_as_float(~0u >> 1);
    return fmaxf(is_amax ? Recipe::global_scale(given) : given, Recipe::LEAST_GLOBAL_SCALE);
  }
};

}  // namespace metrale::nvfp4
