// The experts' epilogue: global scales, the activation and the store.
//
// A lane's fragment is its sums of rows g, g + 8, g + 16 and g + 24 of a strip of 32. The rows of an expert are stored
// so that those are four neighbouring outputs or, if it is gated, the gates of two neighbouring outputs and then their
// ups. So a lane finishes its fragments alone.
#pragma once
#include "decode/elementwise.cuh"
#include "formats/global_scale.cuh"
#include "formats/weights/layouts.cuh"

namespace metrale::moe {

constexpr int STRIP_FRAGMENTS = STRIP_ROWS / 4;
using Fragment = Vector<float, 4>;

template <class Half> DEVICE uint2 round_fragment(const Fragment& fragment) {
  return {round_to_pair<Half>(fragment.at[0], fragment.at[1]), round_to_pair<Half>(fragment.at[2], fragment.at[3])};
}

// Stores without a branch.
#define STORE_IF(type, values) "{.reg .pred go; setp.ne.u32 go, %0, 0; @go st.global" type " [%1], " values ";}"
DEVICE void store_if(u32 wanted, void* place, u32 value) {
  asm volatile(STORE_IF(".u32", "%2")::"r"(wanted), "l"(place), "r"(value));
}
DEVICE void store_if(u32 wanted, void* place, uint2 value) {
  asm volatile(STORE_IF(".v2.u32", "{%2, %3}")::"r"(wanted), "l"(place), "r"(value.x), "r"(value.y));
}
DEVICE void store_if(u32 wanted, void* place, Fragment value) {
  asm volatile(STORE_IF(".v4.f32", "{%2, %3, %4, %5}")
               ::"r"(wanted), "l"(place), "f"(value.at[0]), "f"(value.at[1]), "f"(value.at[2]), "f"(value.at[3]));
}

// What is stored: the scaled sums as they are or rounded, or an activation of them.
enum Outcome { FLOAT32, ROUNDED, RELU2, SILU };

template <class Traits> struct ExpertEpilogue {
  using Half = typename Traits::Element;
  static constexpr Outcome OUTCOME = Traits::OUTCOME;
  static constexpr bool IS_GATED = Traits::IS_GATED;

  void *y, *gates;         // [row][width]; gates only when they are stored apart
  const Fragment* scales;  // the weights' global scales, [expert][fragment]; null means 1
  GlobalScale x_scale;
  int divides, width, expert_strips;
  float clamp;

  struct Loaded {
    Fragment weight_scales;
    float x_scale;
  };

  // Fragments are counted within their expert.
  DEVICE Loaded load(int expert, int fragment) const {
    const int count = expert_strips * STRIP_FRAGMENTS;
    return {scales ? scales[i64(expert) * count + min(fragment, count - 1)] : Fragment{1, 1, 1, 1}, x_scale.of_row(0)};
  }

  DEVICE Fragment multipliers(const Loaded& loaded) const {
    const GlobalScale weight_scale = {nullptr, 0, divides};
    constexpr float SHRINK = Traits::Weights::SHRINK;
    Fragment factors;
#pragma unroll
    for (int i = 0; i < 4; i++)
      factors.at[i] = x_scale.apply(weight_scale.apply(SHRINK, loaded.weight_scales.at[i]), loaded.x_scale);
    return factors;
  }

  DEVICE float activate(float z, float up = 1.f) const {
    z = min_or_nan(z, clamp);
    if (OUTCOME == SILU) return decode::swiglu(z, up);
    const float positive = max_or_nan(z, 0.f);
    return positive * positive * up;
  }

  DEVICE float gated(float gate, float up) const { return activate(gate, min_or_nan(max_or_nan(up, -clamp), clamp)); }

  DEVICE static Fragment scaled(const Fragment& sums, const Fragment& factors) {
    return {sums.at[0] * factors.at[0], sums.at[1] * factors.at[1],
            sums.at[2] * factors.at[2], sums.at[3] * factors.at[3]};
  }

  DEVICE bool exists(int fragment) const { return fragment * (IS_GATED ? 2 : 4) < width; }

  // The value is made even if it is not `wanted`, which lets the compiler interleave many calls.
  DEVICE void store(int row, int fragment, const Fragment& result, bool wanted = true) const {
    const float(&z)[4] = result.at;
    const auto pair = [](float first, float second) { return round_to_pair<Half>(first, second); };
    const auto put = [&](void* matrix, auto value) {
      const u32 pitch = u32(width) / (IS_GATED ? 2 : 4) * sizeof(value);
      store_if(wanted, static_cast<u8*>(matrix) + fragment * sizeof(value) + u64(u32(row)) * pitch, value);
    };
    if constexpr (OUTCOME == FLOAT32) put(y, result);
    else if constexpr (IS_GATED && OUTCOME == ROUNDED) put(gates, pair(z[0], z[1])), put(y, pair(z[2], z[3]));
    else if constexpr (IS_GATED) put(y, pair(gated(z[0], z[2]), gated(z[1], z[3])));
    else if constexpr (OUTCOME == ROUNDED) put(y, round_fragment<Half>(result));
    else put(y, round_fragment<Half>({activate(z[0]), activate(z[1]), activate(z[2]), activate(z[3])}));
  }
};

}  // namespace metrale::moe
