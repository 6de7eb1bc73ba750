// Attention for 64 heads a block, with wgmma, on rows of 448 codes and 64 RoPE values.
//
// Five groups of warps pass the tiles along. The fetchers bring a tile to shared memory, and the decoders make it BF16.
// The scorers multiply the queries by it and weigh the scores. Two groups of adders each add it to half of the sums.
#include "ptx/mma.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "fp8kv/attend/outgoing.cuh"
#include "fp8kv/attend/stored.cuh"

constexpr int CHUNKS = HEAD_DIMS / SLICE, STEPS = TILE_ROWS / MMA_DEPTH;
constexpr int QUARTER = HEAD_DIMS / 4 / MMA_COLUMNS;  // a wider wgmma needs more registers than a warp starts with
constexpr int DECODED = 3, WEIGHED = 2;  // tiles in each state that shared memory has room for
enum Role { FETCHER, DECODER, SCORER, ADDER, ROLES = ADDER + 2 };
static_assert(CODE_DIMS == 448 && ROPE_DIMS == 64 && HEADS == 64 && TEAMS == 1, "the roles are cut to these sizes");

// A scorer's registers, for the two adders that have its place in their groups.
struct Weights {
  Vector<u32, 4> operands[STEPS][WARPGROUP_THREADS];
  float2 shrinks[HEADS / 2];
};

// Every thread of a group arrives.
template <int COUNT> DEVICE void init(FixedPipeline<COUNT>& turns, int filling_groups, int draining_groups) {
  turns.init(COUNT, ROLES * WARPGROUP_THREADS, filling_groups * WARPGROUP_THREADS, draining_groups * WARPGROUP_THREADS);
}

struct Buffers {
  SwizzledTile<HEADS, HEAD_DIMS> queries;
  SwizzledTile<TILE_ROWS, HEAD_DIMS> decoded[DECODED];
  Stored stored[STAGES];
  Weights weights[WEIGHED];
};

struct Shared {
  union {
    Buffers buffers;
    Outgoing<8> outgoing;
  };
  OwnEnding ending;
  u32 valid[DECODED];  // a bit for each row of a tile
  Mbarrier queries_landed;
  FixedPipeline<STAGES> stored;
  FixedPipeline<DECODED> decoded;
  FixedPipeline<WEIGHED> weighed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE int thread_in_group() { return threadIdx.x % WARPGROUP_THREADS; }

DEVICE void fetch_tiles(Shared& shared, const Job& job, const Locator& locator, int tiles) {
  Fetcher<WARPGROUP_WARPS> fetcher(thread_in_group() / WARP);
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    fetcher.find(locator, tile);
    shared.stored.producer_acquire(tile);
    fetcher.fetch(shared.buffers.stored[tile % STAGES], job, tile);
    cp_async_mbarrier_arrive(shared.stored.full[tile % STAGES]);
    shared.stored.producer_commit(tile);
  }
}

// Four lanes share a row.
DEVICE void decode_tiles(Shared& shared, int tiles) {
  const int row = thread_in_group() / 4;
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    const Stored& stored = shared.buffers.stored[tile % STAGES];
    auto& decoded = shared.buffers.decoded[tile % DECODED];
    shared.stored.consumer_wait(tile);
    shared.decoded.producer_acquire(tile);
    const u32 valid = __ballot_sync(ALL_LANES, stored.is_valid[lane_id()]);
    if (thread_in_group() == 0) shared.valid[tile % DECODED] = valid;
    const auto* const codes = reinterpret_cast<const TwoPieces<CodePiece>*>(stored.units[row]) + lane_t();
    TwoPieces<CodePiece> next = codes[0];
    float next_scale = stored.scale(row, 0);
#pragma unroll
    for (int chunk = 0; chunk < CODE_SLICES; ++chunk) {
      const auto own = next;  // the compiler moves no load above a store
      const float scale = next_scale;
      if (chunk + 1 < CODE_SLICES) next = codes[4 * (chunk + 1)];
      if (chunk + 1 < CODE_SLICES && UE8M0) next_scale = stored.scale(row, chunk + 1);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        decoded.piece<HalfPiece>(row, chunk, 2 * lane_t() + i) = decode_piece(own.at[i], scale);
    }
    const auto rope = reinterpret_cast<const TwoPieces<HalfPiece>*>(stored.units[row] + Stored::CODE_UNITS)[lane_t()];
#pragma unroll
    for (int i = 0; i < 2; ++i) decoded.piece<HalfPiece>(row, CODE_SLICES, 2 * lane_t() + i) = rope.at[i];
    shared.stored.consumer_release(tile);
    fence_proxy_async();
    shared.decoded.producer_commit(tile);
  }
}

// Weights are held back until the next tile's products are half done, so that the adders do not delay them.
DEVICE void score_tiles(Shared& shared, float factor, int tiles, SoftmaxState (&states)[2]) {
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    const auto& keys = shared.buffers.decoded[tile % DECODED];
    float products[TILE_ROWS / MMA_COLUMNS][4];
    shared.decoded.consumer_wait(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * CHUNKS; ++step) {
      wgmma_ss<BF16>(products, shared.buffers.queries.step(step), keys.step(step), step > 0);
      if (step == 2 * CHUNKS && tile > 0) shared.weighed.producer_commit(tile - 1);
    }
    wgmma_commit();
    const u32 valid = shared.valid[tile % DECODED] >> 2 * lane_t();
    wgmma_wait<0>();
    pin(products);

    float scores[2][8], shrinks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        scores[half][i] = valid & 1 << i / 2 * 8 + i % 2 ? products[i / 2][2 * half + i % 2] * factor : MASKED;
      shrinks[half] = states[half].update<1, 2>(scores[half]);
    }
    auto pair = [&](int half, int i) { return round_to_pair<BF16>(scores[half][i], scores[half][i + 1]); };
    Weights& weights = shared.buffers.weights[tile % WEIGHED];
    shared.weighed.producer_acquire(tile);
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      weights.operands[i / 4][thread_in_group()] = {pair(0, i), pair(1, i), pair(0, i + 2), pair(1, i + 2)};
    if (lane_t() == 0) weights.shrinks[thread_in_group() / 4] = {shrinks[0], shrinks[1]};
    if (tile + 1 == tiles) shared.weighed.producer_commit(tile);
  }
}

DEVICE void add_tiles(Shared& shared, int tiles, int half, float (&sums)[2][QUARTER][4]) {
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    shared.weighed.consumer_wait(tile);
    const Weights& weights = shared.buffers.weights[tile % WEIGHED];
    const int thread = thread_in_group();
    const float2 shrinks = weights.shrinks[thread / 4];
    const Vector<u32, 4> operands[STEPS] = {weights.operands[0][thread], weights.operands[1][thread]};
    shared.weighed.consumer_release(tile);
    const auto& chunks = shared.buffers.decoded[tile % DECODED].chunks;
#pragma unroll
    for (auto& quarter : sums) rescale_rows(quarter, {shrinks.x, shrinks.y});
    const u64 values = mn_major_descriptor(shared_address(chunks[half * CHUNKS / 2]), sizeof(chunks[0]));
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int step = i / 2, quarter = i % 2, offset = step * CHUNK_BYTES + quarter * 2 * sizeof(chunks[0]) / 16;
      wgmma_rs<BF16, true>(sums[quarter], operands[step].at, values + offset);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    shared.decoded.consumer_release(tile);
  }
}

// The adders have nothing else to do at first.
DEVICE void copy_queries(SwizzledTile<HEADS, HEAD_DIMS>& queries, const Job& job) {
  constexpr int PIECES = HEAD_DIMS / PIECE;
  const u8* rows = reinterpret_cast<const u8*>(job.call.queries + job.output_row(0) * HEAD_DIMS);
  const u32 adder = threadIdx.x - ADDER * WARPGROUP_THREADS, piece = adder % PIECES;
#pragma unroll
  for (int first = 0; first < HEADS; first += 2 * WARPGROUP_THREADS / PIECES) {
    const int head = first + adder / PIECES;
    const u32 destination = shared_address(&queries.piece(head, piece / 8, piece % 8));
    cp_async_16(destination, rows, 16 * (adder + first * PIECES), head < job.heads);
  }
}

// Read anew, so that no register has to keep what follows from it.
DEVICE u32 block_again() {
  u32 block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}

extern "C" __global__ void __launch_bounds__(ROLES * WARPGROUP_THREADS, 1)
    attend(const __grid_constant__ Call call, const __grid_constant__ Ending ending) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  pdl_launch_dependents();
  const Job job(call, 0);
  const int role = warp_id() / WARPGROUP_WARPS;
  init(shared.stored, 2, 1);  // the fetchers count twice, once for their copies
  init(shared.decoded, 1, 2);
  init(shared.weighed, 1, 2);
  if (threadIdx.x == 0) shared.queries_landed.init(2 * WARPGROUP_THREADS);
  Locator locator(job);
  __syncthreads();
  pdl_wait();
  const int tiles = locator.read_bounds();

  auto wait_until_all_are_added = [&] { shared.decoded.producer_acquire(tiles - 1 + DECODED); };
  auto upper_head = [] { return thread_in_group() / WARP * MMA_ROWS + lane_g(); };
  if (role == FETCHER) {
    setmaxnreg_dec<48>();
    fetch_tiles(shared, job, locator, tiles);
  } else if (role == DECODER) {
    setmaxnreg_dec<40>();
    decode_tiles(shared, tiles);
  } else if (role == SCORER) {
    setmaxnreg_dec<56>();
    shared.ending.fetch(job, ending, thread_in_group(), WARPGROUP_THREADS);
    shared.queries_landed.wait(0);
    SoftmaxState states[2] = {{EMPTY_MAX, 0.f}, {EMPTY_MAX, 0.f}};
    score_tiles(shared, call.factor, tiles, states);
    wait_until_all_are_added();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_across<1, 2>(states[half].sum);
      if (lane_t() == 0) shared.outgoing.states[0][upper_head() + 8 * half] = {states[half].max, total};
    }
  } else {
    copy_queries(shared.buffers.queries, job);
    setmaxnreg_inc<168>();
    cp_async_wait_all();
    fence_proxy_async();
    shared.queries_landed.arrive();
    shared.queries_landed.wait(0);
    float sums[2][QUARTER][4] = {};
    add_tiles(shared, tiles, role - ADDER, sums);
    wait_until_all_are_added();
#pragma unroll
    for (int i = 0; i < 4 * QUARTER; ++i) {
      const int eighth = i / 2, half = i % 2, column = (role - ADDER) * HEAD_DIMS / 2 + 8 * eighth + 2 * lane_t();
      const float* const pair = sums[eighth / QUARTER][eighth % QUARTER] + 2 * half;
      reinterpret_cast<float2&>(shared.outgoing.sums[0][upper_head() + 8 * half][column]) = {pair[0], pair[1]};
    }
  }
  shared.outgoing.deliver<ROLES * WARPGROUP_THREADS>(Job(call, 0, block_again()), shared.ending, ending.results);
}
