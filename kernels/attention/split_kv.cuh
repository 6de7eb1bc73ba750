// Shares attention out by giving each KV head of each request the same number of blocks (split-KV). That suits only one
// request or short ones, but a block then finds its work in a few instructions.
#pragma once
#include "attention/work.cuh"

namespace metrale::attention {

// A whole warp uses it.
template <class C> class SplitKv {
  kv::Request request;
  FastDivisor splits;
  int number, head, split, first_row;

 public:
  DEVICE void start(const Inputs& in, const Partials& partials, u32 block, u32) {
    splits = partials.splits;
    const u32 sequence = splits.quotient(block);
    number = sequence < in.view.heads ? 0 : sequence / in.view.heads;  // spare blocks are past the last request
    request = in.request_for(number, C::GQA_RATIO, C::ROUTE), head = sequence - number * in.view.heads;
    split = block - sequence * splits.value, first_row = 0;
  }

  // The last split has the exact tokens too, unless there is one to spare for them.
  DEVICE Work<C> next(const Inputs& in) {
#pragma unroll 1
    while (first_row < request.count * C::GQA_RATIO) {
      Work<C> work = Work<C>::whole(in, request, head, first_row, C::UNIT_ROWS);
      const int each = chains_of_split(splits, work.tiles.chains());
      first_row += C::UNIT_ROWS, work.first_part = split * each;
      if (split + 1 < splits.value) work.end_part = min(work.first_part + each, work.end_part);
      if (work.first_part < work.end_part) return work;
    }
    return {};
  }

  // After `start`, reads the request again.
  DEVICE Change refresh(const Inputs& in) {
    const kv::Request earlier = request;
    request = in.request_for(number, C::GQA_RATIO, C::ROUTE);
    return uniform(request == earlier) ? Change::NOTHING : Change::DETAILS;
  }
};

}  // namespace metrale::attention
