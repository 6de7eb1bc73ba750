// Attention over the FP8 cache for 16 heads a block, with mma.sync.
//
// Shapes: queries and outputs [query][head][HEAD_DIMS]. A row, in a Traits::Format, is the key and value of every head.
// Grid: a cluster of CLUSTER_SPLITS blocks for each 16 heads of a query, with BLOCK_SPLITS splits in a block. The
// splits take the tiles of 32 rows in turn, and each has STAGES of them in shared memory, filled with cp.async.
// Warps: each of a split's warps owns a slice of 64 dimensions of every row: codes, or RoPE values. It dequantises its
// slice of a tile into registers, and leaves its share of the scores in shared memory. Once those have been added and
// made weights, it transposes the same registers and adds them to its slice of the sums.
// Barriers: a named one for each split, twice a tile; then the block's and the cluster's, for the merge.
#pragma once
#include "fp8kv/attention/cluster_merge.cuh"
#include "fp8kv/attention/tile_loader.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

namespace metrale::fp8kv {

template <class Traits> struct MmaAttention {
  using Format = typename Traits::Format;
  using Stored = StoredTile<Format>;
  static constexpr int HEADS = Traits::HEADS, CODE_DIMS = Format::CODE_DIMS, N_TILES = TILE_ROWS / MMA_COLUMNS;
  static constexpr int SLICES = Format::CODE_SLICES + Format::ROPE_SLICES;
  static_assert(HEADS == MMA_ROWS && TILE_ROWS == WARP, "a tile is two steps");

  // A lane's 16 dimensions of a row, as BF16 pairs.
  using Pairs = u32[8];

  struct SplitShared {
    Stored stages[Traits::STAGES];
    float2 scores[SLICES][HEADS][TILE_ROWS / 2 + 4];  // the padding spreads the heads over the banks
    Vector<u32, 4> weights[TILE_ROWS / MMA_DEPTH][WARP];  // as A operands
    float2 rescales[HEADS / 2];                            // of the heads g and g + 8
  };

  struct Shared {
    union {
      SplitShared splits[Traits::BLOCK_SPLITS];
      ClusterPartials<Traits, 4> partials;
    };
    Epilogue<Traits> epilogue;
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");

  struct Slice {
    template <int DIMS> using QuerySpan = Span<HalfPiece, DIMS, Format::IS_ALIGNED>;
    int number;

    DEVICE bool has_codes() const { return number < Format::CODE_SLICES; }
    DEVICE int first_piece() const {
      return (has_codes() ? number : number - Format::CODE_SLICES) * (SLICE / PIECE) + 2 * lane_t();
    }

    DEVICE void load_query(Pairs& pairs, const BF16* query) const {
      u8* start = reinterpret_cast<u8*>(const_cast<BF16*>(query));
      TwoPieces<HalfPiece> two;
      if (CODE_DIMS % SLICE == 0)
        two.load(QuerySpan<Format::HEAD_DIMS>{start}, number * (SLICE / PIECE) + 2 * lane_t());
      else if (has_codes()) two.load(QuerySpan<CODE_DIMS>{start}, first_piece());
      else two.load(QuerySpan<Format::ROPE_DIMS>{start + 2 * CODE_DIMS}, first_piece());
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = two.at[i / 4].words[i % 4];
    }

    DEVICE void decode(Pairs (&keys)[N_TILES], const Stored& stored) const {
      if (has_codes()) {
        const float own_scale = stored.scale(lane_id(), number);
#pragma unroll
        for (int tile = 0; tile < N_TILES; ++tile) {
          const float scale = __shfl_sync(ALL_LANES, own_scale, 8 * tile + lane_g());
          const auto codes = stored.units[8 * tile + lane_g()][4 * number + lane_t()];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            // An infinite scale would make NaN of the zeros after the last code.
            const int left = CODE_DIMS % SLICE ? CODE_DIMS - first_piece() * PIECE - 2 * i : 2;
            const u32 kept = left > 1 ? ~0u : left == 1 ? 0xFFFF : 0;
            keys[tile][i] = decode_codes<Format>(half_of(codes.at[i / 2], i % 2), scale) & kept;
          }
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * N_TILES; ++i) {
          const auto values = stored.units[i / 2 * 8 + lane_g()][Stored::CODE_UNITS + first_piece() + i % 2];
#pragma unroll
          for (int word = 0; word < 4; ++word) keys[i / 2][i % 2 * 4 + word] = values.at[word];
        }
      }
    }

    DEVICE void put(const float (&sums)[8][4], int half, float* row) const {
      const int own = first_piece() * PIECE, left = (has_codes() ? CODE_DIMS : Format::ROPE_DIMS) - own;
      float* const start = row + (has_codes() ? 0 : CODE_DIMS) + own;
#pragma unroll
      for (int first = 0; first < 16; first += 4) {
        Partial::Sums four;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          four.at[i] = sums[(first + i) / 2][2 * half + i % 2];
          if (!Format::IS_ALIGNED && first + i < left) start[first + i] = four.at[i];
        }
        if (Format::IS_ALIGNED && first < left) *reinterpret_cast<Partial::Sums*>(start + first) = four;
      }
    }
  };

  static DEVICE void multiply_qk(SplitShared& shared, int slice, const Pairs (&queries)[2],
                                 const Pairs (&keys)[N_TILES]) {
    const auto& [upper, lower] = queries;
#pragma unroll
    for (int tile = 0; tile < N_TILES; ++tile) {
      float sums[4] = {};
#pragma unroll
      for (int pair = 0; pair < 8; pair += 2) {
        const u32 operand[4] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
        mma<BF16>(sums, operand, keys[tile][pair], keys[tile][pair + 1]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        shared.scores[slice][lane_g() + 8 * half][4 * tile + lane_t()] = {sums[2 * half], sums[2 * half + 1]};
    }
  }

  // Half a warp weighs a tile for one head, two rows in each lane.
  static DEVICE void update_softmax(SoftmaxState& state, SplitShared& shared, int head, uchar2 is_valid, float factor) {
    const int pair = lane_id() % 16;
    float2 sum = shared.scores[0][head][pair];
#pragma unroll
    for (int slice = 1; slice < SLICES; ++slice) {
      const float2 share = shared.scores[slice][head][pair];
      sum.x += share.x, sum.y += share.y;
    }
    float scores[2] = {is_valid.x ? sum.x * factor : MASKED, is_valid.y ? sum.y * factor : MASKED};
    const float rescale = state.update<1, 8>(scores);
    if (pair == 0) reinterpret_cast<float*>(&shared.rescales[head % 8])[head / 8] = rescale;
    auto& operand = shared.weights[pair / 8][head % 8 * 4 + pair % 4];
    operand.at[pair / 4 % 2 * 2 + head / 8] = round_to_pair<BF16>(scores[0], scores[1]);
  }

  static DEVICE void multiply_pv(float (&sums)[8][4], const SplitShared& shared, const u32 (&values)[2][8][2]) {
    const float2 rescales = shared.rescales[lane_g()];
    attention::rescale_rows(sums, {rescales.x, rescales.y});
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const Vector<u32, 4> weights = shared.weights[step][lane_id()];
#pragma unroll
      for (int pair = 0; pair < 8; ++pair)
        mma<BF16>(sums[pair], weights.at, values[step][pair][0], values[step][pair][1]);
    }
  }
};

template <class Traits>
__global__ void __maxnreg__(Traits::REGISTERS)
    fp8_attention_mma(const __grid_constant__ AttentionParams<Traits> params) {
  using K = MmaAttention<Traits>;
  constexpr int SLICES = K::SLICES;
  auto& memory = dynamic_shared<typename K::Shared>();
  pdl_launch_dependents();
  const int split = warp_id() / SLICES, rank = warp_id() % SLICES;
  auto& shared = memory.splits[split];
  auto sync_split = [&] { named_barrier_sync(1 + split, SLICES * WARP); };
  const Task<Traits> task(params, blockIdx.x, split);
  const typename K::Slice slice = {rank};
  RowLocator<Traits> locator(task);
  TileLoader<Traits, SLICES> loader(rank);
  pdl_wait();

  const int tiles = locator.read_bounds();
  typename K::Pairs queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.load_query(queries[half], params.queries + task.output_row(8 * half + lane_g()) * Traits::Format::HEAD_DIMS);
  auto load = [&](u32 tile) {
    if (tile < tiles) {
      loader.find(locator, tile);
      loader.load(shared.stages[tile % Traits::STAGES], task, tile);
    }
    cp_async_commit_group();
  };
#pragma unroll 1
  for (int tile = 0; tile < Traits::STAGES; ++tile) load(tile);
  memory.epilogue.load(task, threadIdx.x, blockDim.x);
  cp_async_wait_group<Traits::STAGES - 1>();
  sync_split();

  constexpr int OWN_HEADS = ceil_div(MMA_ROWS, 2 * SLICES);  // that a lane weighs
  auto head_of = [&](int i) { return 2 * (rank + i * SLICES) + lane_id() / 16; };
  auto weighs = [&](int i) { return 2 * (rank + i * SLICES) < MMA_ROWS || MMA_ROWS % (2 * SLICES) == 0; };
  SoftmaxState states[OWN_HEADS];
#pragma unroll
  for (SoftmaxState& state : states) state = SoftmaxState::empty();
  float sums[8][4] = {};
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    typename K::Pairs keys[K::N_TILES];
    const auto& stored = shared.stages[tile % Traits::STAGES];
    slice.decode(keys, stored);
    const uchar2 is_valid = reinterpret_cast<const uchar2*>(stored.is_valid)[lane_id() % 16];
    K::multiply_qk(shared, rank, queries, keys);
    sync_split();
#pragma unroll
    for (int i = 0; i < OWN_HEADS; ++i)
      if (weighs(i)) K::update_softmax(states[i], shared, head_of(i), is_valid, params.factor);
    load(tile + Traits::STAGES);
    u32 values[2][8][2];
#pragma unroll
    for (int i = 0; i < 8 * K::N_TILES; ++i) values[i / 16][i % 8][i / 8 % 2] = movmatrix_trans(keys[i / 8][i % 8]);
    cp_async_wait_group<Traits::STAGES - 1>();
    sync_split();
    K::multiply_pv(sums, shared, values);
  }

  __syncthreads();
  auto& partials = memory.partials;
#pragma unroll
  for (int half = 0; half < 2; ++half) slice.put(sums, half, partials.sums[split][8 * half + lane_g()]);
#pragma unroll
  for (int i = 0; i < OWN_HEADS; ++i) {
    const float sum = sum_across<1, 8>(states[i].sum);
    if (weighs(i) && lane_id() % 16 == 0) partials.states[split][head_of(i)] = {states[i].max, sum};
  }
  partials.template merge_and_store<Traits::BLOCK_SPLITS * SLICES * WARP>(task, memory.epilogue);
}

}  // namespace metrale::fp8kv
