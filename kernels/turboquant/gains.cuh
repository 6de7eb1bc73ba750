// A key channel that varies far more than the others would take most of the codes' range. So each sequence has a power
// of two for each channel, its gain, which divides its keys and multiplies its queries. A slot holds their exponents.
// They follow from the first group alone, since a later token must not change a block that other requests share.
#pragma once
#include "kv/ring.cuh"

namespace metrale::turboquant {

// A float's bits rise with its logarithm, by 2^23 an octave.
constexpr int HALF_OCTAVE = 1 << 22, LARGEST_GAIN_EXPONENT = 10;

DEVICE float power_of_two(int exponent) { return __int_as_float(127 + exponent << 23); }

// A warp finds its first twelve bits, one after another.
template <int COUNT> DEVICE int rough_median(const int* values) {
  int own[ceil_div(COUNT, WARP)], median = 0;
#pragma unroll
  for (int i = 0; i < ceil_div(COUNT, WARP); ++i)
    own[i] = i * WARP + lane_id() < COUNT ? values[i * WARP + lane_id()] : ~0u >> 1;
#pragma unroll 1
  for (int bit = 1 << 30; bit >= 1 << 19; bit >>= 1) {
    int smaller = 0;
#pragma unroll
    for (const int value : own) smaller += value < (median | bit);
    if (__reduce_add_sync(ALL_LANES, smaller) <= COUNT / 2) median |= bit;
  }
  return median;
}

// A block finds them, or reads those that an earlier append found. It calls use(channel, exponent).
template <class F, class Use> DEVICE void for_each_gain(const kv::Slot<F>& slot, bool stores, Use use) {
  if (kv::groups_at(slot.of.request.before())) {
    for (int channel = threadIdx.x; channel < F::WIDTH; channel += kv::CODEC_THREADS)
      use(channel, slot.gains()[channel]);
    return;
  }
  // A channel's change from token to token is held against the median channel's size. Against its change, a prompt that
  // starts with one token repeated would give a third of the channels a gain.
  __shared__ alignas(16) typename F::Element rows[kv::GROUP_TOKENS][F::WIDTH];
  __shared__ int sizes[F::WIDTH], changes[F::WIDTH];
#pragma unroll
  for (int first = 0; first < F::WIDTH / 8; first += 4)
    if (const int token = threadIdx.x / 4, piece = first + threadIdx.x % 4; piece < F::WIDTH / 8)
      reinterpret_cast<uint4*>(rows[token])[piece] =
          reinterpret_cast<const uint4*>(slot.tokens(kv::KEYS).at(kv::EXACT_PREFIX + token))[piece];
  __syncthreads();
  for (int channel = threadIdx.x; channel < F::WIDTH; channel += kv::CODEC_THREADS) {
    const auto share_of = [&](int token) { return to_float(rows[token][channel]) * (1.f / kv::GROUP_TOKENS); };
    const auto bits_of = [](float sum) { return sum < __uint_as_float(INFINITY_BITS) ? __float_as_int(sum) : 0; };
    float size = fabsf(share_of(0)), change = 0.f;
#pragma unroll
    for (int token = 1; token < kv::GROUP_TOKENS; ++token)
      size += fabsf(share_of(token)), change += fabsf(share_of(token) - share_of(token - 1));
    sizes[channel] = bits_of(size), changes[channel] = bits_of(change);
  }
  __syncthreads();
  const int median = rough_median<F::COLUMNS>(sizes);
  for (int channel = threadIdx.x; channel < F::WIDTH; channel += kv::CODEC_THREADS) {
    const int excess = max(changes[channel] - median, 0) - HALF_OCTAVE;
    const int exponent = median ? min(max(excess >> 23, 0), LARGEST_GAIN_EXPONENT) : 0;
    if (stores) slot.gains()[channel] = exponent;
    use(channel, exponent);
  }
}

}  // namespace metrale::turboquant
