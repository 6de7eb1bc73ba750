// A job is one split of one KV head's tokens, for a tile of up to ROWS queries. A KV head's rows are its HEAD_GROUP
// query heads, token by token.
#pragma once
#include "turboquant/attend/plan.cuh"
#include "turboquant/rotation.cuh"

constexpr int SETS = ceil_div(ROWS, MMA_COLUMNS);

// The tensor core's column for each of a lane's 2 * SETS queries.
DEVICE int column_of(int query, int lane = lane_id()) { return query / 2 * 8 + lane % 4 * 2 + query % 2; }

DEVICE u32 tiles_of(const Queries& queries) { return ceil_div(u32(queries.tokens) * HEAD_GROUP, ROWS); }

struct Steps {
  int first, end, stride;

  DEVICE Steps share(int rank, int sharers) const { return {first + rank * stride, end, sharers * stride}; }
};

struct Team {
  int index, rank;

  DEVICE void sync() const { TEAM == 1 ? __syncwarp() : named_barrier_sync(TEAM == WARPS ? 1 : 1 + index, TEAM * WARP); }
};

// Which job it is, of those where each tile has so many splits. The last tiles see the most tokens, so they come first.
struct Place {
  int request, head, split, first_row;

  DEVICE Place(const Cache& cache, const Queries& queries, u32 index, u32 splits) {
    const u32 stream = index / tiles_of(queries) / splits;
    request = stream / cache.heads, head = stream % cache.heads, split = index / tiles_of(queries) % splits;
    first_row = (tiles_of(queries) - 1 - index % tiles_of(queries)) * ROWS;
  }

  DEVICE Steps no_steps() const { return {split, 0, 1}; }
};

// What is known of a job without the request's length.
struct Task : Place {
  const Cache& cache;
  const Queries& queries;

  DEVICE bool exists() const { return request < queries.requests; }
  DEVICE Span read_span() const { return cache.requests[request].span; }

  // Spare columns of the tensor core repeat other rows.
  DEVICE u32 query_at(int column) const {
    const u32 row = min(first_row + column % ROWS, queries.tokens * HEAD_GROUP - 1);
    return ((request * queries.tokens + row / HEAD_GROUP) * cache.heads + head) * HEAD_GROUP + row % HEAD_GROUP;
  }

  DEVICE const Half* query(int column) const { return queries.rows + u64(query_at(column)) * WIDTH; }

  DEVICE void load_queries(Row (&loaded)[SETS]) const {
#pragma unroll
    for (int set = 0; set < SETS; ++set) loaded[set].load(query(8 * set + lane_g()));
  }
};

struct Job : Task {
  Span span;
  int rows;  // not positive if the request has too few new tokens

  DEVICE Job(const Task& task, Span span = {}) : Task(task) { measure(span); }

  DEVICE void measure(Span found) {
    span = found;
    rows = min(queries.tokens_of(span) * HEAD_GROUP - first_row, ROWS);
  }

  DEVICE bool is_needed(const Plan& plan) const { return rows > 0 && split < plan.busy_splits(steps_at(span.length)); }

  DEVICE Steps steps(const Plan& plan) const {
    return {split, steps_at(longest()), plan.splits(steps_at(span.length))};
  }

  DEVICE int longest() const { return tokens_seen_by(ROWS - 1); }

  DEVICE int tokens_seen_by(int column) const {
    const u32 row = first_row + min(column % ROWS, rows - 1);
    return queries.is_causal ? span.before + row / HEAD_GROUP + 1 : span.length;
  }
};
