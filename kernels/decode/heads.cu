// Splits a fused product, [request][token][heads + 2 kv_heads][WIDTH], into queries, keys and values, and gives the
// first two their norm and their RoPE.
//
// Traits: Element, a head's WIDTH, and the ROPE_WIDTH of its first dimensions, which turn. If IS_IN_RUNS, its halves
//   alternate in runs of ROPE_RUN. If IS_PACKED, it is one run of tokens, whose positions the batch gives. If it
//   APPENDS, the keys and values go straight into a pool of the plain KV format.
// Grid: `request_blocks` for each request. A warp takes one head of one token, and a lane holds pairs of dimensions
//   that turn together. Barriers: __syncthreads if it APPENDS to a cache, once the length is known.
#pragma once
#include "decode/norm.cuh"
#include "decode/rope.cuh"
#include "kv/view.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::decode {

template <class Element> struct HeadsParams {
  const Element* fused;
  Element* outputs[3];
  const float* gains[2];  // of the queries' norm and the keys'; may be null
  RopeTables rope;
  const int* starts;  // each request's first position, `start_stride` apart
  int start_stride, request_blocks, tokens, heads, kv_heads;
  float eps;
  kv::Batch batch;
  kv::View view;
};

template <class Traits> struct Head {
  static constexpr int WIDTH = Traits::WIDTH, HALF = ceil_div(WIDTH, 2), PAIRS = ceil_div(HALF, WARP);
  static constexpr int TURNING = ceil_div(Traits::ROPE_WIDTH, 2);
  float values[PAIRS][2];
  Angle angles[PAIRS];

  static DEVICE int number_of(int pair) { return pair * WARP + lane_id(); }
  static DEVICE bool turns(int pair) { return TURNING == HALF || number_of(pair) < TURNING; }
  static DEVICE int dimension(int pair, int side) {
    return number_of(pair) + (turns(pair) ? side * TURNING : side ? HALF : TURNING);
  }
  static DEVICE bool has(int pair, int side) { return number_of(pair) < HALF && dimension(pair, side) < WIDTH; }

  static DEVICE u32 place_of(u32 dimension) {
    const u32 low = dimension % HALF;
    return Traits::IS_IN_RUNS ? low + (low / ROPE_RUN + dimension / HALF) * ROPE_RUN : dimension;
  }

  static DEVICE void prefetch_angles(const RopeTables& rope, i64 position) {
    const float* table = lane_id() < 16 ? rope.cosines : rope.sines;
    if (u64(position) < rope.positions) prefetch_line(table + position * TURNING + lane_id() % 16 * TURNING / 16);
  }

  DEVICE void load_angles(const RopeTables& rope, i64 position) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) angles[pair] = rope.at(position, number_of(pair), TURNING);
  }

  template <class Use> DEVICE void for_each_value(Use use) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i)
      if (has(i / 2, i % 2)) use(values[i / 2][i % 2], dimension(i / 2, i % 2));
  }

  DEVICE void normalize(const float* gains, float eps) {
    float squares = 0.f;
#pragma unroll
    for (const auto& [low, high] : values) squares += low * low + high * high;
    const float factor = inverse_rms(sum_across<1, WARP / 2>(squares), WIDTH, eps);
    for_each_value([&](float& value, int at) { value = value * factor * gains[at]; });
  }

  DEVICE void turn() {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      if (!turns(pair)) continue;
      const auto [low, high] = values[pair];
      values[pair][0] = angles[pair].turned(low, high, false);
      values[pair][1] = angles[pair].turned(high, low, true);
    }
  }
};

template <class Traits>
__global__ void split_heads(const __grid_constant__ HeadsParams<typename Traits::Element> params) {
  using Element = typename Traits::Element;
  constexpr int WIDTH = Traits::WIDTH, WARPS = 4;
  pdl_launch_dependents();
  const u32 all_heads = params.heads + 2 * params.kv_heads, request = blockIdx.x / params.request_blocks;
  const u32 wanted = blockIdx.x % params.request_blocks * WARPS + threadIdx.x / WARP;
  const u32 own = min(wanted, params.tokens * all_heads - 1), token = own / all_heads;
  const int number = own % all_heads, kind = (number >= params.heads) + (number >= params.heads + params.kv_heads);
  const int index = kind ? (number - params.heads) % params.kv_heads : number;
  const i64 row = i64(request) * params.tokens + token;
  const float* const gains = kind < 2 ? params.gains[kind] : nullptr;
  const bool turns = kind < 2 && params.rope.cosines;
  const auto packed_request = [&] { return params.batch.request_of(token); };
  const auto position_in = [&](const kv::Request& of) { return of.before() + i64(token) - of.first_token; };
  const auto read_position = [&]() -> i64 {
    if (!turns) return 0;
    if constexpr (Traits::IS_PACKED) return position_in(packed_request());
    else return i64(__ldcg(params.starts + i64(request) * params.start_stride)) + token;
  };
  const i64 guess = read_position();  // it has seldom changed by the end of the wait
  if (turns) Head<Traits>::prefetch_angles(params.rope, guess);
  pdl_wait();

  Head<Traits> head = {};
  const Element* const source = params.fused + (row * all_heads + number) * WIDTH;
  head.for_each_value([&](float& value, int at) { value = to_float(source[head.place_of(at)]); });
  if (turns) head.load_angles(params.rope, guess);
  Element* target = params.outputs[kind] + (row * (kind ? params.kv_heads : params.heads) + index) * WIDTH;
  auto store_at = [&](i64 position) {
    if (turns && position != guess) head.load_angles(params.rope, position);
    if (gains) head.normalize(gains, params.eps);
    if (turns) head.turn();
    if (own == wanted) head.for_each_value([&](float value, int at) { target[at] = round_to<Element>(value); });
  };
  const auto append = [&](const kv::Request& to, i64 position) {
    if (kind) {
      if (position < to.before() || position >= to.length) return;
      const kv::Place place = kv::Sequence{params.view, params.batch, {}, to, index}.find(position);
      if (place.block < 0) return;
      target = reinterpret_cast<Element*>(params.view.at(kv::Side(kind - 1), place, index));
    }
    store_at(position);
  };
  if constexpr (!Traits::APPENDS) {
    store_at(read_position());
  } else if constexpr (Traits::IS_PACKED) {
    const kv::Request to = packed_request();
    append(to, position_in(to));
  } else {
    const kv::Appending appending(params.batch, request, nullptr, params.request_blocks);
    append(appending.request, appending.request.before() + token);
  }
}

}  // namespace metrale::decode
