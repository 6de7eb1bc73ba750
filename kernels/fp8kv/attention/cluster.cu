// Attention over the FP8 cache for 64 heads a cluster, whose blocks share the dimensions out. It uses wgmma, on rows of
// 448 codes and 64 RoPE values.
//
// Shapes: queries and outputs [query][head][512]. A row, in a Traits::Format, is the key and the value of every head.
// Grid: a cluster of BLOCKS blocks for each 64 heads of a query. A block reads only its own dimensions of the rows.
// Warps: a warp loads each stored stage, and four warpgroups pass the tiles along. DEQUANTIZE makes a tile BF16. QK
// multiplies the queries by it, and sends each head's products to the block that owns the head. SOFTMAX adds up what
// the blocks have sent, makes it weights and sends those to every block. PV adds the tile to the sums.
// Barriers: a pipeline each for stored and decoded tiles, and mbarriers that count the bytes of products and weights.
// Those two need no barriers for being empty: a tile is decoded only once PV has added the one STAGES before it, which
// took every block's products and weights.
#pragma once
#include "fp8kv/attention/epilogue.cuh"
#include "fp8kv/attention/slice_loader.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/wgmma.cuh"

#if HOPPER
namespace metrale::fp8kv {

template <class Traits> struct ClusterAttention {
  using Format = typename Traits::Format;
  enum Role { PV, QK, SOFTMAX, DEQUANTIZE, LOAD, ROLES = LOAD + 2 };
  static constexpr int HEADS = Traits::HEADS, BLOCKS = Traits::BLOCKS, THREADS = ROLES * WARPGROUP_THREADS;
  static constexpr int STAGES = Traits::STAGES, STORED_STAGES = Traits::STORED_STAGES;
  static constexpr int TEAMS = 2, TEAM_WARPS = WARPGROUP_WARPS / TEAMS;  // of DEQUANTIZE
  static constexpr int DIMS = Format::HEAD_DIMS / BLOCKS, SLICES = DIMS / SLICE, RANGES = DIMS / RANGE_DIMS;
  static constexpr int RANGE_STEPS = RANGE_DIMS / MMA_DEPTH, TILE_STEPS = TILE_ROWS / MMA_DEPTH;
  // The softmax has LANES lanes for each of the block's own heads, and a lane has four scores of LANE_STEPS steps.
  static constexpr int OWN_HEADS = HEADS / BLOCKS, LANES = WARPGROUP_THREADS / OWN_HEADS, LANE_STEPS = 8 / LANES;
  static_assert(Format::CODE_DIMS == 448 && Format::ROPE_DIMS == 64 && HEADS == 64 && (BLOCKS == 2 || BLOCKS == 4));
  static_assert(STORED_STAGES <= (ROLES - LOAD) * WARPGROUP_WARPS && STORED_STAGES % TEAMS == 0);
  using Stored = StoredSlices<Format, SLICES, 0>;
  using Range = typename Stored::Range;

  // Both have an item for each step of 16 rows, each head, and each t of a quad.
  using Products = float4[BLOCKS][TILE_STEPS][OWN_HEADS][4];
  struct Weights {
    float2 pairs[TILE_STEPS][HEADS][4];  // two BF16 pairs
    float2 rescales[HEADS];              // only x is used
  };

  struct Shared {
    union {
      SwizzledTile<HEADS, DIMS> queries;
      SwizzledTile<TILE_ROWS, DIMS> decoded[STAGES];
      StagedSums<HEADS, DIMS> sums;
    };
    Stored stored[STORED_STAGES][1];
    Products products[STAGES];
    Weights weights[STAGES];
    Epilogue<Traits> epilogue;
    u32 valid[STAGES];
    FixedPipeline<STORED_STAGES> stored_tiles;
    FixedPipeline<STAGES> decoded_tiles;
    Mbarrier products_full[STAGES], weights_full[STAGES], queries_read, epilogue_full;
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");

  static DEVICE int thread_in_warpgroup() { return threadIdx.x % WARPGROUP_THREADS; }
  static DEVICE int upper_head() { return thread_in_warpgroup() / WARP * MMA_ROWS + lane_g(); }

  // Every thread arrives for itself, since racecheck does not accept one lane for its warp.
  static DEVICE void init(Shared& shared) {
    shared.stored_tiles.init(STORED_STAGES, THREADS, WARP, TEAM_WARPS * WARP);
    shared.decoded_tiles.init(STAGES, THREADS, TEAM_WARPS * WARP, 2 * WARPGROUP_THREADS);
    if (threadIdx.x < STAGES) shared.products_full[threadIdx.x].init(1), shared.weights_full[threadIdx.x].init(1);
    if (threadIdx.x == 0) shared.queries_read.init(WARPGROUP_THREADS), shared.epilogue_full.init(1);
    fence_mbarrier_init();
    __syncthreads();
    cluster_arrive(), cluster_wait();
  }

  // For a warpgroup.
  static DEVICE void receive(Mbarrier& full, u32 phase, u32 bytes) {
    if (thread_in_warpgroup() == 0) full.arrive_expect_tx(bytes);
    full.wait(phase);
  }

  // Four lanes share a row.
  static DEVICE void dequantize_row(SwizzledTile<TILE_ROWS, DIMS>& decoded, Stored& stored, int row, Range range) {
    TwoPieces<CodePiece> codes[SLICES];  // first, since the compiler moves no load above a store
    float scales[SLICES];
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      codes[slice] = reinterpret_cast<const TwoPieces<CodePiece>&>(stored.units[row][4 * slice + lane_t()]);
      scales[slice] = to_float(stored.scale(row, slice));
    }
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      auto piece = [&](int i) -> auto& { return decoded.template piece<HalfPiece>(row, slice, 2 * lane_t() + i); };
      if (range.has_codes(slice)) {
#pragma unroll
        for (int i = 0; i < 2; ++i) piece(i) = decode_piece<Format>(codes[slice].at[i], scales[slice]);
      } else {
        const auto rope = reinterpret_cast<const TwoPieces<HalfPiece>*>(&stored.units[row][4 * slice])[lane_t()];
        piece(0) = rope.at[0], piece(1) = rope.at[1];
      }
    }
  }

  // The teams take the tiles in turn, so that one works while the other waits for its fence.
  static DEVICE void dequantize_tiles(Shared& shared, Range range, int team, u32 tiles) {
    const int thread = threadIdx.x % (TEAM_WARPS * WARP);
    shared.queries_read.wait(0);
#pragma unroll 1
    for (u32 tile = team; tile < tiles; tile += TEAMS) {
      Stored& stored = shared.stored[tile % STORED_STAGES][0];
      shared.decoded_tiles.producer_acquire(tile);
      shared.stored_tiles.consumer_wait(tile);
      if (thread == 0) shared.valid[tile % STAGES] = stored.valid;
#pragma unroll 1
      for (int first = 0; first < TILE_ROWS; first += TILE_ROWS / TEAMS)
        dequantize_row(shared.decoded[tile % STAGES], stored, first + thread / 4, range);
      fence_proxy_async();
      shared.decoded_tiles.full[tile % STAGES].arrive();
      shared.stored_tiles.empty[tile % STORED_STAGES].arrive();
    }
  }

  // A warp's 16 heads go through shared memory to its registers, where they stay.
  static DEVICE void load_queries(u32 (&queries)[DIMS / MMA_DEPTH][4], Shared& shared, const Task<Traits>& task,
                                  int rank) {
    constexpr int PIECES = DIMS / PIECE;
    const u8* rows = reinterpret_cast<const u8*>(task.params.queries + task.output_row(0) * Format::HEAD_DIMS);
    const int first_head = thread_in_warpgroup() / WARP * MMA_ROWS, piece = lane_id() % PIECES;
#pragma unroll
    for (int first = 0; first < MMA_ROWS; first += WARP / PIECES) {
      const int head = first_head + first + lane_id() / PIECES, offset = 16 * ((head * BLOCKS + rank) * PIECES + piece);
      cp_async_16(shared_address(&shared.queries.piece(head, piece / 8, piece % 8)), rows, offset, head < task.heads);
    }
    cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < DIMS / MMA_DEPTH; ++step) {
      const int head = first_head + lane_id() % MMA_ROWS, number = step % 4 * 2 + lane_id() / MMA_ROWS;
      ldmatrix_x4(queries[step], shared_address(&shared.queries.piece(head, step / 4, number)));
    }
    shared.queries_read.arrive();
  }

  static DEVICE void multiply_qk(Shared& shared, const u32 (&queries)[DIMS / MMA_DEPTH][4], int rank, u32 tiles) {
    const int owner = upper_head() / OWN_HEADS, head = upper_head() % OWN_HEADS;
    PipelineState at;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile, at.advance(STAGES)) {
      float sums[RANGES][TILE_ROWS / MMA_COLUMNS][4];
      shared.decoded_tiles.wait_full(at);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < RANGES * RANGE_STEPS; ++i) {
        const int range = i % RANGES, step = range * RANGE_STEPS + i / RANGES;
        wgmma_rs<BF16>(sums[range], queries[step], shared.decoded[at.stage].step(step), i >= RANGES);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
#pragma unroll
      for (int i = 0; i < 2 * TILE_STEPS; ++i) {
        const int step = i / 2, half = i % 2;
        auto product = [&](int n) {
          return pairwise_sum<RANGES>([&](int range) { return sums[range][2 * step + n / 2][2 * half + n % 2]; });
        };
        st_async_to_rank(owner, &shared.products[at.stage][rank][step][head + 8 * half][lane_t()],
                         float4{product(0), product(1), product(2), product(3)}, shared.products_full[at.stage]);
      }
    }
  }

  static DEVICE SoftmaxState weigh_tiles(Shared& shared, float factor, int rank, u32 tiles) {
    const int own = thread_in_warpgroup() / LANES, head = rank * OWN_HEADS + own;
    const int lane = lane_id() % LANES, first_step = lane / 4;
    SoftmaxState state = SoftmaxState::empty();
    PipelineState at;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile, at.advance(STAGES)) {
      shared.decoded_tiles.wait_full(at);
      const u32 valid = shared.valid[at.stage] >> MMA_DEPTH * first_step + 2 * lane_t();
      shared.decoded_tiles.empty[at.stage].arrive();
      receive(shared.products_full[at.stage], at.phase, sizeof(Products));
      float scores[4 * LANE_STEPS];
#pragma unroll
      for (int step = 0; step < LANE_STEPS; ++step) {
        Vector<float, 4> shares[BLOCKS];
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          reinterpret_cast<float4&>(shares[block]) = shared.products[at.stage][block][first_step + step][own][lane_t()];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float product = pairwise_sum<BLOCKS>([&](int block) { return shares[block].at[i]; });
          scores[4 * step + i] = valid & 1 << MMA_DEPTH * step + i / 2 * 8 + i % 2 ? product * factor : MASKED;
        }
      }
      const float rescale = state.update<LANES, 4 * LANE_STEPS>([&](int i) -> float& { return scores[i]; });

      auto pair = [&](int i) { return __uint_as_float(round_to_pair<BF16>(scores[i], scores[i + 1])); };
      Weights& weights = shared.weights[at.stage];
      Mbarrier& full = shared.weights_full[at.stage];
#pragma unroll
      for (int i = 0; i < LANE_STEPS * BLOCKS; ++i) {
        const int step = i / BLOCKS, block = (rank + 1 + i) % BLOCKS;
        const float2 pairs = {pair(4 * step), pair(4 * step + 2)};
        st_async_to_rank(block, &weights.pairs[first_step + step][head][lane_t()], pairs, full);
      }
      if (lane < BLOCKS) st_async_to_rank(lane, &weights.rescales[head], float2{rescale, 0.f}, full);
    }
    return state.gathered();
  }

  // A wgmma wider than a slice needs more registers than a warp starts with.
  static DEVICE void multiply_pv(Shared& shared, float (&sums)[SLICES][SLICE / MMA_COLUMNS][4], u32 tiles) {
    const int head = upper_head();
    PipelineState at;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile, at.advance(STAGES)) {
      shared.decoded_tiles.wait_full(at);
      receive(shared.weights_full[at.stage], at.phase, sizeof(Weights));
      const Weights& weights = shared.weights[at.stage];
      const float rescales[2] = {weights.rescales[head].x, weights.rescales[head + 8].x};
      float2 pairs[2 * TILE_STEPS];
#pragma unroll
      for (int i = 0; i < 2 * TILE_STEPS; ++i) pairs[i] = weights.pairs[i / 2][head + i % 2 * 8][lane_t()];
      u32 operands[TILE_STEPS][4];
#pragma unroll
      for (int i = 0; i < 2 * TILE_STEPS; ++i)
        operands[i / 2][i % 2] = __float_as_uint(pairs[i].x), operands[i / 2][i % 2 + 2] = __float_as_uint(pairs[i].y);
      const auto& chunks = shared.decoded[at.stage].chunks;
      const u64 values = mn_major_descriptor(shared_address(chunks), sizeof(chunks[0]));
      pin(operands);
#pragma unroll
      for (auto& slice : sums) attention::rescale_rows(slice, rescales);
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < SLICES * TILE_STEPS; ++i) {
        const int step = i / SLICES, slice = i % SLICES;
        wgmma_rs<BF16, true>(sums[slice], operands[step], values + step * CHUNK_BYTES + slice * sizeof(chunks[0]) / 16);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
      shared.decoded_tiles.empty[at.stage].arrive();
    }
  }
};

template <class Traits>
__global__ void __launch_bounds__(ClusterAttention<Traits>::THREADS, 1)
    fp8_attention_cluster(const __grid_constant__ AttentionParams<Traits> params) {
  using K = ClusterAttention<Traits>;
  auto& shared = dynamic_shared<typename K::Shared>();
  pdl_launch_dependents();
  const Task<Traits> task(params, blockIdx.x / K::BLOCKS);
  const int rank = blockIdx.x % K::BLOCKS, warp = warp_id(), role = warp / WARPGROUP_WARPS;
  const typename K::Range range = {rank * K::SLICES};
  RowLocator<Traits> locator(task);
  K::init(shared);
  pdl_wait();
  const u32 tiles = locator.read_bounds();

  if (role == K::PV) {
    setmaxnreg_inc<168>();
    shared.epilogue.load_angles(task, K::thread_in_warpgroup(), WARPGROUP_THREADS);
    float sums[K::SLICES][SLICE / MMA_COLUMNS][4] = {};
    shared.queries_read.wait(0);
    K::multiply_pv(shared, sums, tiles);
    shared.decoded_tiles.producer_acquire(tiles - 1 + K::STAGES);  // the other warps have read the last tile too
    shared.sums.put(sums, K::upper_head(), 0);
  } else if (role == K::QK) {
    setmaxnreg_inc<128>();
    u32 queries[K::DIMS / MMA_DEPTH][4];
    K::load_queries(queries, shared, task, rank);
    K::multiply_qk(shared, queries, rank, tiles);
  } else if (role == K::SOFTMAX) {
    setmaxnreg_dec<40>();
    const int head = rank * K::OWN_HEADS + K::thread_in_warpgroup() / K::LANES, lane = lane_id() % K::LANES;
    const float sink = shared.epilogue.load_sink(task, head);
    SoftmaxState state = K::weigh_tiles(shared, params.factor, rank, tiles);
    const float4 factors = shared.epilogue.finish(state, sink);
    if (lane < K::BLOCKS) st_async_to_rank(lane, &shared.epilogue.factors[head], factors, shared.epilogue_full);
    if (lane == 0 && head < task.heads) params.output.write_lse(task.output_row(head), state);
    K::receive(shared.epilogue_full, 0, sizeof(shared.epilogue.factors));
  } else if (role == K::DEQUANTIZE) {
    setmaxnreg_dec<48>();
    K::dequantize_tiles(shared, range, warp % WARPGROUP_WARPS / K::TEAM_WARPS, tiles);
  } else {
    setmaxnreg_dec<48>();
    const int stage = warp - K::LOAD * WARPGROUP_WARPS;
    if (stage < K::STORED_STAGES)
      load_slices(shared.stored[stage], shared.stored_tiles, stage, tiles, task, locator, range);
  }
  __syncthreads();
  const u32 block = block_index_again();
  shared.sums.template store<K::THREADS>(Task<Traits>(params, block / K::BLOCKS), shared.epilogue,
                                         block % K::BLOCKS * K::DIMS);
}

}  // namespace metrale::fp8kv
#endif
