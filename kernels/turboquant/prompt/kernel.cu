// Attention for many queries, with wgmma. A block's queries share each tile of keys and values in shared memory.
//
// One group of warps brings the tiles, and two groups of consumers each have 64 rows of queries. The consumers take
// turns at the tensor cores: one adds a tile's values and multiplies by the next one's keys, while the other weighs its
// scores. If the scale is negative, NEGATES gives that sign to the products.
#include "turboquant/prompt/output.cuh"
#include "turboquant/prompt/tiles.cuh"

constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS;

struct Shared {
  SwizzledTile<GROUP_ROWS, WIDTH> queries[CONSUMERS];
  Tiles tiles;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// A lane has two rows, eight apart.
class Consumer {
  Shared& shared;
  const Call& call;
  const int group, first_row, upper_row;  // the warp's first, and the lane's
  u32 taken = 0;                          // the tiles of earlier jobs
  RowSoftmax softmaxes[2];
  Sums sums;
  float products[TILE_TOKENS / MMA_COLUMNS][4];
  u32 weights[TILE_TOKENS / MMA_DEPTH][4];

  DEVICE void take_turn() const { named_barrier_sync_unaligned(1 + group, CONSUMERS * WARPGROUP_THREADS); }
  DEVICE void pass_turn() const { named_barrier_arrive(2 - group, CONSUMERS * WARPGROUP_THREADS); }

  DEVICE void copy_queries(const Place& place) const {
    if (!place.exists(call)) return;
#pragma unroll
    for (int down = 0; down <= 8; down += 8) {
      const bool exists = place.has_row(call, upper_row + down);
      const u64 query = place.query_at(call, exists ? upper_row + down : 0);
      copy_row(shared.queries[group], first_row % GROUP_ROWS + down, call.queries.rows + query * WIDTH, exists);
    }
  }

  DEVICE void start_scoring(const Tile& keys) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < GROUPS; ++step)
      wgmma_ss<Half, NEGATES>(products, shared.queries[group].step(step), keys.step(step), step > 0);
    wgmma_commit();
  }

  DEVICE void start_adding(const Tile& values) {
    const u64 first = mn_major_descriptor(shared_address(&values), sizeof(values.chunks[0]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < TILE_TOKENS / MMA_DEPTH; ++step)
      wgmma_rs<Half, true>(sums, weights[step], first + step * CHUNK_BYTES);
    wgmma_commit();
  }

  DEVICE void mask(const Job& job, int tile) {
    const int first = job.first_entry(tile) + 2 * lane_t();
    const Sight sights[2] = {job.sight_of(upper_row, first), job.sight_of(upper_row + 8, first)};
#pragma unroll
    for (int i = 0; i < TILE_TOKENS / 2; ++i)
      if (!sights[i / 2 % 2].sees(i / 4 * MMA_COLUMNS + i % 2)) products[i / 4][i % 4] = MASKED;
  }

  DEVICE void weigh() {
    const float gain = call.queries.factor;
    rescale_rows(sums, {softmaxes[0].weigh(products, 0, gain), softmaxes[1].weigh(products, 1, gain)});
#pragma unroll
    for (int i = 0; i < TILE_TOKENS / 4; ++i)
      weights[i / 4][i % 4] = round_to_pair<Half>(products[i / 2][i % 2 * 2], products[i / 2][i % 2 * 2 + 1]);
    pin(weights), pin(sums);
  }

  // A query that sees a value that was disarmed gives NaN. Each lane of a quad looks at 32 entries.
  DEVICE void note_harm(const Job& job, int tile, const RowBits& harmful) {
    const int first = job.first_entry(tile) + WARP * lane_t();
#pragma unroll 1
    for (u32 left = harmful.at[lane_t()]; left; left &= left - 1)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (job.sight_of(upper_row + 8 * half, first).sees(__ffs(left) - 1))
          softmaxes[half].sum = __uint_as_float(~0u);
  }

  DEVICE void attend(const Job& job, const Place& next) {
    Tiles& tiles = shared.tiles;
    take_turn();
#pragma unroll 1
    for (int tile = 0; tile < job.tiles; ++tile, ++taken) {
      start_scoring(tiles.consumer_wait(KEYS, taken));
      pass_turn();
      wgmma_wait<0>();
      pin(products), pin(sums), pin(weights);
      if (tile) tiles.release(VALUES, taken - 1);
      tiles.release(KEYS, taken);
      if (job.is_masked(tile)) mask(job, tile);
      weigh();
      const Tile& values = tiles.consumer_wait(VALUES, taken);
      if (job.is_masked(tile)) note_harm(job, tile, tiles.harmful[taken % STAGES]);
      take_turn();
      start_adding(values);
    }
    pass_turn();
    copy_queries(next);
    wgmma_wait<0>();
    pin(sums), pin(weights);
    tiles.release(VALUES, taken - 1);
  }

 public:
  DEVICE Consumer(Shared& shared, const Call& call, int warp)
      : shared(shared), call(call), group(warp / WARPGROUP_WARPS), first_row(warp * MMA_ROWS),
        upper_row(first_row + lane_g()) {}

  DEVICE void run() {
    if (group == 1) pass_turn();
    Place next(call, 0);
    copy_queries(next);
#pragma unroll 1
    for (u32 round = 1; next.exists(call); ++round) {
      const Job job(call, next);
      next = {call, round};
      softmaxes[0] = softmaxes[1] = {};
#pragma unroll
      for (auto& tile : sums) tile[0] = tile[1] = tile[2] = tile[3] = 0.f;
      cp_async_wait_all();
      fence_proxy_async();
      if (job.tiles) attend(job, next);
      else copy_queries(next);
      deliver(call, job, upper_row, sums, softmaxes);
    }
    if (group == 0) take_turn();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Call call) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  const int warp = warp_id();
  for (auto& turns : shared.tiles.turns) turns.init(STAGES, THREADS, 1, CONSUMERS * WARPGROUP_WARPS);
  fence_mbarrier_init();
  __syncthreads();
  if (IS_SPLIT) wait_then_let_finish_start();
  else pdl_wait();  // an early start would crowd the next kernel onto the SMs that end first
  if (warp < WARPGROUP_WARPS) {
    setmaxnreg_dec<56>();
    shared.tiles.fill(call, Side(warp % 2), warp / 2);
  } else {
    setmaxnreg_inc<224>();
    Consumer(shared, call, warp - WARPGROUP_WARPS).run();
  }
}
