// Splits a fused product into queries, keys and values, and gives the first two their norm and their RoPE.
// A warp takes one head of one token. A lane holds the dimensions i and i + HALF, which turn together.
#include "common/copies.cuh"
#include "decode/norm.cuh"

constexpr int HALF = ceil_div(HEAD_DIM, 2), PAIRS = ceil_div(HALF, WARP);

struct Heads {
  const ELEMENT* fused;  // [request][token][heads + 2 kv_heads][HEAD_DIM]
  ELEMENT* outputs[3];
  const float* gains[2];         // of the queries' norm and the keys'; may be null
  const float *cosines, *sines;  // [positions][HALF]; may be null
  const int* starts;             // each request's first position, `start_stride` apart
  int start_stride, positions, requests, tokens, heads, kv_heads;
  float eps;
};

extern "C" __global__ void split_heads(const __grid_constant__ Heads call) {
  let_next_kernel_start();
  const u32 warp = thread_in_grid() / WARP, all_heads = call.heads + 2 * call.kv_heads;
  const u32 row = warp / all_heads, request = row / call.tokens;
  if (request >= call.requests) return;
  const int number = warp % all_heads, kind = (number >= call.heads) + (number >= call.heads + call.kv_heads);
  const int head = kind ? (number - call.heads) % call.kv_heads : number;
  const float* const gains = kind < 2 ? call.gains[kind] : nullptr;
  const bool turns = kind < 2 && call.cosines;
  auto read_position = [&] { return i64(__ldcg(call.starts + i64(request) * call.start_stride)) + row % call.tokens; };
  auto is_known = [&](i64 position) { return u64(position) < call.positions; };
  if (turns) {  // the position has seldom changed by the end of the wait
    const i64 guess = read_position(), at = guess * HALF + lane_id() % 16 * HALF / 16;
    if (is_known(guess)) prefetch_line((lane_id() < 16 ? call.cosines : call.sines) + at);
  }
  wait_for_earlier_kernels();

  const ELEMENT* const source = call.fused + i64(warp) * HEAD_DIM;
  const i64 position = turns ? read_position() : 0;
  float values[PAIRS][2], squares = 0.f;
  auto dimension = [](int pair, int side) { return pair * WARP + lane_id() + side * HALF; };
  auto exists = [&](int pair, int side) { return dimension(pair, 0) < HALF && dimension(pair, side) < HEAD_DIM; };
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    auto& [low, high] = values[pair];
    low = exists(pair, 0) ? to_float(source[dimension(pair, 0)]) : 0.f;
    high = exists(pair, 1) ? to_float(source[dimension(pair, 1)]) : 0.f;
    squares += low * low + high * high;
  }
  if (gains) {
    const float factor = inverse_rms(sum_across<1, WARP / 2>(squares), HEAD_DIM, call.eps);
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i)
      if (exists(i / 2, i % 2)) values[i / 2][i % 2] = values[i / 2][i % 2] * factor * gains[dimension(i / 2, i % 2)];
  }
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    if (!turns || !exists(pair, 0)) continue;
    const i64 at = position * HALF + dimension(pair, 0);
    const float cosine = is_known(position) ? call.cosines[at] : __uint_as_float(~0u);
    const float sine = is_known(position) ? call.sines[at] : 0.f;
    const auto [low, high] = values[pair];
    values[pair][0] = low * cosine - high * sine, values[pair][1] = high * cosine + low * sine;
  }
  ELEMENT* const target = call.outputs[kind] + (i64(row) * (kind ? call.kv_heads : call.heads) + head) * HEAD_DIM;
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; ++i)
    if (exists(i / 2, i % 2)) target[dimension(i / 2, i % 2)] = round_to<ELEMENT>(values[i / 2][i % 2]);
}
