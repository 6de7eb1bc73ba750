// The order of a product's sums along K, which every kernel follows. reference/gemm/order.py is the specification.
//
// K is cut into 1, 2, 4, 8 or 16 chains, each a run of tensor-core steps from zero. Only the last may be shorter, and
// none is empty. Chains are added in order within groups of four, and the groups in order. A plan only cuts that sum
// into parts for warps or blocks to make: a part is one chain, one group, or the whole.
#pragma once
#include "common/types.cuh"

namespace metrale::gemm {

constexpr int GROUP_CHAINS = 4;

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 as_vector(const float (&fragment)[4]) { return {fragment[0], fragment[1], fragment[2], fragment[3]}; }
DEVICE void assign(float (&fragment)[4], float4 value) {
  fragment[0] = value.x, fragment[1] = value.y, fragment[2] = value.z, fragment[3] = value.w;
}

// The whole sum, from part(0) to part(PARTS - 1).
template <int PARTS, int PART_CHAINS, class Part> DEVICE auto add_parts(Part part) {
  constexpr int IN_GROUP = PART_CHAINS == 1 && PARTS > GROUP_CHAINS ? GROUP_CHAINS : PARTS;
  const auto group = [&](int first) {
    auto sum = part(first);
#pragma unroll
    for (int i = 1; i < IN_GROUP; i++) sum = sum + part(first + i);
    return sum;
  };
  auto total = group(0);
#pragma unroll
  for (int first = IN_GROUP; first < PARTS; first += IN_GROUP) total = total + group(first);
  return total;
}

template <int ROW_TILES, int TOKEN_TILES> DEVICE void clear(float (&sums)[ROW_TILES][TOKEN_TILES][4]) {
#pragma unroll
  for (int i = 0; i < ROW_TILES * TOKEN_TILES * 4; i++) sums[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4] = 0.f;
}

// Memory for the last FRAGMENTS of a running total, when the registers cannot hold it all. This one has none.
struct NoSpill {
  static constexpr int FRAGMENTS = 0;
  DEVICE void acquire() const {}
  DEVICE float4* at(int) const { return nullptr; }
};

// Calls make() COUNT times. Each call overwrites `sums`, which end as the total of all, in that order.
template <int COUNT, int ROW_TILES, int TOKEN_TILES, class Spill, class Make>
DEVICE void add_in_turn(float (&sums)[ROW_TILES][TOKEN_TILES][4], const Spill& spill, Make make) {
  constexpr int FRAGMENTS = ROW_TILES * TOKEN_TILES, HELD = FRAGMENTS - Spill::FRAGMENTS;
  float4 held[HELD] = {};  // no sum is -0, so adding it to zero changes nothing
  const auto fragment = [&](int i) -> auto& { return sums[i / TOKEN_TILES][i % TOKEN_TILES]; };
#pragma unroll 1
  for (int turn = 0;; turn++) {
    make();
    if (turn == COUNT - 1) break;
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = held[i] + as_vector(fragment(i));
    if (COUNT == 2 || turn == 0) {
      spill.acquire();
    } else {
#pragma unroll
      for (int i = HELD; i < FRAGMENTS; i++) assign(fragment(i), *spill.at(i - HELD) + as_vector(fragment(i)));
    }
#pragma unroll
    for (int i = HELD; i < FRAGMENTS; i++) *spill.at(i - HELD) = as_vector(fragment(i));
  }
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++)
    assign(fragment(i), (i < HELD ? held[i] : *spill.at(i - HELD)) + as_vector(fragment(i)));
}

// Makes a part of CHAINS chains in `sums`. Each call of run_chain() overwrites them with the next chain's.
template <int CHAINS, class Sums, class Spill, class RunChain>
DEVICE void make_part(Sums& sums, const Spill& spill, RunChain run_chain) {
  if constexpr (CHAINS == 1) run_chain();
  else if constexpr (CHAINS <= GROUP_CHAINS) add_in_turn<CHAINS>(sums, spill, run_chain);
  else add_in_turn<CHAINS / GROUP_CHAINS>(sums, NoSpill{}, [&] { make_part<GROUP_CHAINS>(sums, spill, run_chain); });
}

}  // namespace metrale::gemm
