// Prefill attention for many queries [request][token][head][WIDTH], with wgmma (Hopper only). In the decode kernel each
// warp reads all its tokens through L1, which limits it once there are many queries. Here 128 queries share each tile
// in shared memory. Compressed tokens are first dequantised (kv/dequantize.cu), so one kernel serves every format.
//
// Traits: Format, Splits (split_kv.cuh), GQA_RATIO, whether it IS_SPLIT, the Output type and its HEAD_DIM, and
//   SHARED_BYTES. If the scale is negative, NEGATES gives that sign to the products.
// Grid: any number of blocks, which take the work items (work.cuh) in waves.
// Warps: a producer warpgroup (producer.cuh), and two consumer warpgroups with 64 rows of queries each.
// Barriers: a full and an empty mbarrier for each stage of keys and of values. Through the named barriers 1 and 2 the
//   consumers ping-pong at the tensor cores: one adds a tile's values and multiplies by the next one's keys, while the
//   other does its softmax. That gains 6% on an H100; overlapping a warp's softmax with its own sums gains little.
#pragma once
#include "attention/prefill/epilogue.cuh"
#include "attention/prefill/producer.cuh"
#include "formats/kv/format.cuh"

namespace metrale::attention::prefill {

#if HOPPER
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS;

template <class C> struct Shared {
  SwizzledTile<WARPGROUP_ROWS, C::WIDTH> queries[CONSUMERS];
  Tiles<C> tiles;
};

// A lane has two rows, eight apart.
template <class C> class Consumer {
  using Half = typename C::Element;
  Shared<C>& shared;
  const PrefillParams<C>& params;
  const int warpgroup, first_row, upper_row;  // the warp's first, and the lane's
  u32 taken = 0;                              // the tiles of earlier work items
  RowSoftmax<Half> softmaxes[2];
  float sums[ceil_div(C::WIDTH, 32) * 4][4];  // columns past WIDTH only round up to one of wgmma's widths
  float products[C::TILE_TOKENS / MMA_COLUMNS][4];
  u32 weights[C::TILE_TOKENS / MMA_DEPTH][4];

  DEVICE void take_turn() const { named_barrier_sync_unaligned(1 + warpgroup, CONSUMERS * WARPGROUP_THREADS); }
  DEVICE void pass_turn() const { named_barrier_arrive(2 - warpgroup, CONSUMERS * WARPGROUP_THREADS); }

  DEVICE void copy_queries(const Coordinates<C>& item) const {
    if (!item.exists(params)) return;
#pragma unroll
    for (int down = 0; down <= 8; down += 8) {
      const bool exists = item.has_row(params.inputs, upper_row + down);
      const u64 query = item.query_at(params.inputs, exists ? upper_row + down : 0);
      const Half* const source = params.inputs.template query<typename C::Format>(query);
      copy_row(shared.queries[warpgroup], first_row % WARPGROUP_ROWS + down, source, exists);
    }
  }

  DEVICE void start_scoring(const Tile<C>& keys) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < C::WIDTH / MMA_DEPTH; ++step)
      wgmma_ss<Half, C::NEGATES>(products, shared.queries[warpgroup].step(step), keys.step(step), step > 0);
    wgmma_commit();
  }

  DEVICE void start_adding(const Tile<C>& values) {
    const u64 first = mn_major_descriptor(shared_address(&values), sizeof(values.chunks[0]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < C::TILE_TOKENS / MMA_DEPTH; ++step)
      wgmma_rs<Half, true>(sums, weights[step], first + step * CHUNK_BYTES);
    wgmma_commit();
  }

  DEVICE void apply_mask(const Work<C>& work, int tile) {
    const int first = work.first_entry(tile) + 2 * lane_t();
    const VisibleEntries<C::HAS_RING> visible[2] = {work.entries_of(upper_row, first),
                                                    work.entries_of(upper_row + 8, first)};
#pragma unroll
    for (int i = 0; i < C::TILE_TOKENS / 2; ++i)
      if (!visible[i / 2 % 2].contains(i / 4 * MMA_COLUMNS + i % 2)) products[i / 4][i % 4] = MASKED;
  }

  DEVICE void softmax() {
    const float gain = params.inputs.factor;
    rescale_rows(sums, {softmaxes[0].update(products, 0, gain), softmaxes[1].update(products, 1, gain)});
#pragma unroll
    for (int i = 0; i < C::TILE_TOKENS / 4; ++i)
      weights[i / 4][i % 4] = round_to_pair<Half>(products[i / 2][i % 2 * 2], products[i / 2][i % 2 * 2 + 1]);
    pin(weights), pin(sums);
  }

  // A query that sees a value that zero_non_finite removed gives NaN. Each lane of a quad looks at 32 entries.
  DEVICE void poison_rows(const Work<C>& work, int tile, const RowBits& non_finite) {
    const int first = work.first_entry(tile) + WARP * lane_t();
#pragma unroll 1
    for (u32 left = non_finite.at[lane_t()]; left; left &= left - 1)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (work.entries_of(upper_row + 8 * half, first).contains(__ffs(left) - 1))
          softmaxes[half].sum = __uint_as_float(~0u);
  }

  DEVICE void mainloop(const Work<C>& work, const Coordinates<C>& next) {
    Tiles<C>& tiles = shared.tiles;
    take_turn();
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++taken) {
      start_scoring(tiles.consumer_wait(kv::KEYS, taken));
      pass_turn();
      wgmma_wait<0>();
      pin(products), pin(sums), pin(weights);
      if (tile) tiles.release(kv::VALUES, taken - 1);
      tiles.release(kv::KEYS, taken);
      if (work.is_masked(tile)) apply_mask(work, tile);
      softmax();
      const Tile<C>& values = tiles.consumer_wait(kv::VALUES, taken);
      if (work.is_masked(tile)) poison_rows(work, tile, tiles.non_finite[taken % STAGES]);
      take_turn();
      start_adding(values);
    }
    pass_turn();
    copy_queries(next);
    wgmma_wait<0>();
    pin(sums), pin(weights);
    tiles.release(kv::VALUES, taken - 1);
  }

 public:
  DEVICE Consumer(Shared<C>& shared, const PrefillParams<C>& params, int warp)
      : shared(shared), params(params), warpgroup(warp / WARPGROUP_WARPS), first_row(warp * MMA_ROWS),
        upper_row(first_row + lane_g()) {}

  DEVICE void run(TileScheduler scheduler) {
    if (warpgroup == 1) pass_turn();
    Coordinates<C> next = scheduler.item(params, 0);
    copy_queries(next);
#pragma unroll 1
    for (u32 wave = 1; next.exists(params); ++wave) {
      const Work<C> work(params, next);
      next = scheduler.item(params, wave);
      softmaxes[0] = softmaxes[1] = {};
#pragma unroll
      for (auto& tile : sums) tile[0] = tile[1] = tile[2] = tile[3] = 0.f;
      cp_async_wait_all();
      fence_proxy_async();
      if (work.tiles) mainloop(work, next);
      else copy_queries(next);
      epilogue(params, work, upper_row, sums, softmaxes);
    }
    if (warpgroup == 0) take_turn();
  }
};

template <class Traits>
__global__ void __launch_bounds__(THREADS, 1)
    prefill_attention(const __grid_constant__ PrefillParams<Config<Traits>> params) {
  using C = Config<Traits>;
  static_assert(sizeof(Shared<C>) <= C::SHARED_BYTES, "the launch gives too little shared memory");
  Shared<C>& shared = dynamic_shared<Shared<C>>();
  const int warp = warp_id();
  for (auto& pipeline : shared.tiles.pipelines) pipeline.init(STAGES, THREADS, 1, CONSUMERS * WARPGROUP_WARPS);
  fence_mbarrier_init();
  __syncthreads();
  if (C::IS_SPLIT) pdl_wait_then_launch_merge();
  else pdl_wait();  // an early start would crowd the next kernel onto the SMs that end first
  if (warp < WARPGROUP_WARPS) {
    setmaxnreg_dec<56>();
    shared.tiles.produce(params, {blockIdx.x, gridDim.x}, kv::Side(warp % 2), warp / 2);
  } else {
    setmaxnreg_inc<224>();
    Consumer<C>(shared, params, warp - WARPGROUP_WARPS).run({blockIdx.x, gridDim.x});
  }
}
#endif

}  // namespace metrale::attention::prefill
