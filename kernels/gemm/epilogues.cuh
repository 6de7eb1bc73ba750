// The small-M GEMM's epilogues: what becomes of a rounded result. Each gives the bytes of the decoder's own kernel for
// that step. A lane finishes one row, and a warp a strip of 32. metrale/gemm/fusion.py has the host's side.
#pragma once
#include "decode/elementwise.cuh"
#include "decode/rope.cuh"
#include "kv/counter.cuh"

namespace metrale::gemm {

template <class Half> struct EpilogueRow {
  Half* y;
  int row, rows;
  bool has_first_token;  // whether this warp finishes it
};

// Stores the results as they are. It also shows what an epilogue has, in the order of the calls.
// An index is token * rows + row. Loads come after pdl_wait, and are in flight during the mainloop.
template <class Half> struct StoreEpilogue {
  struct Params { int unused; };
  Half* y;

  DEVICE StoreEpilogue(const Params&, EpilogueRow<Half> at) : y(at.y) {}
  DEVICE void load_with_x() {}  // only under a prologue
  DEVICE void load_source(i64 index, Half& source) const {}
  DEVICE void before_mainloop() {}
  DEVICE void store(i64 index, Half result, const Half& source) const { y[index] = result; }
};

template <class Half> struct ResidualEpilogue : StoreEpilogue<Half> {
  struct Params {
    const Half* residual;  // in y's shape
    float factor;
  };
  const Params& params;

  DEVICE ResidualEpilogue(const Params& params, EpilogueRow<Half> at) : StoreEpilogue<Half>({}, at), params(params) {}
  DEVICE void load_source(i64 index, Half& residual) const { residual = params.residual[index]; }
  DEVICE void store(i64 index, Half result, const Half& residual) const {
    this->y[index] = decode::add_residual(result, params.factor, residual);
  }
};

// Every strip is whole: 16 gates, and then their ups. So y has half as many columns as there are rows.
template <class Half> struct SwigluEpilogue : StoreEpilogue<Half> {
  using StoreEpilogue<Half>::StoreEpilogue;

  DEVICE void store(i64 index, Half gate, const Half&) const {
    const Half up = {u16(__shfl_down_sync(ALL_LANES, gate.bits, WARP / 2))};
    if (lane_id() < WARP / 2) this->y[(index + lane_id()) / 2] = decode::swiglu(gate, up);
  }
};

// For one token's QKV product, under a prologue: RoPE, and the append to a 16-bit KV cache, as in decode/heads.cu.
// A strip is a run of one head's low dimensions, and then their high ones. Only the queries go to y.
template <class Half> class RopeAppendEpilogue {
 public:
  struct Params {
    decode::RopeTables rope;
    kv::Counter* counter;
    Half *keys, *values;  // [kv_heads][block_tokens][head_dim]
    int heads, kv_heads, head_dim, block_tokens, capacity;
  };

  DEVICE RopeAppendEpilogue(const Params& to, EpilogueRow<Half> at)
      : to(to), warps(u32(at.rows) / WARP), appends(at.has_first_token) {
    const u32 row = at.row, head = row / to.head_dim, key_head = head - to.heads, value_head = key_head - to.kv_heads;
    is_query = head < to.heads, turns = head < to.heads + to.kv_heads && to.rope.cosines;
    low = row % to.head_dim / WARP * RUN + lane_id() % RUN;
    const u64 slots = u64(to.block_tokens) * to.head_dim;
    target = is_query ? at.y + head * to.head_dim
             : key_head < to.kv_heads ? to.keys + key_head * slots : to.values + value_head * slots;
    target += low + lane_id() / RUN * (to.head_dim / 2);
  }

  // Each step starts the loads that the next one needs.
  DEVICE void load_with_x() {
    if (appends) before = __ldcg(&to.counter->span.length);
  }

  DEVICE void load_source(i64, Half&) const {}

  DEVICE void before_mainloop() {
    if (!appends) return;
    growth.measure(uniform(before), 1, 1, to.capacity);
    if (lane_id() == 0) growth.report(*to.counter, warps);
    if (turns) angle = to.rope.at(growth.span.before, low, to.head_dim / 2);
  }

  DEVICE void store(i64, Half result, const Half&) const {
    const float own = to_float(result), other = __shfl_xor_sync(ALL_LANES, own, RUN);
    const Half value = round_to<Half>(turns ? angle.turned(own, other, lane_id() >= RUN) : own);
    if (is_query || !growth.fault) target[is_query ? 0 : u64(growth.span.before) * to.head_dim] = value;
    growth.settle(*to.counter, warps);
  }

 private:
  static constexpr int RUN = decode::ROPE_RUN;
  const Params& to;
  const u32 warps;
  const bool appends;
  Half* target;  // at position 0
  int before, low;
  bool is_query, turns;
  kv::Growth growth;
  decode::Angle angle;
};

}  // namespace metrale::gemm
