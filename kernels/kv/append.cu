// Writes new keys and values, [token][head][WIDTH], to a pool of Traits::Format. It advances a cache's counters too.
//
// Grid: x is the blocks of each request in turn, and y the head. A request has a block for each `encoder_tokens` of its
// new tokens; in a packed batch it may have one more. The format's Encoder gives the warps their roles.
// Barriers: __syncthreads, once the request is known, and the Encoder's.
#pragma once
#include "formats/kv/format.cuh"
#include "ptx/pdl.cuh"

namespace metrale::kv {

struct AppendParams {
  View view;
  Batch batch;
  NewTokens fresh;
  FastDivisor encoder_tokens;
};

template <class Traits>
__global__ void __launch_bounds__(CODEC_THREADS, Traits::Format::BLOCKS_PER_SM)
    append_tokens(const __grid_constant__ AppendParams params) {
  using Encoder = typename Traits::Format::Encoder;
  __shared__ typename Encoder::Shared shared;
  const Batch& batch = params.batch;
  pdl_launch_dependents();
  shared.fill(threadIdx.x, CODEC_THREADS);
  Shard shard = {0, int(gridDim.x / batch.requests)};
  int number = blockIdx.x / shard.count;
  shard.index = blockIdx.x - number * shard.count;
  pdl_wait();
  if (!batch.counters) {
    const auto first_block = [&](int request) {
      return params.encoder_tokens.quotient(batch.start_of(request)) + request;
    };
    number = batch.last_within(blockIdx.x, first_block);
    const int first = first_block(number);
    shard = {int(blockIdx.x) - first, int(first_block(number + 1)) - first};
    if (shard.index < 0 || shard.index >= shard.count) return;
  }
  const Appending appending(batch, number, params.fresh.counts, shard.count * gridDim.y);
  const Sequence sequence = {params.view, batch, params.fresh, appending.request, int(blockIdx.y)};
  if (sequence.request.count && !sequence.request.is_bad()) Encoder::append(sequence, shard, shared);
}

// For a format that HAS_RING. More than SPARE_TOKENS would push tokens that their queries see out of the ring, so they
// enter it here, after attention. Grid: (request, head). Barriers: __syncthreads.
template <class Traits>
__global__ void __launch_bounds__(CODEC_THREADS) advance_ring(const __grid_constant__ AppendParams params) {
  pdl_launch_dependents();
  pdl_wait();
  const Request request = params.batch.request(blockIdx.x);
  if (request.count <= SPARE_TOKENS) return;
  const Sequence sequence = {params.view, params.batch, params.fresh, request, int(blockIdx.y)};
  const Slot<typename Traits::Format> slot = {sequence};
  const Held held = slot.held();
  __syncthreads();
  if (slot.serves(held, request.before())) slot.advance(held);
}

}  // namespace metrale::kv
