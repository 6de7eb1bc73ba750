// The ending of one token's QKV product that does the work of heads.cu: RoPE, and the append to a plain cache.
// A warp finishes 32 rows, which are a run of one head's low dimensions and then their high ones.
#pragma once
#include "decode/rope.cuh"
#include "kv/lengths.cuh"

template <class Half> struct Appending {
  RopeTables rope;
  Request* request;
  Half *keys, *values;  // [kv_heads][capacity][head_dim]
  int heads, kv_heads, head_dim, capacity;
};

template <class Half> class Appender {
  const Appending<Half>& to;
  const u32 warps;
  Half* target;  // at position 0
  int before, low;
  bool is_query, turns;
  Growth growth;
  Angle angle;

 public:
  DEVICE Appender(const Appending<Half>& to, Half* queries, u32 row, u32 rows) : to(to), warps(rows / WARP) {
    const u32 head = row / to.head_dim, key_head = head - to.heads, value_head = key_head - to.kv_heads;
    is_query = head < to.heads, turns = head < to.heads + to.kv_heads && to.rope.cosines;
    low = row % to.head_dim / WARP * ROPE_RUN + lane_id() % ROPE_RUN;
    const u64 slots = u64(to.capacity) * to.head_dim;
    target = is_query ? queries + head * to.head_dim
             : key_head < to.kv_heads ? to.keys + key_head * slots : to.values + value_head * slots;
    target += low + lane_id() / ROPE_RUN * (to.head_dim / 2);
  }

  // Each of these three steps starts the loads that the next one needs.
  DEVICE void read_length() { before = __ldcg(&to.request->span.length); }

  DEVICE void find_place() {
    growth.measure(uniform(before), 1, 1, to.capacity);
    if (lane_id() == 0) growth.report(*to.request, warps);
    if (turns) angle = to.rope.at(growth.span.before, low, to.head_dim / 2);
  }

  DEVICE void store(Half result) const {
    const float own = to_float(result), other = __shfl_xor_sync(ALL_LANES, own, ROPE_RUN);
    const Half value = round_to<Half>(turns ? angle.turned(own, other, lane_id() >= ROPE_RUN) : own);
    if (is_query || !growth.fault) target[is_query ? 0 : u64(growth.span.before) * to.head_dim] = value;
    growth.settle(*to.request, warps);
  }
};
