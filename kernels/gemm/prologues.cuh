// The small-M GEMM's prologues. For one token, each block can do the step before the product itself, and keep all of x
// in shared memory. The norm costs 0.5 us so. In a kernel of its own it costs 0.7, and the boundary between the kernels
// another 0.5, or 1 while memory is busy. metrale/gemm/fusion.py has the host's side.
#pragma once
#include "decode/norm.cuh"
#include "nvfp4/recipes.cuh"
#include "ptx/barrier.cuh"
#include "ptx/pdl.cuh"

namespace metrale::gemm {

// Leaves x to the pipeline. It also shows what a prologue has.
struct NoPrologue {
  struct Params { int unused; };
  static constexpr int COLUMNS = 0;  // of the x that it leaves in shared.resident_x

  // The consumers and the x warp call this before pdl_wait. with_x() may start other loads beside those of x.
  template <class Config, class WithX>
  DEVICE void run(const Params&, typename Config::SharedStorage&, const u8* x, WithX with_x) {}

  // The global scale of x, given the one in the kernel's Output.
  DEVICE float x_scale(float given) const { return given; }
};

// The consumers call make(shared, x_has_landed). The warp that would load x only learns when it has landed.
template <class Config, int COLUMNS, class Make>
DEVICE void make_resident_x(typename Config::SharedStorage& storage, Make make) {
  constexpr int THREADS = Config::CONSUMERS * WARP;
  auto x_has_landed = [] { named_barrier_sync_unaligned(2, THREADS + WARP); };
  if (warp_id() > Config::CONSUMERS) return x_has_landed();
  auto& shared = in_shared<typename Config::SharedStorage>(uniform(shared_address(&storage)));
#pragma unroll 1
  for (int past = COLUMNS + threadIdx.x; past < Config::RESIDENT_BYTES / sizeof(u16); past += THREADS)
    shared.resident_x[past] = {};
  make(shared, x_has_landed);
  named_barrier_sync(3, THREADS);
}

// As decode::rms_norm with SHARES warps.
template <class Half, int K, int SHARES> struct NormPrologue : NoPrologue {
  struct Params {
    const float* gains;  // no kernel writes them
    float eps;
  };
  static constexpr int COLUMNS = K;

  template <class Config, class WithX>
  DEVICE void run(const Params& params, typename Config::SharedStorage& storage, const u8* x, WithX with_x) {
    using Norm = decode::RowNorm<Half, float, K, SHARES, Config::CONSUMERS>;
    static_assert(sizeof(typename Norm::Squares) <= sizeof(storage.scratch), "the norm has too many shares");
    make_resident_x<Config, K>(storage, [&](auto& shared, auto x_has_landed) {
      auto& squares = reinterpret_cast<typename Norm::Squares&>(shared.scratch);
      Norm norm(warp_id());
      norm.load_gains(params.gains);
      pdl_wait();
      norm.load_values(reinterpret_cast<const Half*>(x));
      with_x();
      norm.add_squares(squares);
      x_has_landed();
      norm.store(shared.resident_x, squares, params.eps);
    });
  }
};

// Input quantisation, as nvfp4::quantize_input.
template <class Half, int K, class Recipe> struct QuantizePrologue {
  using Params = nvfp4::ScaleSource;
  static constexpr int COLUMNS = K;
  float global_scale;

  template <class Config, class WithX>
  DEVICE void run(const Params& source, typename Config::SharedStorage& storage, const u8* x, WithX with_x) {
    using Values = Floats<Half, nvfp4::BLOCK>;
    constexpr int BLOCKS = K / nvfp4::BLOCK, THREADS = Config::CONSUMERS * WARP;
    const Values* const blocks = reinterpret_cast<const Values*>(x);
    make_resident_x<Config, K>(storage, [&](auto& shared, auto x_has_landed) {
      pdl_wait();
      Values values = blocks[min(threadIdx.x, BLOCKS - 1)];
      with_x();
      global_scale = source.global_scale<Recipe>();
      values.words[0] = opaque(values.words[0]);  // waits for the load
      x_has_landed();
#pragma unroll 1
      for (int block = threadIdx.x; block < BLOCKS; block += THREADS) {
        const Values next = blocks[min(block + THREADS, BLOCKS - 1)];
        reinterpret_cast<Values*>(shared.resident_x)[block] = nvfp4::rounded_block<Recipe>(values, global_scale);
        values = next;
      }
    });
  }

  DEVICE float x_scale(float) const { return global_scale; }
};

}  // namespace metrale::gemm
