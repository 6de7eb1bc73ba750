// The settings by which a row of logits is sampled, and the arrays that give each row its own.
#pragma once
#include "common/exponential.cuh"

namespace metrale::decode {

// The host derives these from single numbers, in `sampling_numbers` of reference/decode.py.
struct Sampling {
  float factor;  // from a logit to a score in units of log 2; zero to take the best
  u32 top_k;     // zero for all
  u64 top_p;     // times 2^64; zero for all
  u64 seed;
};

// An array of floats or integers. Its type is no trait, so that a new mixture of types needs no compile.
struct SettingArray {
  const void* items;  // may be null
  u32 stride;         // zero if one item serves all rows
  int is_64_bit, is_signed;

  DEVICE u64 load(u32 row) const {
    if (!items) return 0;
    return is_64_bit ? static_cast<const u64*>(items)[row * stride] : static_cast<const u32*>(items)[row * stride];
  }

  DEVICE double as_real(u64 bits) const { return is_64_bit ? __longlong_as_double(bits) : __uint_as_float(bits); }
  DEVICE bool is_negative(u64 bits) const { return is_signed && bits >> (is_64_bit ? 63 : 31); }
};

struct SettingArrays {
  SettingArray temperature, top_k, top_p, seed;

  // Replaces each setting that has an array, by the host's arithmetic. False if the host would refuse one.
  DEVICE bool read(u32 row, u32 vocabulary, Sampling& sampling) const {
    // All four loads start before any is used.
    const u64 heat_bits = temperature.load(row), count = top_k.load(row);
    const u64 share_bits = top_p.load(row), seed_bits = seed.load(row);
    bool is_valid = true;
    if (temperature.items) {
      constexpr double LARGEST_FLOAT = 0x1.FFFFFEp127;
      const double heat = temperature.as_real(heat_bits);
      is_valid &= heat >= 0 && heat <= LARGEST_FLOAT;
      sampling.factor = heat < 1e-30 ? 0.f : LOG2_E / float(heat);
    }
    if (top_k.items) {
      is_valid &= !top_k.is_negative(count) && count <= 1ull << 31;
      sampling.top_k = count < vocabulary ? count : 0;
    }
    if (top_p.items) {
      const double share = top_p.as_real(share_bits);
      is_valid &= share > 0 && share <= 1;
      sampling.top_p = share == 1 ? 0 : max(__double2ull_rz(share * 0x1p64), 1ull);
    }
    if (seed.items) {
      is_valid &= !seed.is_negative(seed_bits);
      sampling.seed = seed_bits;
    }
    return is_valid;
  }
};

}  // namespace metrale::decode
