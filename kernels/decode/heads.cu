// Splits a fused product into queries, keys and values, and gives the first two their norm and their RoPE.
// A warp takes one head of one token. A lane holds the dimensions i and i + HALF, which turn together.
// If it APPENDS, the keys and values go straight into a plain cache. If IS_IN_RUNS, the product is as rope.cuh says.
#include "decode/norm.cuh"
#include "decode/rope.cuh"
#if APPENDS
#include "turboquant/cache.cuh"
#endif

constexpr int HALF = ceil_div(HEAD_DIM, 2), PAIRS = ceil_div(HALF, WARP), WARPS = 4;

struct Heads {
  const ELEMENT* fused;  // [request][token][heads + 2 kv_heads][HEAD_DIM]
  ELEMENT* outputs[3];
  const float* gains[2];  // of the queries' norm and the keys'; may be null
  RopeTables rope;
  const int* starts;  // each request's first position, `start_stride` apart
  int start_stride, request_blocks, tokens, heads, kv_heads;
  float eps;
};

DEVICE int dimension(int pair, int side) { return pair * WARP + lane_id() + side * HALF; }
DEVICE bool exists(int pair, int side) { return dimension(pair, 0) < HALF && dimension(pair, side) < HEAD_DIM; }

DEVICE u32 place_of(u32 dimension) {
  const u32 low = dimension % HALF;
  return IS_IN_RUNS ? low + (low / ROPE_RUN + dimension / HALF) * ROPE_RUN : dimension;
}

struct Angles {
  Angle at[PAIRS];

  DEVICE void load(const RopeTables& rope, i64 position) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) at[pair] = rope.at(position, dimension(pair, 0), HALF);
  }

  static DEVICE void prefetch(const RopeTables& rope, i64 position) {
    const float* table = lane_id() < 16 ? rope.cosines : rope.sines;
    if (u64(position) < rope.positions) prefetch_line(table + position * HALF + lane_id() % 16 * HALF / 16);
  }
};

struct Head {
  float values[PAIRS][2];

  template <class Use> DEVICE void for_each_value(Use use) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i)
      if (exists(i / 2, i % 2)) use(values[i / 2][i % 2], dimension(i / 2, i % 2));
  }

  DEVICE void normalize(const float* gains, float eps) {
    float squares = 0.f;
#pragma unroll
    for (const auto& [low, high] : values) squares += low * low + high * high;
    const float factor = inverse_rms(sum_across<1, WARP / 2>(squares), HEAD_DIM, eps);
    for_each_value([&](float& value, int at) { value = value * factor * gains[at]; });
  }

  DEVICE void turn(const Angles& angles) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const auto [low, high] = values[pair];
      values[pair][0] = angles.at[pair].turned(low, high, false);
      values[pair][1] = angles.at[pair].turned(high, low, true);
    }
  }
};

extern "C" __global__ void split_heads(const __grid_constant__ Heads call
#if APPENDS
                                       , const __grid_constant__ Cache cache
#endif
) {
  pdl_launch_dependents();
  const u32 all_heads = call.heads + 2 * call.kv_heads, request = blockIdx.x / call.request_blocks;
  const u32 wanted = blockIdx.x % call.request_blocks * WARPS + threadIdx.x / WARP;
  const u32 own = min(wanted, call.tokens * all_heads - 1), token = own / all_heads;
  const int number = own % all_heads, kind = (number >= call.heads) + (number >= call.heads + call.kv_heads);
  const int index = kind ? (number - call.heads) % call.kv_heads : number;
  const i64 row = i64(request) * call.tokens + token;
  const float* const gains = kind < 2 ? call.gains[kind] : nullptr;
  const bool turns = kind < 2 && call.rope.cosines;
  auto read_position = [&] { return turns ? i64(__ldcg(call.starts + i64(request) * call.start_stride)) + token : 0; };
  const i64 guess = read_position();  // it has seldom changed by the end of the wait
  if (turns) Angles::prefetch(call.rope, guess);
  pdl_wait();

  Head head = {};
  Angles angles;
  const ELEMENT* const source = call.fused + (row * all_heads + number) * HEAD_DIM;
  head.for_each_value([&](float& value, int at) { value = to_float(source[place_of(at)]); });
  if (turns) angles.load(call.rope, guess);
  ELEMENT* target = call.outputs[kind] + (row * (kind ? call.kv_heads : call.heads) + index) * HEAD_DIM;
#if APPENDS
  const Chunk<ELEMENT> chunk = {{}, nullptr, call.tokens};
  const Reservation reservation(cache, chunk, request, call.request_blocks);
  const i64 position = reservation.span.before + token;
  if (kind && position >= reservation.span.length) return;
  if (kind) target = ExactRows(cache, chunk, Side(kind - 1), request, index, 0).slot(position);
#else
  const i64 position = read_position();
#endif
  if (turns && position != guess) angles.load(call.rope, position);
  if (gains) head.normalize(gains, call.eps);
  if (turns) head.turn(angles);
  if (own == wanted) head.for_each_value([&](float value, int at) { target[at] = round_to<ELEMENT>(value); });
}
