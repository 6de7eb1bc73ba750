// y = epilogue(prologue(x) * w^T) for small M, on mma.sync. On Hopper that is a few tiles of 32 tokens at most.
// The time goes into reading w, and about 1.5 us into latency: the wait for the kernel before, the first x, and the
// final sum. So everything here serves to keep the weights streaming, from one kernel into the next.
//
// Shapes: x [tokens][columns], w [rows][columns], y [tokens][rows]. A strip is 32 rows of w.
// Traits: those of SmallMConfig; a Prologue and an Epilogue; and WARPS, REGISTERS and HAS_SPARE_WARPS, which
// metrale/gemm/occupancy.py chooses.
// Grid: (tile of rows x split of K, tile of tokens). A tile's splits are one cluster.
// Warps: STRIP_WARPS consumers for each strip, one that loads weights, and one that loads x. Spare ones hold
// registers until pdl_wait, which keeps a second block of this launch off the SM.
// Barriers: the pipeline; inbox_full or, with no cluster, named barrier 1 for the partial sums; the prologue's 2 and 3.
#pragma once
#include "gemm/epilogues.cuh"
#include "gemm/output.cuh"
#include "gemm/prologues.cuh"
#include "gemm/small_m/consumer.cuh"
#include "gemm/small_m/producer.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::gemm {

template <class Traits> struct SmallMParams {
  SmallMOperands operands;
  Output<typename Traits::Element> output;
  typename Traits::Prologue::Params prologue;
  typename Traits::Epilogue::Params epilogue;
};

// The tile scheduler: each block has one tile.
template <class Config> DEVICE SmallMTile tile_of_block(const SmallMOperands& from, uint3 block, dim3 grid) {
  const int first_strip = block.x / Config::SPLITS * Config::STRIPS, first_token = block.y * Config::TOKENS;
  return {int(block.x % Config::SPLITS),
          first_strip, min(Config::STRIPS, int(ceil_div(u32(from.rows), STRIP_ROWS)) - first_strip),
          first_token, min(Config::TOKENS, from.tokens - first_token),
          grid.y == 1};
}

template <class Traits>
__global__ void __maxnreg__(Traits::REGISTERS) gemm_small_m(const __grid_constant__ SmallMParams<Traits> params) {
  using Half = typename Traits::Element;
  using Config = SmallMConfig<Traits, Traits::Prologue::COLUMNS>;
  using Producer = SmallMProducer<Config>;
  using Consumer = SmallMConsumer<Config>;
  constexpr int STRIP_WARPS = Config::STRIP_WARPS, SPLITS = Config::SPLITS;
  const SmallMOperands& from = params.operands;
  // Copies, which the compiler need not read again after each store.
  const Output<Half> output = params.output;
  const auto prologue_params = params.prologue;
  const auto epilogue_params = params.epilogue;
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<typename Config::SharedStorage*>(shared_bytes);
  const SmallMTile tile = tile_of_block<Config>(from, blockIdx, gridDim);
  const u32 warp = warp_id(), consumers = tile.strips * STRIP_WARPS;

#if HOPPER
  // This never runs, but makes the compiler allot all the registers.
  if (Traits::HAS_SPARE_WARPS && from.tokens < 0) setmaxnreg_inc<Traits::REGISTERS>();
  if (warp == Config::WEIGHT_WARP && elect_one()) tma_prefetch_descriptor(from.weights_tma);
#endif
  constexpr int THREADS = Traits::WARPS * WARP;
  shared.pipeline.init(Config::STAGES, THREADS, 2 * Producer::LOAD_ARRIVALS, consumers * Consumer::ARRIVALS);
#if HOPPER
  if (SPLITS > 1 && warp == Config::X_WARP && elect_one()) shared.inbox_full.init(1);
  fence_mbarrier_init();
  if (SPLITS > 1) cluster_arrive();
#endif
  __syncthreads();
#if HOPPER
  if (SPLITS > 1) cluster_wait();  // racecheck hangs unless the producers wait here too
  if (SPLITS > 1 && threadIdx.x == 0) {
    const int strips_of_sums = Consumer::own_tokens(tile) * tile.strips * Config::PARTS;
    shared.inbox_full.arrive_expect_tx(strips_of_sums * STRIP_ROWS * sizeof(float));
  }
#endif

  if (from.timing.triggers_at_start) pdl_launch_dependents();
  Producer producer = {from, shared, tile};
  if (warp == Config::WEIGHT_WARP) producer.load_weights();
  const int row = (tile.first_strip + warp / STRIP_WARPS) * STRIP_ROWS + lane_id();
  const bool has_first_token = warp < consumers && warp % STRIP_WARPS == 0 && tile.split == 0;
  typename Traits::Epilogue epilogue(epilogue_params, {output.y, row, from.rows, has_first_token});
  typename Traits::Prologue prologue;
  if (warp < Config::CONSUMERS || warp == Config::X_WARP)
    prologue.template run<Config>(prologue_params, shared, from.x, [&] { epilogue.load_with_x(); });
  if (warp == Config::X_WARP) producer.load_x();
  if (warp >= consumers) return HOPPER ? pdl_wait() : cp_async_wait_all();

  const Consumer consumer = {tile, shared, from.chain_stages, warp};
  const auto addresses = consumer.addresses();
  pdl_wait();
  LoadedTerms loaded = output.load(min(row, from.rows - 1));
  loaded.x_scale = prologue.x_scale(loaded.x_scale);
  const auto index_of = [&](i64 token) { return (tile.first_token + token) * from.rows + row; };
  Half sources[Consumer::TURNS];
  if (row < from.rows)
    consumer.for_own_tokens([&](int turn, i64 token) { epilogue.load_source(index_of(token), sources[turn]); });
  epilogue.before_mainloop();
  typename Consumer::Sums sums;
  PipelineState at;
  consumer.multiply(sums, addresses, at);
  consumer.send(sums);
  const RowTerms terms = output.terms(loaded, Config::Weights::SHRINK);
  if (SPLITS == 1) named_barrier_sync(1, consumers * WARP);
  else shared.inbox_full.wait(0);
  if (row >= from.rows) return;
  consumer.finish(terms, [&](int turn, i64 token, Half result) {
    epilogue.store(index_of(token), result, sources[turn]);
  });
}

}  // namespace metrale::gemm
