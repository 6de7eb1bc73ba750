// For one token, each block can do the stage before the product itself, which is quicker than waiting for a kernel that
// does it once. The consumers do the work, and the block then holds all of x.
#pragma once
#include "decode/norm.cuh"
#include "gemm/few_rows/layout.cuh"
#include "nvfp4/recipes.cuh"

// Calls make(memory, x_has_landed). The warp that would copy x only learns when it has landed.
template <class L, class Make> DEVICE void hold_x(typename L::Memory& shared, Make make) {
  constexpr int THREADS = L::CONSUMERS * WARP;
  auto x_has_landed = [] { named_barrier_sync_unaligned(2, THREADS + WARP); };
  if (warp_id() > L::CONSUMERS) return x_has_landed();
  auto& memory = in_shared<typename L::Memory>(uniform(shared_address(&shared)));
#pragma unroll 1
  for (int past = HELD_COLUMNS + threadIdx.x; past < L::HELD_BYTES / sizeof(ELEMENT); past += THREADS)
    memory.held_x[past] = {};
  make(memory, x_has_landed);
  named_barrier_sync(3, THREADS);
}

template <class L, class Load>
DEVICE void hold_norm(typename L::Memory& shared, const Sources& from, const float* gains, float eps,
                      Load load_with_x) {
  using Norm = RowNorm<ELEMENT, float, HELD_COLUMNS, NORM_SHARES, L::CONSUMERS>;
  static_assert(sizeof(typename Norm::Squares) <= sizeof(shared.squares), "the norm has too many shares");
  hold_x<L>(shared, [&](auto& memory, auto x_has_landed) {
    auto& squares = reinterpret_cast<typename Norm::Squares&>(memory.squares);
    Norm norm(warp_id());
    norm.load_gains(gains);
    pdl_wait();
    norm.load_values(reinterpret_cast<const ELEMENT*>(from.x));
    load_with_x();
    norm.add_squares(squares);
    x_has_landed();
    norm.store(memory.held_x, squares, eps);
  });
}

// As nvfp4/quantize.cu's round_values. Returns the global scale.
template <class L, template <class> class Recipe>
DEVICE float hold_rounded(typename L::Memory& shared, const Sources& from, const ScaleSource& source) {
  using Source = Floats<ELEMENT, BLOCK>;
  constexpr int BLOCKS = HELD_COLUMNS / BLOCK;
  const Source* const x = reinterpret_cast<const Source*>(from.x);
  float global;
  hold_x<L>(shared, [&](auto& memory, auto x_has_landed) {
    pdl_wait();
    Source values = x[min(threadIdx.x, BLOCKS - 1)];
    global = source.global_scale<Recipe<ELEMENT>>();
    values.words[0] = opaque(values.words[0]);  // waits for the load
    x_has_landed();
#pragma unroll 1
    for (int block = threadIdx.x; block < BLOCKS; block += L::CONSUMERS * WARP) {
      const Source next = x[min(block + L::CONSUMERS * WARP, BLOCKS - 1)];
      reinterpret_cast<Source*>(memory.held_x)[block] = rounded_block<Recipe>(values, global);
      values = next;
    }
  });
  return global;
}
