// Attention for 64 heads a block, with wgmma, on rows of 448 codes and 64 RoPE values.
//
// Five groups of warps pass the tiles along. The fetchers bring a tile to shared memory, and the decoders make it BF16.
// The scorers multiply the queries by it and weigh the scores. Two groups of adders each add it to half of the sums.
#include "common/mma.cuh"
#include "common/wgmma.cuh"
#include "fp8kv/attend/outgoing.cuh"
#include "fp8kv/attend/stored.cuh"

constexpr int CHUNKS = HEAD_DIMS / SLICE, STEPS = TILE_ROWS / MMA_DEPTH;
constexpr int QUARTER = HEAD_DIMS / 4 / MMA_COLUMNS;  // a wider wgmma needs more registers than a warp starts with
constexpr int DECODED = 3, WEIGHED = 2;  // tiles in each state that shared memory has room for
enum Role { FETCHER, DECODER, SCORER, ADDER, ROLES = ADDER + 2 };
static_assert(CODE_DIMS == 448 && ROPE_DIMS == 64 && HEADS == 64 && TEAMS == 1, "the roles are cut to these sizes");

// A scorer's registers, for the two adders that have its place in their groups.
struct Weights {
  Vector<u32, 4> operands[STEPS][GROUP_THREADS];
  float2 shrinks[HEADS / 2];
};

// Every thread of a group arrives.
template <int COUNT> DEVICE void init(Turns<COUNT>& turns, int filling_groups, int draining_groups) {
  turns.init(COUNT, ROLES * GROUP_THREADS, filling_groups * GROUP_THREADS, draining_groups * GROUP_THREADS);
}

struct Buffers {
  Matrix<HEADS, HEAD_DIMS> queries;
  Matrix<TILE_ROWS, HEAD_DIMS> decoded[DECODED];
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
  Barrier queries_landed;
  Turns<STAGES> stored;
  Turns<DECODED> decoded;
  Turns<WEIGHED> weighed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE int thread_in_group() { return threadIdx.x % GROUP_THREADS; }

DEVICE void fetch_tiles(Shared& shared, const Job& job, const Locator& locator, int tiles) {
  Fetcher<GROUP_WARPS> fetcher(thread_in_group() / WARP);
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    fetcher.find(locator, tile);
    shared.stored.wait_for_room(tile);
    fetcher.fetch(shared.buffers.stored[tile % STAGES], job, tile);
    arrive_after_copies(shared.stored.filled[tile % STAGES]);
    shared.stored.publish(tile);
  }
}

// Four lanes share a row.
DEVICE void decode_tiles(Shared& shared, int tiles) {
  const int row = thread_in_group() / 4;
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    const Stored& stored = shared.buffers.stored[tile % STAGES];
    auto& decoded = shared.buffers.decoded[tile % DECODED];
    shared.stored.wait_for(tile);
    shared.decoded.wait_for_room(tile);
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
    shared.stored.release(tile);
    show_to_wgmma();
    shared.decoded.publish(tile);
  }
}

// Weights are held back until the next tile's products are half done, so that the adders do not delay them.
DEVICE void score_tiles(Shared& shared, float factor, int tiles, Tally (&tallies)[2]) {
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    const auto& keys = shared.buffers.decoded[tile % DECODED];
    float products[TILE_ROWS / MMA_COLUMNS][4];
    shared.decoded.wait_for(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * CHUNKS; ++step) {
      wgmma_from_shared<BF16>(products, shared.buffers.queries.step(step), keys.step(step), step > 0);
      if (step == 2 * CHUNKS && tile > 0) shared.weighed.publish(tile - 1);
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
      shrinks[half] = tallies[half].weigh<1, 2>(scores[half]);
    }
    auto pair = [&](int half, int i) { return round_to_pair<BF16>(scores[half][i], scores[half][i + 1]); };
    Weights& weights = shared.buffers.weights[tile % WEIGHED];
    shared.weighed.wait_for_room(tile);
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      weights.operands[i / 4][thread_in_group()] = {pair(0, i), pair(1, i), pair(0, i + 2), pair(1, i + 2)};
    if (lane_t() == 0) weights.shrinks[thread_in_group() / 4] = {shrinks[0], shrinks[1]};
    if (tile + 1 == tiles) shared.weighed.publish(tile);
  }
}

DEVICE void add_tiles(Shared& shared, int tiles, int half, float (&sums)[2][QUARTER][4]) {
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    shared.weighed.wait_for(tile);
    const Weights& weights = shared.buffers.weights[tile % WEIGHED];
    const int thread = thread_in_group();
    const float2 shrinks = weights.shrinks[thread / 4];
    const Vector<u32, 4> operands[STEPS] = {weights.operands[0][thread], weights.operands[1][thread]};
    shared.weighed.release(tile);
    const auto& chunks = shared.buffers.decoded[tile % DECODED].chunks;
#pragma unroll
    for (auto& quarter : sums) shrink_rows(quarter, {shrinks.x, shrinks.y});
    const u64 values = describe_columns(shared_address(chunks[half * CHUNKS / 2]), sizeof(chunks[0]));
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int step = i / 2, quarter = i % 2, offset = step * CHUNK_BYTES + quarter * 2 * sizeof(chunks[0]) / 16;
      wgmma<BF16, true>(sums[quarter], operands[step].at, values + offset);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    shared.decoded.release(tile);
  }
}

// The adders have nothing else to do at first.
DEVICE void copy_queries(Matrix<HEADS, HEAD_DIMS>& queries, const Job& job) {
  constexpr int PIECES = HEAD_DIMS / PIECE;
  const u8* rows = reinterpret_cast<const u8*>(job.call.queries + job.output_row(0) * HEAD_DIMS);
  const u32 adder = threadIdx.x - ADDER * GROUP_THREADS, piece = adder % PIECES;
#pragma unroll
  for (int first = 0; first < HEADS; first += 2 * GROUP_THREADS / PIECES) {
    const int head = first + adder / PIECES;
    const u32 destination = shared_address(&queries.piece(head, piece / 8, piece % 8));
    copy_16_bytes(destination, rows, 16 * (adder + first * PIECES), head < job.heads);
  }
}

// Read anew, so that no register has to keep what follows from it.
DEVICE u32 block_again() {
  u32 block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}

extern "C" __global__ void __launch_bounds__(ROLES * GROUP_THREADS, 1)
    attend(const __grid_constant__ Call call, const __grid_constant__ Ending ending) {
  extern __shared__ Shared dynamic[];
  Shared& shared = dynamic[0];
  let_next_kernel_start();
  const Job job(call, 0);
  const int role = warp_id() / GROUP_WARPS;
  init(shared.stored, 2, 1);  // the fetchers count twice, once for their copies
  init(shared.decoded, 1, 2);
  init(shared.weighed, 1, 2);
  if (threadIdx.x == 0) shared.queries_landed.init(2 * GROUP_THREADS);
  Locator locator(job);
  __syncthreads();
  wait_for_earlier_kernels();
  const int tiles = locator.read_bounds();

  auto wait_until_all_are_added = [&] { shared.decoded.wait_for_room(tiles - 1 + DECODED); };
  auto upper_head = [] { return thread_in_group() / WARP * MMA_ROWS + lane_g(); };
  if (role == FETCHER) {
    shrink_registers<48>();
    fetch_tiles(shared, job, locator, tiles);
  } else if (role == DECODER) {
    shrink_registers<40>();
    decode_tiles(shared, tiles);
  } else if (role == SCORER) {
    shrink_registers<56>();
    shared.ending.fetch(job, ending, thread_in_group(), GROUP_THREADS);
    shared.queries_landed.wait(0);
    Tally tallies[2] = {{NO_TOP, 0.f}, {NO_TOP, 0.f}};
    score_tiles(shared, call.factor, tiles, tallies);
    wait_until_all_are_added();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_across<1, 2>(tallies[half].total);
      if (lane_t() == 0) shared.outgoing.tallies[0][upper_head() + 8 * half] = {tallies[half].top, total};
    }
  } else {
    copy_queries(shared.buffers.queries, job);
    grow_registers<168>();
    wait_for_own_copies();
    show_to_wgmma();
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
  shared.outgoing.deliver<ROLES * GROUP_THREADS>(Job(call, 0, block_again()), shared.ending, ending.results);
}
