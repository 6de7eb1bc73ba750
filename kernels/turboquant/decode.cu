// Decodes a paged or a plain cache to OUTPUT. A block's warps take the two tiles of a page's keys and of its values.
#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "turboquant/page.cuh"
#include "turboquant/rotation.cuh"

using Output = Decoded<OUTPUT>;

// A tile's levels, for the tokens g and g + 8.
DEVICE void load_levels(Row (&levels)[2], const Page& page, Side side, int tile) {
  Codes codes;
  codes.load(page.codes[side]);
  const u32 own_level = round_to<BF16>(level_of(lane_id() % (1 << BITS))).bits;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const u32 fragment = tile ? codes.fragment(GROUPS + group) : codes.fragment(group);
    auto level = [&](int i) { return __shfl_sync(ALL_LANES, own_level, fragment >> Codes::place_of(i)); };
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = level(2 * i) | level(2 * i + 1) << 16;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      levels[i % 2].pairs[2 * group + i / 2] = side == KEYS ? pairs[i] : movmatrix_trans(pairs[i % 2 * 2 + i / 2]);
  }
}

DEVICE void decode_tile(const Cache& cache, const Output& decoded, const Signs& signs, Side side, int request, int head,
                        int number, int tile) {
  const i64 index = cache.first_page(request, head) + number;
  Page& page = reinterpret_cast<Page*>(cache.pages)[index];
  ByteRow means = {};
  if (side == KEYS) means.load(cache.means + index * WIDTH);
  const float mean_step = side == KEYS ? cache.mean_steps[index] : 0.f;
  const int token = tile * MMA_ROWS + lane_g();
  const float scales[2] = {to_float(page.scale(side, token)), to_float(page.scale(side, token + 8))};
  Row levels[2], flips;
  load_levels(levels, page, side, tile);
  flips.load(signs.bits[0]);
  float rotated[GROUPS][8];
  rotate<BF16, false>(rotated, levels, Row{});

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    OUTPUT* const row = decoded.row(side, request, SINKS + number * PAGE_TOKENS + token + 8 * half, head, cache.heads);
    Row narrow;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      Quad::Sums four;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 sign = flips.pairs[2 * group + i / 2] << (1 - i % 2) * 16 & 0x80000000;
        const float value = __uint_as_float(__float_as_uint(rotated[group][i / 2 * 4 + 2 * half + i % 2]) ^ sign);
        const float mean = static_cast<signed char>(means.fours[group] >> 8 * i) * mean_step;
        four.at[i] = Output::in_range(fmaf(value, scales[half], mean));
      }
      if constexpr (Output::IS_NARROW) {
        narrow.pairs[2 * group] = round_to_pair<Half>(four.at[0], four.at[1]);
        narrow.pairs[2 * group + 1] = round_to_pair<Half>(four.at[2], four.at[3]);
      } else if (const int column = dimension_of(group, 2 * lane_t()); column < decoded.columns) {
        store_quad<float>(row, decoded.columns, 0, column, four);
      }
    }
    if constexpr (Output::IS_NARROW) store_turns<4, RUN / 2>(narrow.pairs, row, lane_t());
  }
}

extern "C" __global__ void __launch_bounds__(2 * PAGE_TILES * WARP)
    decode(const __grid_constant__ Cache cache, const Output decoded) {
  __shared__ Signs signs;
  pdl_launch_dependents();
  const Side side = Side(warp_id() % 2);
  const int tile = warp_id() / 2, part = blockIdx.y, parts = gridDim.y;
  const int head = blockIdx.x % cache.heads, request = decoded.first_request + blockIdx.x / cache.heads;
  signs.fill(cache);
  __syncthreads();
  pdl_wait();
  const int length = decoded.length_of(cache, request), pages = HAS_PAGES ? pages_at(length) : 0;
#if BITS < 16
#pragma unroll 1
  for (int page = part; page < pages; page += parts)
    decode_tile(cache, decoded, signs, side, request, head, page, tile);
#endif

  // Attention takes the ring's tokens from where they are.
  const int exact = Output::IS_NARROW ? min(length, SINKS) : length - pages * PAGE_TOKENS;
  const ExactRows rows(cache, {}, side, request, head, length);
#pragma unroll 1
  for (int number = PAGE_TILES * part + tile; number < exact; number += PAGE_TILES * parts) {
    const int position = number < SINKS ? number : number + pages * PAGE_TOKENS;
    for (int column = lane_id(); column < decoded.columns; column += WARP) {
      const float value = to_float(rows.slot(position)[column]);
      const float tidy = value == value ? value : __uint_as_float(0x7FFFFFFF);  // the NaN that arithmetic gives
      decoded.row(side, request, position, head, cache.heads)[column] = round_to<OUTPUT>(tidy);
    }
  }
}
