// RoPE turns dimension i of a head, the low one, together with i + half.
#pragma once
#include "common/types.cuh"

namespace metrale::decode {

// A fused product may give a head in runs of low dimensions, each followed by its high ones.
constexpr int ROPE_RUN = WARP / 2;

struct Angle {
  float cosine, sine;

  DEVICE float turned(float own, float other, bool is_high) const {
    return own * cosine + (is_high ? other : -other) * sine;
  }
};

struct RopeTables {
  const float *cosines, *sines;  // [positions][half]; null if there is no RoPE
  int positions;

  DEVICE Angle at(i64 position, int low, int half) const {
    const bool is_known = u64(position) < positions && low < half;
    const i64 index = position * half + low;
    return {is_known ? cosines[index] : __uint_as_float(~0u), is_known ? sines[index] : 0.f};
  }
};

}  // namespace metrale::decode
