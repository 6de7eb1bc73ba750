// Encodes and decodes the QJL format, and rotates queries for it, in float32. A warp takes one vector at a time.
//
// INPUT is the type of the keys, values or queries, and OUTPUT that of decoded ones. CENTROIDS gives the inner and the
// outer centroid and the boundary between them, NORMALISER is 1 / sqrt(WIDTH), and SIGN_WEIGHT makes the signs'
// estimate of the residual unbiased.
#include "common/warp.cuh"
#include "turboquant/regions.cuh"

constexpr int WARPS = 4, BLOCK_TOKENS = 8, OWN = WIDTH / WARP;
constexpr float NEGLIGIBLE = 1e-12f;
constexpr struct { float inner, outer, boundary; } QUANTISER = {CENTROIDS};

DEVICE int code_of(float x) { return (x >= -QUANTISER.boundary) + (x >= 0.f) + (x >= QUANTISER.boundary); }
DEVICE float centroid_of(int code) { return (code % 3 ? QUANTISER.inner : QUANTISER.outer) * (code < 2 ? -1.f : 1.f); }

// Lane l holds the dimensions l, l + 32, and so on.
struct Spread {
  float at[OWN];

  template <class Function> static DEVICE Spread of(Function value_at) {
    Spread made;
#pragma unroll
    for (int i = 0; i < OWN; ++i) made.at[i] = value_at(i);
    return made;
  }

  DEVICE Spread operator*(float factor) const { return of([&](int i) { return at[i] * factor; }); }

  DEVICE Spread flipped(const Cache& cache, int rotation) const {
    return of([&](int i) { return cache.negated[rotation][i] >> lane_id() & 1 ? -at[i] : at[i]; });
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

DEVICE Spread load(const INPUT* row) { return Spread::of([&](int i) { return to_float(row[i * WARP + lane_id()]); }); }
DEVICE float inverse_of(float norm) { return 1.f / (norm < NEGLIGIBLE ? 1.f : norm); }

DEVICE void encode(const Cache& cache, Side side, const Regions& regions, i64 position, Spread x) {
  const float norm = x.norm();
  const bool is_zero = norm < NEGLIGIBLE;
  const Spread rotated = (x * inverse_of(norm)).flipped(cache, 0).hadamard() * NORMALISER;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 word = sum_across<1, 8>(u32(code_of(rotated.at[i])) << lane_id() % 16 * 2);
    if (lane_id() % 16 == 0) regions.codes[position * CODE_WORDS + 2 * i + lane_id() / 16] = is_zero ? 0 : word;
  }
  float residual_norm = 0.f;
  if (side == KEYS) {
    const Spread residual = Spread::of([&](int i) { return rotated.at[i] - centroid_of(code_of(rotated.at[i])); });
    residual_norm = residual.norm();
    const Spread turned = (residual * inverse_of(residual_norm)).flipped(cache, 1).hadamard();
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const u32 word = __ballot_sync(ALL_LANES, turned.at[i] >= 0.f);
      if (lane_id() == 0) regions.signs[position * SIGN_WORDS + i] = is_zero || residual_norm < NEGLIGIBLE ? 0 : word;
    }
  }
  // A finite vector's norm saturates. Any other has rotated to NaN, which the norm takes on.
  const float kept = fmaf(rotated.at[0], 0.f, fminf(norm, LARGEST_F16));
  if (lane_id() == 0) regions.norms[position] = is_zero ? 0 : round_to_pair<F16>(kept, residual_norm);
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
    append(const __grid_constant__ Cache cache, const __grid_constant__ Chunk<INPUT> chunk, int, int) {
  pdl_launch_dependents();
  const int parts = ceil_div(chunk.tokens, BLOCK_TOKENS), head = blockIdx.x % cache.heads;
  const int part = blockIdx.x / cache.heads % parts, request = blockIdx.x / cache.heads / parts;
  const Side side = Side(warp_id() % 2);
  const Regions regions(cache, side, request, head);
  const INPUT* rows = chunk.first_row(side, request, head, cache.heads);
  pdl_wait();
  const Reservation reservation(cache, chunk, request, parts * cache.heads);
  const Span span = reservation.span;
  const int end = min((part + 1) * BLOCK_TOKENS, span.length - span.before);
  for (int token = part * BLOCK_TOKENS + warp_id() / 2; token < end; token += WARPS / 2)
    encode(cache, side, regions, span.before + token, load(rows + i64(token) * cache.heads * WIDTH));
}

// A key comes out as the estimate whose product with a query is its score.
DEVICE Spread decode_one(const Cache& cache, Side side, const Regions& regions, i64 position) {
  const u32 norms = regions.norms[position];
  Spread x = Spread::of([&](int i) {
    return centroid_of(regions.codes[position * CODE_WORDS + 2 * i + lane_id() / 16] >> lane_id() % 16 * 2 & 3);
  });
  if (side == KEYS) {
    auto sign_at = [&](int i) { return regions.signs[position * SIGN_WORDS + i] >> lane_id() & 1 ? 1.f : -1.f; };
    const Spread direction = Spread::of(sign_at).hadamard().flipped(cache, 1);
    const float size = residual_norm_in(norms) * (SIGN_WEIGHT * NORMALISER);
    x = Spread::of([&](int i) { return fmaf(direction.at[i], size, x.at[i]); });
  }
  return x.hadamard().flipped(cache, 0) * (norm_in(norms) * NORMALISER);
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
    decode(const __grid_constant__ Cache cache, const Decoded<OUTPUT> decoded) {
  pdl_launch_dependents();
  const Side side = Side(warp_id() % 2);
  const int head = blockIdx.x % cache.heads, request = decoded.first_request + blockIdx.x / cache.heads;
  const Regions regions(cache, side, request, head);
  pdl_wait();
  const int length = decoded.length_of(cache, request);
  for (int position = (blockIdx.y * WARPS + warp_id()) / 2; position < length; position += gridDim.y * WARPS / 2) {
    const Spread x = decode_one(cache, side, regions, position);
    OUTPUT* const row = decoded.row(side, request, position, head, cache.heads);
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      if (const int column = i * WARP + lane_id(); column < decoded.columns)
        row[column] = round_to<OUTPUT>(decoded.in_range(x.at[i]));
  }
}

// Of the cache, only the signs are used.
extern "C" __global__ void __launch_bounds__(WARPS * WARP)
    rotate_queries(const __grid_constant__ Cache cache, const INPUT* queries, i64 count, float* rotated, float* twice,
                   float* sums) {
  const i64 query = thread_in_grid() / WARP;
  if (query >= count) return;
  const Spread first = load(queries + query * WIDTH).flipped(cache, 0).hadamard() * NORMALISER;
  const Spread second = first.flipped(cache, 1).hadamard() * NORMALISER;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    rotated[query * WIDTH + i * WARP + lane_id()] = first.at[i];
    twice[query * WIDTH + i * WARP + lane_id()] = second.at[i];
  }
  const float sum = second.sum();
  if (lane_id() == 0) sums[query] = sum;
}
