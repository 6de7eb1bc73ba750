// One of several blocks' part in an append to a request. Its first thread reads the length, and the last block to have
// done so writes the new one. The constructor is a __syncthreads.
#pragma once
#include "kv/view.cuh"

namespace metrale::kv {

class Reservation {
  Request& request;
  const u32 blocks;
  Growth growth;

 public:
  Span span;

  DEVICE Reservation(Request* lengths, int index, const NewTokens& tokens, int capacity, u32 blocks)
      : request(lengths[index]), blocks(blocks) {
    __shared__ Span agreed;
    if (threadIdx.x == 0) {
      const int count = tokens.counts ? tokens.counts[index] : tokens.tokens;
      growth.measure(request.span.length, count, tokens.tokens, capacity);
      agreed = growth.span;
    }
    __syncthreads();
    growth.span = span = agreed;
    if (threadIdx.x == 0) growth.report(request, blocks);
  }

  DEVICE ~Reservation() { growth.settle(request, blocks); }
};

}  // namespace metrale::kv
