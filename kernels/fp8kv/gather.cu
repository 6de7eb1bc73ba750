// Decodes rows of a pool into a dense BF16 array, with zeros for the rows that are not valid.
// A block takes a tile of rows. In every warp, lane i works out where the tile's row i comes from
// and goes to; then each of the WARPS warps moves its own ROWS of them.
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"
#include "fp8kv/pool.cuh"

constexpr int THREADS = WARPS * WARP, TILE = WARPS * ROWS;
static_assert(TILE <= WARP, "each row of a tile needs a lane");

// An SM's registers hold 128 rows, which leaves room for the next kernel's blocks beside ours.
#define GATHER extern "C" __global__ void __launch_bounds__(THREADS, (ROWS <= 4 ? 32 : 16) / WARPS)

constexpr int NO_ROW = -1;

DEVICE int lane_of_own_row(int i) { return threadIdx.x / WARP * ROWS + i; }

// What the lane for this warp's i-th row holds.
template <class Value> DEVICE Value of_own_row(Value value, int i) {
  return __shfl_sync(ALL_LANES, value, lane_of_own_row(i));
}

// What a warp has in flight: up to 512 codes of each of its rows, and 256 of all their RoPE values.
// That covers four of DeepSeek's rows; longer ones take more passes.
struct Pass {
  static constexpr int ROUNDS = 2;
  static constexpr int FOR_CODES = ceil_div(CODE_PIECES, ROUNDS * WARP), FOR_ROPE = ceil_div(ROWS * ROPE_PIECES, WARP);
  static constexpr int COUNT = FOR_CODES > FOR_ROPE ? FOR_CODES : FOR_ROPE;

  int number;
  CodePiece codes[ROWS][ROUNDS];
  u32 scales[ROWS][ROUNDS];
  HalfPiece rope;

  DEVICE int code_piece(int round) const { return (number * ROUNDS + round) * WARP + lane_id(); }
  DEVICE int rope_row() const { return ROPE_PIECES ? u32(number * WARP + lane_id()) / max(ROPE_PIECES, 1) : ROWS; }
  DEVICE int rope_piece() const { return u32(number * WARP + lane_id()) % max(ROPE_PIECES, 1); }

  // Spare lanes load some piece again, so that there is no branch.
  DEVICE void load(const Row& source) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const auto own_codes = in_lane(source.codes, lane_of_own_row(i));
      const auto own_scales = in_lane(source.scales, lane_of_own_row(i));
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const int piece = min(code_piece(round), CODE_PIECES - 1);
        codes[i][round] = own_codes.load(piece);
        scales[i][round] = own_scales.load(piece);
      }
    }
    if (ROPE_PIECES) rope = in_lane(source.rope, lane_of_own_row(min(rope_row(), ROWS - 1))).load(rope_piece());
  }

  DEVICE void store(BF16* out, int target) const {
    const auto start_of = [&](int row, int dim) { return reinterpret_cast<u8*>(out + i64(row) * HEAD_DIMS + dim); };
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const int row = of_own_row(target, i);
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const HalfPiece values = decode_piece(codes[i][round], decode_scale(scales[i][round]));
        if (row != NO_ROW && code_piece(round) < CODE_PIECES)
          Span<HalfPiece, CODE_DIMS>{start_of(row, 0)}.store(code_piece(round), values);
      }
    }
    const int row = of_own_row(target, rope_row());
    if (rope_row() < ROWS && row != NO_ROW)
      Span<HalfPiece, ROPE_DIMS>{start_of(row, CODE_DIMS)}.store(rope_piece(), rope);
  }
};

// `find_target` gives this lane's row of `out`. It is called once, while the first loads are in flight.
template <class Find> DEVICE void move_tile(const Pool& pool, Place source, BF16* out, Find find_target) {
  int target = NO_ROW;
#pragma unroll 1
  for (int number = 0; number < Pass::COUNT; number++) {
    Pass pass;
    pass.number = number;
    pass.load(pool.row_or_zeros(source));
    if (number == 0) target = find_target();
    pass.store(out, target);
  }
}

// A lane's row of the tile that starts at `first`. Spare lanes repeat a real row, so that they
// can read its indices without a branch.
struct LaneRow {
  u32 row;
  bool is_real;

  DEVICE LaneRow(int first, int end)
      : row(min(first + min(lane_id(), TILE - 1), end - 1)), is_real(row == first + lane_id()) {}
};

DEVICE void move_in_order(const Pool& pool, Place source, BF16* out, bool* valid, LaneRow own) {
  move_tile(pool, own.is_real ? source : Place{}, out, [&] { return own.is_real ? int(own.row) : NO_ROW; });
  if (own.is_real && threadIdx.x < WARP) valid[own.row] = source.exists();
}

GATHER gather_window(const Pool pool, BF16* out, bool* valid, const Indices<INDEX_0> held,
                     const Indices<INDEX_1> slots, int rows) {
  pdl_launch_dependents();
  const LaneRow own(blockIdx.x * TILE, rows);
  pdl_wait();
  const Place place = pool.place(slots[own.row / pool.entries], own.row % pool.entries);
  move_in_order(pool, place.exists() && held[pool.number_of(place)] >= 0 ? place : Place{}, out, valid, own);
}

GATHER gather_top_k(const Pool pool, BF16* out, bool* valid, const Indices<INDEX_0> table,
                    const Indices<INDEX_1> indices, const Indices<INDEX_2> counts, int rows, int request_rows) {
  pdl_launch_dependents();
  const LaneRow own(blockIdx.x * TILE, rows);
  pdl_wait();
  const i64 index = indices[own.row], count = counts.is_given() ? counts[own.row / indices.columns] : 0;
  const Place place = pool.find(table, own.row / request_rows, index);
  move_in_order(pool, counts.is_given() && index >= count ? Place{} : place, out, valid, own);
}

template <class Int> DEVICE int clamped(Int value, int most) { return int(min(max(value, Int(0)), Int(most))); }

// A request's valid rows below `end`, all of which are in its first `columns`. The whole block calls this.
DEVICE int count_valid(const Pool& pool, const INDEX_0* ids, int columns, int end) {
  __shared__ int counts[WARPS];
  int count = 0;
  for (int column = threadIdx.x; column < columns; column += THREADS)
    count += pool.place(ids[column], 0).exists() * clamped(end - column * pool.entries, pool.entries);
  count = __reduce_add_sync(ALL_LANES, count);
  if (lane_id() == 0) counts[threadIdx.x / WARP] = count;
  __syncthreads();
  count = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) count += counts[warp];
  return count;
}

// Draws a warp's rows into the L2 cache before the wait. The kernels just ahead seldom write the
// table. If they do, the wrong rows arrive and nothing worse: the id is read again after the wait,
// and this read leaves no stale copy in L1.
DEVICE void prefetch_rows(const Pool& pool, const INDEX_0* ids, u32 column, u32 entry) {
#if HOPPER
  constexpr int SECTOR = 32, SHARING = WARP / ROWS;  // bytes, and lanes to a row
  const auto prefetch = [](const u8* start, int bytes) {
    for (int offset = lane_id() % SHARING * SECTOR; offset < bytes; offset += SHARING * SECTOR)
      prefetch_line(start + offset);
  };
  const int i = lane_id() / SHARING;
  const Row row = pool.row_or_zeros(pool.place(of_own_row(__ldcg(ids + column), i), of_own_row(entry, i)));
  prefetch(row.codes.start, CODE_DIMS);
  prefetch(row.rope.start, 2 * ROPE_DIMS);
  prefetch(row.scales.start, 1);
#endif
}

// A request's valid rows close up from the front, and the others fill its rows from the back. So
// a block needs to count only the valid rows ahead of its own. It takes `share` rows,
// which is ONE_TILE unless the table is very wide.
GATHER gather_all(const Pool pool, BF16* out, int* lengths, const Indices<INDEX_0> table,
                  const Indices<INDEX_1> block_lens, const Indices<INDEX_2> counts, int shares, int share,
                  int prefetches) {
  pdl_launch_dependents();
  const int rows = table.columns * pool.entries;
  const u32 request = blockIdx.x / shares;
  const int begin = blockIdx.x % shares * share, end = min(begin + share, rows);
  const INDEX_0* ids = table.row(request);
  LaneRow own(begin, end);
  const u32 column = own.row / pool.entries;
  u32 entry = own.row % pool.entries;
  const int columns_ahead = ceil_div(u32(begin), pool.entries);
  if (prefetches) prefetch_rows(pool, ids, column, entry);
  pdl_wait();

  INDEX_0 id = ids[column];
  const INDEX_1 block_len = block_lens[request];
  const INDEX_2 count = counts.is_given() ? counts[request] : rows;
  const int used = clamped(count, clamped(block_len, table.columns) * pool.entries);
  int kept = 0;
  for (int first = begin;;) {
    const Place source = own.is_real && own.row < used ? pool.place(id, entry) : Place{};
    move_tile(pool, source, out, [&] {
      if (first == begin) kept = count_valid(pool, ids, columns_ahead, min(used, begin));
      const u32 valid_lanes = __ballot_sync(ALL_LANES, source.exists());
      const int ahead = kept + __popc(valid_lanes & ((1u << lane_id()) - 1));
      kept += __popc(valid_lanes);
      return own.is_real ? int(request * rows + (source.exists() ? ahead : rows - 1 - (own.row - ahead))) : NO_ROW;
    });
    if (ONE_TILE || (first += TILE) >= end) break;
    own = LaneRow(first, end);
    id = ids[own.row / pool.entries], entry = own.row % pool.entries;
  }
  if (end == rows && threadIdx.x == 0) lengths[request] = kept;
}
