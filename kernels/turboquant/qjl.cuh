// QJL's codes: two bits for each coordinate of a rotated unit vector, and the signs of a key's residual. A warp encodes
// or decodes one vector at a time, in float32.
//
// The KV format F gives the INNER and the OUTER centroid and the BOUNDARY between them. Its NORMALISER is
// 1 / sqrt(WIDTH), and its SIGN_WEIGHT makes the signs' estimate of the residual unbiased.
#pragma once
#include "common/warp.cuh"
#include "kv/view.cuh"

namespace metrale::turboquant {

// A float32 vector, of which lane l holds the dimensions l, l + 32, and so on.
template <int WIDTH> struct Spread {
  static constexpr int OWN = WIDTH / WARP;
  float at[OWN];

  template <class Function> static DEVICE Spread of(Function value_at) {
    Spread made;
#pragma unroll
    for (int i = 0; i < OWN; ++i) made.at[i] = value_at(i);
    return made;
  }

  template <class Float> static DEVICE Spread load(const Float* row) {
    return of([&](int i) { return to_float(row[i * WARP + lane_id()]); });
  }

  DEVICE Spread operator*(float factor) const { return of([&](int i) { return at[i] * factor; }); }

  DEVICE Spread flipped(const u32 (&sign_bits)[8]) const {
    return of([&](int i) { return sign_bits[i] >> lane_id() & 1 ? -at[i] : at[i]; });
  }

  DEVICE Spread hadamard() const {
    Spread x = of([&](int i) { return hadamard_across<WARP>(at[i]); });
#pragma unroll
    for (int bit = 1; bit < OWN; bit *= 2)
      x = of([&](int i) { return x.at[i ^ bit] + (i & bit ? -x.at[i] : x.at[i]); });
    return x;
  }

  // The format adds the upper half to the lower, again and again.
  DEVICE float sum() const {
    Spread x = *this;
#pragma unroll
    for (int half = OWN / 2; half; half /= 2) x = of([&](int i) { return x.at[i] + x.at[i ^ half]; });
#pragma unroll
    for (int half = WARP / 2; half; half /= 2) x.at[0] += __shfl_xor_sync(ALL_LANES, x.at[0], half);
    return x.at[0];
  }

  DEVICE float norm() const { return sqrtf(of([&](int i) { return at[i] * at[i]; }).sum()); }
};

// A word of norms is two FP16 values: the token's, then its residual's.
DEVICE float norm_in(u32 word) { return to_float(F16{u16(word)}); }
DEVICE float residual_norm_in(u32 word) { return to_float(F16{u16(word >> 16)}); }

// One head's keys or values. A request's keys are three regions of words, [codes | signs | norms], and its values are
// [codes | norms]. Each region is [head][capacity][words].
template <class F> struct Regions {
  using Vector = Spread<F::WIDTH>;
  static constexpr int CODE_WORDS = F::WIDTH / 16, SIGN_WORDS = F::WIDTH / 32;
  static constexpr float NEGLIGIBLE = 1e-12f;
  u32 *codes, *signs, *norms;

  DEVICE Regions(const kv::Sequence& of, kv::Side side) {
    const int sign_words = side == kv::KEYS ? SIGN_WORDS : 0;
    const i64 capacity = of.view.block_tokens.value, slots = of.view.heads * capacity, first = of.head * capacity;
    const i64 pitch = ceil_div(slots * (CODE_WORDS + sign_words + 1), 4) * 4;
    u32* words =
        reinterpret_cast<u32*>(side == kv::KEYS ? of.view.sides[0] : of.view.sides[1]) + of.request.number * pitch;
    codes = words + first * CODE_WORDS;
    signs = words + slots * CODE_WORDS + first * SIGN_WORDS;
    norms = words + slots * (CODE_WORDS + sign_words) + first;
  }

  static DEVICE int code_of(float x) { return (x >= -F::BOUNDARY) + (x >= 0.f) + (x >= F::BOUNDARY); }
  static DEVICE float centroid_of(int code) { return (code % 3 ? +F::INNER : +F::OUTER) * (code < 2 ? -1.f : 1.f); }
  static DEVICE float inverse_of(float norm) { return 1.f / (norm < NEGLIGIBLE ? 1.f : norm); }

  DEVICE void encode(const kv::View& view, kv::Side side, i64 position, Vector x) const {
    const float norm = x.norm();
    const bool is_zero = norm < NEGLIGIBLE;
    const Vector rotated = (x * inverse_of(norm)).flipped(view.sign_bits[0]).hadamard() * F::NORMALISER;
#pragma unroll
    for (int i = 0; i < Vector::OWN; ++i) {
      const u32 word = sum_across<1, 8>(u32(code_of(rotated.at[i])) << lane_id() % 16 * 2);
      if (lane_id() % 16 == 0) codes[position * CODE_WORDS + 2 * i + lane_id() / 16] = is_zero ? 0 : word;
    }
    float residual_norm = 0.f;
    if (side == kv::KEYS) {
      const Vector residual = Vector::of([&](int i) { return rotated.at[i] - centroid_of(code_of(rotated.at[i])); });
      residual_norm = residual.norm();
      const Vector turned = (residual * inverse_of(residual_norm)).flipped(view.sign_bits[1]).hadamard();
#pragma unroll
      for (int i = 0; i < Vector::OWN; ++i) {
        const u32 word = __ballot_sync(ALL_LANES, turned.at[i] >= 0.f);
        if (lane_id() == 0) signs[position * SIGN_WORDS + i] = is_zero || residual_norm < NEGLIGIBLE ? 0 : word;
      }
    }
    // A finite vector's norm saturates. Any other has rotated to NaN, which the norm takes on.
    const float kept = fmaf(rotated.at[0], 0.f, fminf(norm, LARGEST_F16));
    if (lane_id() == 0) norms[position] = is_zero ? 0 : round_to_pair<F16>(kept, residual_norm);
  }

  // A key comes out as the estimate whose product with a query is its score.
  DEVICE Vector decode(const kv::View& view, kv::Side side, i64 position) const {
    const u32 word = norms[position];
    Vector x = Vector::of([&](int i) {
      return centroid_of(codes[position * CODE_WORDS + 2 * i + lane_id() / 16] >> lane_id() % 16 * 2 & 3);
    });
    if (side == kv::KEYS) {
      auto sign_at = [&](int i) { return signs[position * SIGN_WORDS + i] >> lane_id() & 1 ? 1.f : -1.f; };
      const Vector direction = Vector::of(sign_at).hadamard().flipped(view.sign_bits[1]);
      const float size = residual_norm_in(word) * (F::SIGN_WEIGHT * F::NORMALISER);
      x = Vector::of([&](int i) { return fmaf(direction.at[i], size, x.at[i]); });
    }
    return x.hadamard().flipped(view.sign_bits[0]) * (norm_in(word) * F::NORMALISER);
  }
};

}  // namespace metrale::turboquant
