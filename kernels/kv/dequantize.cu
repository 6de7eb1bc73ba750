// Turns the tokens of a batch's requests, in a pool of Traits::Format, into rows of float32.
//
// Grid: x is [request][head], and the blocks along y share that head's tokens. Even warps take keys, and odd ones
// values; `pair` numbers the two of each. Barriers: __syncthreads, if the format has tables to fill.
#pragma once
#include "formats/kv/format.cuh"
#include "ptx/pdl.cuh"

namespace metrale::kv {

struct DequantizeParams {
  View view;
  Batch batch;
  Decoded decoded;
};

template <class Traits>
__global__ void __launch_bounds__(CODEC_THREADS) dequantize_tokens(const __grid_constant__ DequantizeParams params) {
  using Decoder = typename Traits::Format::Decoder;
  __shared__ typename Decoder::Shared shared;
  pdl_launch_dependents();
  shared.fill(threadIdx.x, CODEC_THREADS);
  pdl_wait();
  const int heads = params.view.heads;
  const NewTokens none = {};
  Sequence sequence = {params.view, params.batch, none, params.batch.request(blockIdx.x / heads),
                       int(blockIdx.x % heads)};
  sequence.request.length = min(sequence.request.length, params.decoded.tokens);
  const Shard shard = {int(blockIdx.y), int(gridDim.y)};
  Decoder::dequantize(sequence, params.decoded, shard, Side(warp_id() % 2), warp_id() / 2, shared);
}

}  // namespace metrale::kv
