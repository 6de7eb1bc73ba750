// Attention over the FP8 cache for 64 heads a block, with wgmma, on rows of 448 codes and 64 RoPE values.
//
// Shapes: queries and outputs [query][head][512]. A row, in a Traits::Format, is the key and the value of every head.
// Grid: a block for each 64 heads of a query, which takes all its tiles of 32 rows.
// Warps: five warpgroups pass the tiles along. LOAD copies a tile to shared memory, DEQUANTIZE makes it BF16, and QK
// multiplies the queries by it and makes the scores weights. Two PV warpgroups each add it to half of the sums.
// Barriers: a pipeline each for stored tiles, decoded tiles and weights, the queries' mbarrier, and the block's.
#pragma once
#include "fp8kv/attention/epilogue.cuh"
#include "fp8kv/attention/tile_loader.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace metrale::fp8kv {

template <class Traits> struct WgmmaAttention {
  using Format = typename Traits::Format;
  using Stored = StoredTile<Format>;
  enum Role { LOAD, DEQUANTIZE, QK, PV, ROLES = PV + 2 };
  static constexpr int HEADS = Traits::HEADS, HEAD_DIMS = Format::HEAD_DIMS, CODE_SLICES = Format::CODE_SLICES;
  static constexpr int THREADS = ROLES * WARPGROUP_THREADS, CHUNKS = HEAD_DIMS / SLICE, STEPS = TILE_ROWS / MMA_DEPTH;
  static constexpr int RANGE_STEPS = RANGE_DIMS / MMA_DEPTH;
  // A wider wgmma needs more registers than a warp starts with.
  static constexpr int QUARTER = HEAD_DIMS / 4 / MMA_COLUMNS;
  static constexpr int STAGES = Traits::STAGES, DECODED_STAGES = 3, WEIGHT_STAGES = 2;
  static_assert(CODE_SLICES == 7 && HEAD_DIMS == 512 && HEADS == 64);

  // A QK thread's registers, for the two PV threads that have its place in their warpgroups.
  struct Weights {
    Vector<u32, 4> operands[STEPS][WARPGROUP_THREADS];
    float2 rescales[HEADS / 2];
  };

  // The counts are of warpgroups, all of whose threads arrive.
  template <int COUNT> static DEVICE void init(FixedPipeline<COUNT>& pipeline, int producers, int consumers) {
    pipeline.init(COUNT, THREADS, producers * WARPGROUP_THREADS, consumers * WARPGROUP_THREADS);
  }

  struct Buffers {
    SwizzledTile<HEADS, HEAD_DIMS> queries;
    SwizzledTile<TILE_ROWS, HEAD_DIMS> decoded[DECODED_STAGES];
    Stored stored[STAGES];
    Weights weights[WEIGHT_STAGES];
  };

  struct Shared {
    union {
      Buffers buffers;
      StagedSums<HEADS, HEAD_DIMS> sums;
    };
    Epilogue<Traits> epilogue;
    u32 valid[DECODED_STAGES];  // a bit for each row of a tile
    Mbarrier queries_full;
    FixedPipeline<STAGES> stored;
    FixedPipeline<DECODED_STAGES> decoded;
    FixedPipeline<WEIGHT_STAGES> weights;
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");

  static DEVICE int thread_in_warpgroup() { return threadIdx.x % WARPGROUP_THREADS; }

  static DEVICE void load_tiles(Shared& shared, const Task<Traits>& task, const RowLocator<Traits>& locator,
                                int tiles) {
    TileLoader<Traits, WARPGROUP_WARPS> loader(thread_in_warpgroup() / WARP);
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      loader.find(locator, tile);
      shared.stored.producer_acquire(tile);
      loader.load(shared.buffers.stored[tile % STAGES], task, tile);
      cp_async_mbarrier_arrive(shared.stored.full[tile % STAGES]);
      shared.stored.producer_commit(tile);
    }
  }

  // Four lanes share a row.
  static DEVICE void dequantize_tiles(Shared& shared, int tiles) {
    const int row = thread_in_warpgroup() / 4;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      const Stored& stored = shared.buffers.stored[tile % STAGES];
      auto& decoded = shared.buffers.decoded[tile % DECODED_STAGES];
      shared.stored.consumer_wait(tile);
      shared.decoded.producer_acquire(tile);
      const u32 valid = __ballot_sync(ALL_LANES, stored.is_valid[lane_id()]);
      if (thread_in_warpgroup() == 0) shared.valid[tile % DECODED_STAGES] = valid;
      const auto* const codes = reinterpret_cast<const TwoPieces<CodePiece>*>(stored.units[row]) + lane_t();
      TwoPieces<CodePiece> next = codes[0];
      float next_scale = stored.scale(row, 0);
#pragma unroll
      for (int chunk = 0; chunk < CODE_SLICES; ++chunk) {
        const auto own = next;  // the compiler moves no load above a store
        const float scale = next_scale;
        if (chunk + 1 < CODE_SLICES) next = codes[4 * (chunk + 1)];
        if (chunk + 1 < CODE_SLICES && Format::IS_UE8M0) next_scale = stored.scale(row, chunk + 1);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          decoded.template piece<HalfPiece>(row, chunk, 2 * lane_t() + i) = decode_piece<Format>(own.at[i], scale);
      }
      const auto* const ropes = reinterpret_cast<const TwoPieces<HalfPiece>*>(stored.units[row] + Stored::CODE_UNITS);
      const auto rope = ropes[lane_t()];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        decoded.template piece<HalfPiece>(row, CODE_SLICES, 2 * lane_t() + i) = rope.at[i];
      shared.stored.consumer_release(tile);
      fence_proxy_async();
      shared.decoded.producer_commit(tile);
    }
  }

  // Weights are held back until the next tile's products are half done, so that PV does not delay them.
  static DEVICE void multiply_qk(Shared& shared, float factor, int tiles, SoftmaxState (&states)[2]) {
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      const auto& keys = shared.buffers.decoded[tile % DECODED_STAGES];
      // With an uninitialised array for each pair, the compiler has been seen to drop the first pair's products.
      float products[TILE_ROWS / MMA_COLUMNS][4], sums[2][TILE_ROWS / MMA_COLUMNS][4];
      shared.decoded.consumer_wait(tile);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {  // of ranges; there are not registers for all four at once
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * RANGE_STEPS; ++i) {
          const int step = (2 * pair + i % 2) * RANGE_STEPS + i / 2;
          wgmma_ss<BF16>(sums[i % 2], shared.buffers.queries.step(step), keys.step(step), i >= 2);
          if (pair == 1 && i == 0 && tile > 0) shared.weights.producer_commit(tile - 1);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float both = sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4];
          products[i / 4][i % 4] = pair == 0 ? both : products[i / 4][i % 4] + both;
        }
        pin(products);  // or the compiler puts the adds off, and waits for each wgmma
      }
      const u32 valid = shared.valid[tile % DECODED_STAGES] >> 2 * lane_t();

      float scores[2][8], rescales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          scores[half][i] = valid & 1 << i / 2 * 8 + i % 2 ? products[i / 2][2 * half + i % 2] * factor : MASKED;
        rescales[half] = states[half].update<4, 8>([&](int i) -> float& { return scores[half][i]; });
      }
      auto pair = [&](int half, int i) { return round_to_pair<BF16>(scores[half][i], scores[half][i + 1]); };
      Weights& weights = shared.buffers.weights[tile % WEIGHT_STAGES];
      shared.weights.producer_acquire(tile);
#pragma unroll
      for (int i = 0; i < 8; i += 4)
        weights.operands[i / 4][thread_in_warpgroup()] = {pair(0, i), pair(1, i), pair(0, i + 2), pair(1, i + 2)};
      if (lane_t() == 0) weights.rescales[thread_in_warpgroup() / 4] = {rescales[0], rescales[1]};
      if (tile + 1 == tiles) shared.weights.producer_commit(tile);
    }
  }

  static DEVICE void multiply_pv(Shared& shared, int tiles, int half, float (&sums)[2][QUARTER][4]) {
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      shared.weights.consumer_wait(tile);
      const Weights& weights = shared.buffers.weights[tile % WEIGHT_STAGES];
      const int thread = thread_in_warpgroup();
      const float2 rescales = weights.rescales[thread / 4];
      const Vector<u32, 4> operands[STEPS] = {weights.operands[0][thread], weights.operands[1][thread]};
      shared.weights.consumer_release(tile);
      const auto& chunks = shared.buffers.decoded[tile % DECODED_STAGES].chunks;
#pragma unroll
      for (auto& quarter : sums) attention::rescale_rows(quarter, {rescales.x, rescales.y});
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

  // The PV warpgroups have nothing else to do at first.
  static DEVICE void copy_queries(SwizzledTile<HEADS, HEAD_DIMS>& queries, const Task<Traits>& task) {
    constexpr int PIECES = HEAD_DIMS / PIECE;
    const u8* rows = reinterpret_cast<const u8*>(task.params.queries + task.output_row(0) * HEAD_DIMS);
    const u32 thread = threadIdx.x - PV * WARPGROUP_THREADS, piece = thread % PIECES;
#pragma unroll
    for (int first = 0; first < HEADS; first += 2 * WARPGROUP_THREADS / PIECES) {
      const int head = first + thread / PIECES;
      const u32 destination = shared_address(&queries.piece(head, piece / 8, piece % 8));
      cp_async_16(destination, rows, 16 * (thread + first * PIECES), head < task.heads);
    }
  }
};

template <class Traits>
__global__ void __launch_bounds__(WgmmaAttention<Traits>::THREADS, 1)
    fp8_attention_wgmma(const __grid_constant__ AttentionParams<Traits> params) {
  using K = WgmmaAttention<Traits>;
  auto& shared = dynamic_shared<typename K::Shared>();
  pdl_launch_dependents();
  const Task<Traits> task(params, blockIdx.x);
  const int role = warp_id() / WARPGROUP_WARPS;
  K::init(shared.stored, 2, 1);  // the loaders count twice, once for their copies
  K::init(shared.decoded, 1, 2);
  K::init(shared.weights, 1, 2);
  if (threadIdx.x == 0) shared.queries_full.init(2 * WARPGROUP_THREADS);
  RowLocator<Traits> locator(task);
  __syncthreads();
  pdl_wait();
  const int tiles = locator.read_bounds();

  auto upper_head = [] { return K::thread_in_warpgroup() / WARP * MMA_ROWS + lane_g(); };
  if (role == K::LOAD) {
    setmaxnreg_dec<40>();
    K::load_tiles(shared, task, locator, tiles);
  } else if (role == K::DEQUANTIZE) {
    setmaxnreg_dec<32>();
    K::dequantize_tiles(shared, tiles);
  } else if (role == K::QK) {
    setmaxnreg_dec<72>();
    shared.epilogue.load_angles(task, K::thread_in_warpgroup(), WARPGROUP_THREADS);
    shared.queries_full.wait(0);
    SoftmaxState states[2] = {SoftmaxState::empty(), SoftmaxState::empty()};
    K::multiply_qk(shared, params.factor, tiles, states);
    const SoftmaxState upper = states[0].gathered(), lower = states[1].gathered();
    if (lane_t() < 2) {
      const Task<Traits> same(params, block_index_again());
      const int head = upper_head() + 8 * lane_t();
      SoftmaxState state = lane_t() ? lower : upper;
      shared.epilogue.factors[head] = shared.epilogue.finish(state, shared.epilogue.load_sink(same, head));
      if (head < same.heads) params.output.write_lse(same.output_row(head), state);
    }
  } else {
    K::copy_queries(shared.buffers.queries, task);
    setmaxnreg_inc<168>();
    cp_async_wait_all();
    fence_proxy_async();
    shared.queries_full.arrive();
    shared.queries_full.wait(0);
    float sums[2][K::QUARTER][4] = {};
    K::multiply_pv(shared, tiles, role - K::PV, sums);
    shared.decoded.producer_acquire(tiles - 1 + K::DECODED_STAGES);  // the other warpgroup has read its last tile too
    shared.sums.put(sums, upper_head(), (role - K::PV) * K::HEAD_DIMS / 2);
  }
  __syncthreads();
  shared.sums.template store<K::THREADS>(Task<Traits>(params, block_index_again()), shared.epilogue, 0);
}

}  // namespace metrale::fp8kv
