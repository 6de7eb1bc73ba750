// Attention for 16 heads a block, with mma.sync. Each of a block's TEAMS teams takes tiles of its own.
//
// A team's warps each own a slice of 64 dimensions of every row: codes, or RoPE values. A warp decodes its slice of a
// tile into registers, and leaves its share of the scores in shared memory. Once those have been added and weighed, it
// transposes the same registers and adds them to its slice of the sums.
#include "ptx/mma.cuh"
#include "fp8kv/attend/outgoing.cuh"
#include "fp8kv/attend/stored.cuh"

constexpr int SLICES = CODE_SLICES + ROPE_SLICES, EIGHTS = TILE_ROWS / MMA_COLUMNS;
static_assert(HEADS == MMA_ROWS && TILE_ROWS == WARP, "a tile is two steps");

// A lane's 16 dimensions of a row, as BF16 pairs.
using Pairs = u32[8];

struct TeamShared {
  Stored stages[STAGES];
  float2 scores[SLICES][HEADS][TILE_ROWS / 2 + 4];  // the padding spreads the heads over the banks
  Vector<u32, 4> weights[TILE_ROWS / MMA_DEPTH][WARP];  // as A operands
  float2 shrinks[HEADS / 2];                            // of the heads g and g + 8
};

struct Shared {
  union {
    TeamShared teams[TEAMS];
    Outgoing<4> outgoing;
  };
  OwnEnding ending;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

struct Slice {
  int number;

  DEVICE bool has_codes() const { return number < CODE_SLICES; }
  DEVICE int first_piece() const {
    return (has_codes() ? number : number - CODE_SLICES) * (SLICE / PIECE) + 2 * lane_t();
  }

  DEVICE void load_query(Pairs& pairs, const BF16* query) const {
    u8* start = reinterpret_cast<u8*>(const_cast<BF16*>(query));
    TwoPieces<HalfPiece> two;
    if (CODE_DIMS % SLICE == 0) two.load(Span<HalfPiece, HEAD_DIMS>{start}, number * (SLICE / PIECE) + 2 * lane_t());
    else if (has_codes()) two.load(Span<HalfPiece, CODE_DIMS>{start}, first_piece());
    else two.load(Span<HalfPiece, ROPE_DIMS>{start + 2 * CODE_DIMS}, first_piece());
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = two.at[i / 4].words[i % 4];
  }

  DEVICE void decode(Pairs (&keys)[EIGHTS], const Stored& stored) const {
    if (has_codes()) {
      const float own_scale = stored.scale(lane_id(), number);
#pragma unroll
      for (int eight = 0; eight < EIGHTS; ++eight) {
        const float scale = __shfl_sync(ALL_LANES, own_scale, 8 * eight + lane_g());
        const auto codes = stored.units[8 * eight + lane_g()][4 * number + lane_t()];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          // An infinite scale would make NaN of the zeros after the last code.
          const int left = CODE_DIMS % SLICE ? CODE_DIMS - first_piece() * PIECE - 2 * i : 2;
          const u32 kept = left > 1 ? ~0u : left == 1 ? 0xFFFF : 0;
          keys[eight][i] = decode_codes(half_of(codes.at[i / 2], i % 2), scale) & kept;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * EIGHTS; ++i) {
        const auto values = stored.units[i / 2 * 8 + lane_g()][Stored::CODE_UNITS + first_piece() + i % 2];
#pragma unroll
        for (int word = 0; word < 4; ++word) keys[i / 2][i % 2 * 4 + word] = values.at[word];
      }
    }
  }

  DEVICE void put(const float (&sums)[8][4], int half, float* row) const {
    const int own = first_piece() * PIECE, left = (has_codes() ? CODE_DIMS : ROPE_DIMS) - own;
    float* const start = row + (has_codes() ? 0 : CODE_DIMS) + own;
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      Partial::Sums quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quad.at[i] = sums[(first + i) / 2][2 * half + i % 2];
        if (!ALIGNED && first + i < left) start[first + i] = quad.at[i];
      }
      if (ALIGNED && first < left) *reinterpret_cast<Partial::Sums*>(start + first) = quad;
    }
  }
};

DEVICE void score(TeamShared& shared, int slice, const Pairs (&queries)[2], const Pairs (&keys)[EIGHTS]) {
  const auto& [upper, lower] = queries;
#pragma unroll
  for (int eight = 0; eight < EIGHTS; ++eight) {
    float sums[4] = {};
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
      const u32 operand[4] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
      mma<BF16>(sums, operand, keys[eight][pair], keys[eight][pair + 1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      shared.scores[slice][lane_g() + 8 * half][4 * eight + lane_t()] = {sums[2 * half], sums[2 * half + 1]};
  }
}

// Half a warp weighs a tile for one head, two rows in each lane.
DEVICE void weigh(SoftmaxState& state, TeamShared& shared, int head, uchar2 is_valid, float factor) {
  const int pair = lane_id() % 16;
  float2 sum = shared.scores[0][head][pair];
#pragma unroll
  for (int slice = 1; slice < SLICES; ++slice) {
    const float2 share = shared.scores[slice][head][pair];
    sum.x += share.x, sum.y += share.y;
  }
  float scores[2] = {is_valid.x ? sum.x * factor : MASKED, is_valid.y ? sum.y * factor : MASKED};
  const float shrink = state.update<1, 8>(scores);
  if (pair == 0) reinterpret_cast<float*>(&shared.shrinks[head % 8])[head / 8] = shrink;
  auto& operand = shared.weights[pair / 8][head % 8 * 4 + pair % 4];
  operand.at[pair / 4 % 2 * 2 + head / 8] = round_to_pair<BF16>(scores[0], scores[1]);
}

DEVICE void add_values(float (&sums)[8][4], const TeamShared& shared, const u32 (&values)[2][8][2]) {
  const float2 shrinks = shared.shrinks[lane_g()];
  rescale_rows(sums, {shrinks.x, shrinks.y});
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const Vector<u32, 4> weights = shared.weights[step][lane_id()];
#pragma unroll
    for (int pair = 0; pair < 8; ++pair)
      mma<BF16>(sums[pair], weights.at, values[step][pair][0], values[step][pair][1]);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    attend(const __grid_constant__ Call call, const __grid_constant__ Ending ending) {
  extern __shared__ Shared dynamic[];
  pdl_launch_dependents();
  const int team = warp_id() / SLICES, rank = warp_id() % SLICES;
  TeamShared& shared = dynamic[0].teams[team];
  auto sync_team = [&] { named_barrier_sync(1 + team, SLICES * WARP); };
  const Job job(call, team);
  const Slice slice = {rank};
  Locator locator(job);
  Fetcher<SLICES> fetcher(rank);
  pdl_wait();

  const int tiles = locator.read_bounds();
  Pairs queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    slice.load_query(queries[half], call.queries + job.output_row(8 * half + lane_g()) * HEAD_DIMS);
  auto fetch = [&](u32 tile) {
    if (tile < tiles) {
      fetcher.find(locator, tile);
      fetcher.fetch(shared.stages[tile % STAGES], job, tile);
    }
    cp_async_commit_group();
  };
#pragma unroll 1
  for (int tile = 0; tile < STAGES; ++tile) fetch(tile);
  dynamic[0].ending.fetch(job, ending, threadIdx.x, blockDim.x);
  cp_async_wait_group<STAGES - 1>();
  sync_team();

  constexpr int OWN_HEADS = ceil_div(HEADS, 2 * SLICES);  // that a lane weighs
  auto head_of = [&](int i) { return 2 * (rank + i * SLICES) + lane_id() / 16; };
  auto weighs = [&](int i) { return 2 * (rank + i * SLICES) < HEADS || HEADS % (2 * SLICES) == 0; };
  SoftmaxState states[OWN_HEADS];
#pragma unroll
  for (SoftmaxState& state : states) state = {EMPTY_MAX, 0.f};
  float sums[8][4] = {};
#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    Pairs keys[EIGHTS];
    const Stored& stored = shared.stages[tile % STAGES];
    slice.decode(keys, stored);
    const uchar2 is_valid = reinterpret_cast<const uchar2*>(stored.is_valid)[lane_id() % 16];
    score(shared, rank, queries, keys);
    sync_team();
#pragma unroll
    for (int i = 0; i < OWN_HEADS; ++i)
      if (weighs(i)) weigh(states[i], shared, head_of(i), is_valid, call.factor);
    fetch(tile + STAGES);
    u32 values[2][8][2];
#pragma unroll
    for (int i = 0; i < 8 * EIGHTS; ++i) values[i / 16][i % 8][i / 8 % 2] = movmatrix_trans(keys[i / 8][i % 8]);
    cp_async_wait_group<STAGES - 1>();
    sync_team();
    add_values(sums, shared, values);
  }

  __syncthreads();
  auto& outgoing = dynamic[0].outgoing;
#pragma unroll
  for (int half = 0; half < 2; ++half) slice.put(sums, half, outgoing.sums[team][8 * half + lane_g()]);
#pragma unroll
  for (int i = 0; i < OWN_HEADS; ++i) {
    const float total = sum_across<1, 8>(states[i].sum);
    if (weighs(i) && lane_id() % 16 == 0) outgoing.states[team][head_of(i)] = {states[i].max, total};
  }
  outgoing.deliver<TEAMS * SLICES * WARP>(job, dynamic[0].ending, ending.results);
}
