// Dequantises rows of a pool into a dense BF16 array, with zeros for the rows that are not valid.
//
// Shapes: out[row][HEAD_DIMS], in a Traits::Format. Each kernel's other traits are the types of its index arrays.
// Grid: a block of Traits::WARPS warps for each tile of rows. In every warp, lane i works out where the tile's row i
// comes from and goes to; then each warp moves its own Traits::ROWS of them.
// Barriers: `gather_all` has one, to count the valid rows ahead of its tile.
#pragma once
#include "fp8kv/pool.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

namespace metrale::fp8kv {

constexpr int NO_ROW = -1;

template <class Int> DEVICE int clamped(Int value, int most) { return int(min(max(value, Int(0)), Int(most))); }

template <class Traits> struct Gather {
  using Format = typename Traits::Format;
  static constexpr int WARPS = Traits::WARPS, ROWS = Traits::ROWS, THREADS = WARPS * WARP, TILE = WARPS * ROWS;
  // An SM's registers hold 128 rows, which leaves room for the next kernel's blocks beside ours.
  static constexpr int BLOCKS_PER_SM = (ROWS <= 4 ? 32 : 16) / WARPS;
  static_assert(TILE <= WARP, "each row of a tile needs a lane");

  static DEVICE int lane_of_own_row(int i) { return threadIdx.x / WARP * ROWS + i; }

  // What the lane for this warp's i-th row holds.
  template <class Value> static DEVICE Value of_own_row(Value value, int i) {
    return __shfl_sync(ALL_LANES, value, lane_of_own_row(i));
  }

  // What a warp has in flight: up to 512 codes of each of its rows, and 256 of all their RoPE values.
  // That covers four of DeepSeek's rows; longer ones take more passes.
  struct Pass {
    template <int DIMS> using Target = Span<HalfPiece, DIMS, Format::IS_ALIGNED>;
    static constexpr int ROUNDS = 2, CODE_PIECES = Format::CODE_PIECES, ROPE_PIECES = Format::ROPE_PIECES;
    static constexpr int FOR_CODES = ceil_div(CODE_PIECES, ROUNDS * WARP);
    static constexpr int FOR_ROPE = ceil_div(ROWS * ROPE_PIECES, WARP);
    static constexpr int COUNT = FOR_CODES > FOR_ROPE ? FOR_CODES : FOR_ROPE;

    int number;
    CodePiece codes[ROWS][ROUNDS];
    u32 scales[ROWS][ROUNDS];
    HalfPiece rope;

    DEVICE int code_piece(int round) const { return (number * ROUNDS + round) * WARP + lane_id(); }
    DEVICE int rope_row() const { return ROPE_PIECES ? u32(number * WARP + lane_id()) / max(ROPE_PIECES, 1) : ROWS; }
    DEVICE int rope_piece() const { return u32(number * WARP + lane_id()) % max(ROPE_PIECES, 1); }

    // Spare lanes load some piece again, so that there is no branch.
    DEVICE void load(const Row<Format>& source) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const auto own_codes = in_lane<Format>(source.codes, lane_of_own_row(i));
        const auto own_scales = in_lane<Format>(source.scales, lane_of_own_row(i));
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
          const int piece = min(code_piece(round), CODE_PIECES - 1);
          codes[i][round] = own_codes.load(piece);
          scales[i][round] = own_scales.load(piece);
        }
      }
      if (ROPE_PIECES)
        rope = in_lane<Format>(source.rope, lane_of_own_row(min(rope_row(), ROWS - 1))).load(rope_piece());
    }

    DEVICE void store(BF16* out, int target) const {
      const auto start_of = [&](int row, int dim) {
        return reinterpret_cast<u8*>(out + i64(row) * Format::HEAD_DIMS + dim);
      };
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const int row = of_own_row(target, i);
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
          const HalfPiece values = decode_piece<Format>(codes[i][round], decode_scale<Format>(scales[i][round]));
          if (row != NO_ROW && code_piece(round) < CODE_PIECES)
            Target<Format::CODE_DIMS>{start_of(row, 0)}.store(code_piece(round), values);
        }
      }
      const int row = of_own_row(target, rope_row());
      if (rope_row() < ROWS && row != NO_ROW)
        Target<Format::ROPE_DIMS>{start_of(row, Format::CODE_DIMS)}.store(rope_piece(), rope);
    }
  };

  // `find_target` gives this lane's row of `out`. It is called once, while the first loads are in flight.
  template <class Find> static DEVICE void move_tile(const Pool& pool, Place source, BF16* out, Find find_target) {
    int target = NO_ROW;
#pragma unroll 1
    for (int number = 0; number < Pass::COUNT; number++) {
      Pass pass;
      pass.number = number;
      pass.load(pool.row_or_zeros<Format>(source));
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

  static DEVICE void move_in_order(const Pool& pool, Place source, BF16* out, bool* valid, LaneRow own) {
    move_tile(pool, own.is_real ? source : Place{}, out, [&] { return own.is_real ? int(own.row) : NO_ROW; });
    if (own.is_real && threadIdx.x < WARP) valid[own.row] = source.exists();
  }

  // A request's valid rows below `end`, all of which are in its first `columns`. The whole block calls this.
  template <class Int> static DEVICE int count_valid(const Pool& pool, const Int* ids, int columns, int end) {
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
  template <class Int> static DEVICE void prefetch_rows(const Pool& pool, const Int* ids, u32 column, u32 entry) {
#if HOPPER
    constexpr int SECTOR = 32, SHARING = WARP / ROWS;  // bytes, and lanes to a row
    const auto prefetch = [](const u8* start, int bytes) {
      for (int offset = lane_id() % SHARING * SECTOR; offset < bytes; offset += SHARING * SECTOR)
        prefetch_line(start + offset);
    };
    const int i = lane_id() / SHARING;
    const Place place = pool.place(of_own_row(__ldcg(ids + column), i), of_own_row(entry, i));
    const Row<Format> row = pool.row_or_zeros<Format>(place);
    prefetch(row.codes.start, Format::CODE_DIMS);
    prefetch(row.rope.start, 2 * Format::ROPE_DIMS);
    prefetch(row.scales.start, 1);
#endif
  }
};

template <class Traits> struct GatherWindowParams {
  Pool pool;
  BF16* out;
  bool* valid;
  IndexArray<typename Traits::Held> held_positions;
  IndexArray<typename Traits::Slot> slots;
  int rows;
};

template <class Traits>
__global__ void __launch_bounds__(Gather<Traits>::THREADS, Gather<Traits>::BLOCKS_PER_SM)
    gather_window(const GatherWindowParams<Traits> params) {
  using G = Gather<Traits>;
  const Pool& pool = params.pool;
  pdl_launch_dependents();
  const typename G::LaneRow own(blockIdx.x * G::TILE, params.rows);
  pdl_wait();
  const Place place = pool.place(params.slots[own.row / pool.entries], own.row % pool.entries);
  const bool is_held = place.exists() && params.held_positions[pool.number_of(place)] >= 0;
  G::move_in_order(pool, is_held ? place : Place{}, params.out, params.valid, own);
}

template <class Traits> struct GatherTopKParams {
  Pool pool;
  BF16* out;
  bool* valid;
  IndexArray<typename Traits::Block> block_table;
  IndexArray<typename Traits::Index> indices;
  IndexArray<typename Traits::Count> entry_counts;
  int rows, request_rows;
};

template <class Traits>
__global__ void __launch_bounds__(Gather<Traits>::THREADS, Gather<Traits>::BLOCKS_PER_SM)
    gather_top_k(const GatherTopKParams<Traits> params) {
  using G = Gather<Traits>;
  pdl_launch_dependents();
  const typename G::LaneRow own(blockIdx.x * G::TILE, params.rows);
  pdl_wait();
  const i64 index = params.indices[own.row];
  bool is_masked = false;
  if constexpr (is_given<typename Traits::Count>)
    is_masked = index >= params.entry_counts[own.row / params.indices.columns];
  const Place place = params.pool.find(params.block_table, own.row / params.request_rows, index);
  G::move_in_order(params.pool, is_masked ? Place{} : place, params.out, params.valid, own);
}

template <class Traits> struct GatherAllParams {
  Pool pool;
  BF16* out;
  int* lengths;
  IndexArray<typename Traits::Block> block_table;
  IndexArray<typename Traits::BlockLen> block_lens;
  IndexArray<typename Traits::Count> entry_counts;
  int request_blocks, block_rows;  // a block's rows are one tile, unless the table is very wide
  int prefetches;
};

// A request's valid rows close up from the front, and the others fill its rows from the back. So
// a block needs to count only the valid rows ahead of its own.
template <class Traits>
__global__ void __launch_bounds__(Gather<Traits>::THREADS, Gather<Traits>::BLOCKS_PER_SM)
    gather_all(const GatherAllParams<Traits> params) {
  using G = Gather<Traits>;
  const Pool& pool = params.pool;
  pdl_launch_dependents();
  const int columns = params.block_table.columns, rows = columns * pool.entries;
  const u32 request = blockIdx.x / params.request_blocks;
  const int begin = blockIdx.x % params.request_blocks * params.block_rows, end = min(begin + params.block_rows, rows);
  const auto* ids = params.block_table.row(request);
  typename G::LaneRow own(begin, end);
  const u32 column = own.row / pool.entries;
  u32 entry = own.row % pool.entries;
  const int columns_ahead = ceil_div(u32(begin), pool.entries);
  if (params.prefetches) G::prefetch_rows(pool, ids, column, entry);
  pdl_wait();

  auto id = ids[column];
  int used = clamped(params.block_lens[request], columns) * pool.entries, kept = 0;
  if constexpr (is_given<typename Traits::Count>) used = clamped(params.entry_counts[request], used);
  for (int first = begin;;) {
    // A mask, since after a condition the compiler would load the id only once it has the lengths.
    const Place source = pool.place(id | opaque(-int(!own.is_real || own.row >= used)), entry);
    G::move_tile(pool, source, params.out, [&] {
      if (first == begin) kept = G::count_valid(pool, ids, columns_ahead, min(used, begin));
      const u32 valid_lanes = __ballot_sync(ALL_LANES, source.exists());
      const int ahead = kept + __popc(valid_lanes & ((1u << lane_id()) - 1));
      kept += __popc(valid_lanes);
      return own.is_real ? int(request * rows + (source.exists() ? ahead : rows - 1 - (own.row - ahead))) : NO_ROW;
    });
    if (Traits::IS_ONE_TILE || (first += G::TILE) >= end) break;
    own = {first, end};
    id = ids[own.row / pool.entries], entry = own.row % pool.entries;
  }
  if (end == rows && threadIdx.x == 0) params.lengths[request] = kept;
}

}  // namespace metrale::fp8kv
