// Appends new keys and values, [request][token][head][WIDTH], to a cache of Traits::Format, and advances its lengths.
//
// Grid: [request][block][head], with `head_blocks` for each head. The format's Encoder gives the warps their roles.
// Barriers: __syncthreads, once the length is known.
#pragma once
#include "formats/kv/format.cuh"
#include "kv/reservation.cuh"
#include "ptx/pdl.cuh"

namespace metrale::kv {

struct AppendParams {
  View view;
  Request* lengths;
  NewTokens tokens;
  int head_blocks;
  int advances_ring;  // if not, the ring keeps the tokens that the new ones' queries see, and advance_ring must follow
};

template <class Traits>
__global__ void __launch_bounds__(CODEC_THREADS, Traits::Format::BLOCKS_PER_SM)
    append_tokens(const __grid_constant__ AppendParams params) {
  using Encoder = typename Traits::Format::Encoder;
  __shared__ typename Encoder::Shared shared;
  pdl_launch_dependents();
  const int heads = params.view.heads, blocks = params.head_blocks, head = blockIdx.x % heads;
  const CodecTask task = {int(blockIdx.x / heads / blocks), head, int(blockIdx.x / heads % blocks), blocks};
  shared.fill(params.view);
  pdl_wait();
  const Reservation reservation(params.lengths, task.request, params.tokens, params.view.capacity, blocks * heads);
  Encoder::append(params.view, params.tokens, task, reservation.span, params.advances_ring, shared);
}

// For a format that HAS_RING: moves the latest append's tokens into it. Grid: [request][head]. No barriers.
template <class Traits> __global__ void __launch_bounds__(CODEC_THREADS) advance_ring(const AppendParams params) {
  pdl_launch_dependents();
  pdl_wait();
  const int request = blockIdx.x / params.view.heads, head = blockIdx.x % params.view.heads;
  const Span span = params.lengths[request].span;
  ExactWriter<typename Traits::Format>(params.view, params.tokens, request, head, span.before).fill_ring(span);
}

}  // namespace metrale::kv
