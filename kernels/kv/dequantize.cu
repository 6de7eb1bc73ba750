// Turns some requests' tokens in a cache of Traits::Format into dense rows of Traits::Output. 16-bit rows are for
// prefill attention, which reads a ring where it lies, so they leave out its tokens.
//
// Grid: x is [request][head], and the blocks along y share that head's tokens. Even warps take keys, and odd ones
// values; `pair` numbers the two of each. Barriers: __syncthreads, if the format has tables to fill.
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
  const auto rows = params.rows;  // read where they lie, they cost 30 registers and a block on each SM
  const Side side = Side(warp_id() % 2);
  const int pair = warp_id() / 2, heads = params.view.heads;
  const int head = blockIdx.x % heads, request = rows.first_request + blockIdx.x / heads;
  const CodecTask task = {request, head, int(blockIdx.y), int(gridDim.y)};
  shared.fill(params.view);
  pdl_wait();
  const Span span = request < rows.end_request ? params.lengths[request].span : Span{};
  const int length = params.skips_idle && span.length == span.before ? 0 : span.length;
  Decoder::dequantize(params.view, rows, task, side, pair, length, shared);
}

}  // namespace metrale::kv
