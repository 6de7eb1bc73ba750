// What attention reads: a view of a KV cache, a batch and a mask. It owns none of them.
#pragma once
#include "attention/mask.cuh"
#include "kv/view.cuh"

namespace metrale::attention {

struct Batch {
  const void* queries;  // [request][token][head][WIDTH]
  const kv::Request* lengths;
  kv::NewTokens new_tokens;  // appended already, but perhaps not yet to a ring
  int requests, tokens;
};

struct Inputs {
  kv::View view;
  Batch batch;
  Mask mask;
  float factor;  // from a product to a score, in the units of the kernel's softmax

  // GQA: a KV head's rows are its GQA_RATIO query heads, token by token. This is one's number among all queries.
  template <int GQA_RATIO> DEVICE u32 query_at(int request, int head, u32 row) const {
    return ((request * batch.tokens + row / GQA_RATIO) * view.heads + head) * GQA_RATIO + row % GQA_RATIO;
  }

  template <class F> DEVICE auto query(u64 number) const {
    return static_cast<const typename F::Element*>(batch.queries) + number * F::WIDTH;
  }

  template <class F> DEVICE kv::ExactRows<F> exact_rows(kv::Side side, int request, int head, int first_new) const {
    return {view, batch.new_tokens, side, request, head, first_new};
  }
};

}  // namespace metrale::attention
