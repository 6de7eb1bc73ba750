// A work item of decode attention is one split of one KV head's tokens, for a tile of up to ROWS of its queries.
#pragma once
#include "attention/decode/steps.cuh"
#include "attention/inputs.cuh"
#include "attention/split_kv.cuh"
#include "kv/rows.cuh"

namespace metrale::attention::decode {

template <class C> DEVICE u32 query_tiles(const Batch& batch) {
  return ceil_div(u32(batch.tokens) * C::GQA_RATIO, C::ROWS);
}

struct Coordinates {
  int request, head, split, first_row;

  DEVICE Steps no_steps() const { return {split, 0, 1}; }
};

// Of the items where each tile has so many splits. The last tiles see the most tokens, so they come first.
template <class C> DEVICE Coordinates coordinates_of(const Inputs& in, u32 index, u32 splits) {
  const u32 tiles = query_tiles<C>(in.batch), head_index = index / tiles / splits;
  const int request = head_index / in.view.heads, head = head_index % in.view.heads;
  const int split = index / tiles % splits, first_row = (tiles - 1) * C::ROWS - index % tiles * C::ROWS;
  return {request, head, split, first_row};
}

// What is known of a work item without the request's length.
template <class C> struct Task : Coordinates {
  const Inputs& in;

  DEVICE bool exists() const { return request < in.batch.requests; }
  DEVICE kv::Span read_span() const { return in.batch.lengths[request].span; }

  // Spare columns of the tensor core repeat other rows.
  DEVICE u32 query_at(int column) const {
    const u32 row = min(first_row + column % C::ROWS, in.batch.tokens * C::GQA_RATIO - 1);
    return in.query_at<C::GQA_RATIO>(request, head, row);
  }

  DEVICE auto query(int column) const { return in.query<typename C::Format>(query_at(column)); }

  template <class Row> DEVICE void load_queries(Row (&loaded)[C::SETS]) const {
#pragma unroll
    for (int set = 0; set < C::SETS; ++set) loaded[set].load(query(8 * set + lane_g()));
  }
};

template <class C> struct Work : Task<C> {
  kv::Span span;
  int rows;  // not positive if the request has too few new tokens

  DEVICE Work(const Task<C>& task, kv::Span span = {}) : Task<C>(task) { measure(span); }

  DEVICE void measure(kv::Span found) {
    span = found;
    rows = min(this->in.mask.queries_of(span, this->in.batch.tokens) * C::GQA_RATIO - this->first_row, C::ROWS);
  }

  DEVICE Visible visible_to(int column) const {
    const u32 row = this->first_row + min(column % C::ROWS, rows - 1);
    return this->in.mask.visible_to(span, row / C::GQA_RATIO);
  }

  DEVICE int longest() const { return visible_to(C::ROWS - 1).end; }

  DEVICE bool is_needed(const typename C::Plan& plan) const {
    return rows > 0 && this->split < plan.busy_splits_at(span.length);
  }

  DEVICE Steps steps(const typename C::Plan& plan) const {
    return {this->split, plan.steps_at(longest()), plan.splits_at(span.length)};
  }
};

}  // namespace metrale::attention::decode
