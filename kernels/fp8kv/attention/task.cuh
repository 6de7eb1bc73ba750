// What the kernels of the FP8 cache's attention share. reference/fp8kv/attention.py gives the order of their sums.
//
// A query's rows are those of one or two selections, each padded to whole tiles of TILE_ROWS. The selections are
// Traits::First, unless HAS_FIRST is false, and Traits::Last. All kernels give the same bytes. 64 heads of a query go
// to one SM in wgmma.cu and to a few in cluster.cu; scores.cu and then values.cu spread them over many, on any GPU.
#pragma once
#include "attention/output.cuh"
#include "fp8kv/attention/selection.cuh"

namespace metrale::fp8kv {

using attention::pairwise_sum, attention::SoftmaxState;

constexpr int TILE_ROWS = 32;
// A score is the pairwise sum of a chain of tensor-core steps for each range of so many dimensions.
constexpr int RANGE_DIMS = 2 * SLICE;

template <class Traits> struct AttentionParams {
  Selection<typename Traits::First> first;
  Selection<typename Traits::Last> last;
  const BF16* queries;  // [query][head][HEAD_DIMS]
  int heads;
  float factor;  // from a product to a score in units of log 2
  attention::Output output;
  const float *sinks, *cosines, *sines;                // [head], and [angle_rows][ROPE_DIMS / 2]; sinks may be null
  PerQuery<typename Traits::Position> rope_positions;  // the row of angles; without them, the query's number
  int angle_rows;
  u32 first_query;  // of this launch
  float* scores;    // the workspace, with room for `score_tiles` tiles of each query of this launch
  u32 score_tiles;
};

// Traits::HEADS of one query's heads. `number` counts the tasks of a launch.
template <class Traits> struct Task {
  static constexpr int HEADS = Traits::HEADS;
  const AttentionParams<Traits>& params;
  u32 query, first_head;
  int heads, first_tiles;

  DEVICE Task(const AttentionParams<Traits>& params, u32 number)
      : params(params), first_tiles(ceil_div(params.first.rows, TILE_ROWS)) {
    const u32 per_query = ceil_div(u32(params.heads), HEADS);
    query = params.first_query + number / per_query;
    first_head = number % per_query * HEADS, heads = min(params.heads - first_head, HEADS);
  }

  DEVICE bool is_in_last(int tile) const { return !Traits::HAS_FIRST || tile >= first_tiles; }

  // An offset into the parameters, unlike a choice of two references, keeps the loads in constant memory.
  DEVICE const Pool& pool(int tile) const {
    const u8* first = reinterpret_cast<const u8*>(&params.first.pool);
    return *reinterpret_cast<const Pool*>(first + is_in_last(tile) * sizeof(params.first));
  }

  DEVICE int first_row(int tile) const { return (tile - is_in_last(tile) * first_tiles) * TILE_ROWS; }

  // Spare heads repeat the last.
  DEVICE i64 output_row(int head) const { return i64(query) * params.heads + first_head + min(head, heads - 1); }
};

// Read anew, so that no register has to keep what follows from it.
DEVICE u32 block_index_again() {
  u32 block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}

template <class Traits> class RowLocator {
  static constexpr bool HAS_FIRST = Traits::HAS_FIRST;
  const Task<Traits>& task;
  QuerySelection<typename Traits::First> first;
  QuerySelection<typename Traits::Last> last;

 public:
  DEVICE RowLocator(const Task<Traits>& task)
      : task(task), first(task.params.first, task.query), last(task.params.last, task.query) {}

  // Once the kernels that write the indices have ended. Returns the number of tiles. Later ones have no valid row.
  DEVICE u32 read_bounds() {
    if (HAS_FIRST) first.read_bounds(task.query);
    last.read_bounds(task.query);
    return task.first_tiles + ceil_div(last.rows(), TILE_ROWS);
  }

  // The row of this number in each of TILES neighbouring tiles, with all their loads in flight at once.
  // Lanes may differ in their selection, and a branch would make their loads take turns. So both selections are
  // asked, one of them for a row that it does not have.
  template <int TILES> DEVICE void find(Place (&places)[TILES], int first_tile, int number) const {
    RowLookup of_first[TILES], of_last[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      const bool is_in_last = task.is_in_last(first_tile + i);
      const u32 row = task.first_row(first_tile + i) + number;
      of_first[i].row = is_in_last ? ~0u : row, of_last[i].row = is_in_last ? row : ~0u;
      if (HAS_FIRST) first.load_index(of_first[i]);
      last.load_index(of_last[i]);
    }
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      if (HAS_FIRST) first.load_detail(of_first[i]);
      last.load_detail(of_last[i]);
    }
#pragma unroll
    for (int i = 0; i < TILES; ++i)
      places[i] = task.is_in_last(first_tile + i) ? last.place(of_last[i]) : first.place(of_first[i]);
  }
};

}  // namespace metrale::fp8kv
