// Turns some requests' tokens in a cache of Traits::Format into dense rows of Traits::Output. 16-bit rows are for
// prefill attention, which reads a ring where it lies, so they leave out its tokens.
//
// Grid: x is [request][head], and the blocks along y share that head's tokens. Even warps take keys, and odd ones
// values. Barriers: __syncthreads, if the format's Decoder has tables to fill.
#pragma once
#include "formats/kv/format.cuh"
#include "ptx/pdl.cuh"

namespace metrale::kv {

template <class Output> struct DequantizeParams {
  View view;
  const Request* lengths;
  DenseRows<Output> rows;
  int skips_idle;  // the requests that the latest append gave no tokens
};

template <class Traits>
__global__ void __launch_bounds__(CODEC_THREADS)
    dequantize_tokens(const __grid_constant__ DequantizeParams<typename Traits::Output> params) {
  using Decoder = typename Traits::Format::Decoder;
  __shared__ typename Decoder::Shared shared;
  pdl_launch_dependents();
  const Side side = Side(warp_id() % 2);
  const int heads = params.view.heads, request = params.rows.first_request + blockIdx.x / heads;
  const CodecTask task = {request, int(blockIdx.x % heads), int(blockIdx.y), int(gridDim.y)};
  shared.fill(params.view);
  pdl_wait();
  const Span span = request < params.rows.end_request ? params.lengths[request].span : Span{};
  const int length = params.skips_idle && span.length == span.before ? 0 : span.length;
  Decoder::dequantize(params.view, params.rows, task, side, length, shared);
}

}  // namespace metrale::kv
