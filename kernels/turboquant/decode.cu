// Decodes a paged or a plain cache to float32. A warp takes one head's keys or values at 32 positions: the sinks, or a
// page's.
#include "turboquant/page.cuh"
#include "turboquant/rotation.cuh"

DEVICE void decode_page(const Cache& cache, const Decoded& decoded, Side side, int request, int head, int number) {
  __shared__ Signs signs;
  __shared__ float levels[PAGE_TOKENS][WIDTH];
  const i64 index = cache.first_page(request, head) + number;
  Page& page = reinterpret_cast<Page*>(cache.pages)[index];
  signs.fill(cache);
  Codes codes;
  codes.load(page.codes[side]);
#pragma unroll
  for (int fragment = 0; fragment < Codes::FRAGMENTS; ++fragment)
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int row = lane_g() + i / 2 % 2 * 8, column = 2 * lane_t() + i % 2 + i / 4 * 8;
      const int token = fragment / GROUPS * MMA_ROWS + (side == KEYS ? row : column);
      const int code = codes.fragment(fragment) >> Codes::place_of(i) & (1 << BITS) - 1;
      levels[token][fragment % GROUPS * 16 + (side == KEYS ? column : row)] = level_of(code);
    }
  __syncwarp();

#pragma unroll 1
  for (int token = 0; token < PAGE_TOKENS; ++token) {
    float* row = decoded.row(side, request, SINKS + number * PAGE_TOKENS + token, head, cache.heads);
    const float scale = to_float(page.scale(side, token));
    WarpRow rotated;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) rotated.at[group][0] = levels[token][16 * group + rotated.k()];
    rotated.rotate_back(signs, [&](int dimension, float value) {
      const float mean = side == KEYS ? cache.means[index * WIDTH + dimension] * cache.mean_steps[index] : 0.f;
      if (dimension < decoded.columns) row[dimension] = fmaf(value, scale, mean);
    });
  }
}

extern "C" __global__ void __launch_bounds__(WARP) decode(const __grid_constant__ Cache cache, const Decoded decoded) {
  const Side side = Side(blockIdx.y);
  const int runs = 1 + ceil_div(decoded.tokens - SINKS, PAGE_TOKENS), page = blockIdx.x % runs - 1;
  const int head = blockIdx.x / runs % cache.heads, request = blockIdx.x / runs / cache.heads;
  const int length = cache.requests[request].span.length, first = SINKS + page * PAGE_TOKENS;
  if constexpr (HAS_PAGES)
    if (page >= 0 && page < pages_at(length)) return decode_page(cache, decoded, side, request, head, page);

  const ExactRows rows(cache, {}, side, request, head, length);
  for (int position = max(first, 0); position < min(first + PAGE_TOKENS, length); ++position)
    for (int column = lane_id(); column < decoded.columns; column += WARP) {
      const float value = to_float(rows.slot(position)[column]);
      const float tidy = value == value ? value : __uint_as_float(0x7FFFFFFF);  // the NaN that arithmetic gives
      decoded.row(side, request, position, head, cache.heads)[column] = tidy;
    }
}
