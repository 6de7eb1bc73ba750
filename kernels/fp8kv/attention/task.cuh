// How the FP8 cache's attention is shared out.
//
// A query's rows are those of one or two selections, each padded to whole tiles of TILE_ROWS. A cluster serves
// Traits::HEADS of the query's heads. It has CLUSTER_SPLITS blocks, each with BLOCK_SPLITS sets of warps, and all
// these splits take the tiles in turn. The selections are Traits::First, unless HAS_FIRST is false, and Traits::Last.
#pragma once
#include "attention/output.cuh"
#include "fp8kv/attention/selection.cuh"

namespace metrale::fp8kv {

constexpr int TILE_ROWS = 32;

template <class Traits> struct AttentionParams {
  Selection<typename Traits::First> first;
  Selection<typename Traits::Last> last;
  const BF16* queries;  // [query][head][HEAD_DIMS]
  int heads;
  FastDivisor head_clusters;  // of a query
  float factor;               // from a product to a score in units of log 2
  attention::Output output;
  const float *sinks, *cosines, *sines;                // [head], and [angle_rows][ROPE_DIMS / 2]; sinks may be null
  PerQuery<typename Traits::Position> rope_positions;  // the row of angles; without them, the query's number
  int angle_rows;
};

// One split's work. The blocks that read the same rows are neighbours, so they share them in the L2 cache.
template <class Traits> struct Task {
  static constexpr int HEADS = Traits::HEADS, SPLITS = Traits::CLUSTER_SPLITS * Traits::BLOCK_SPLITS;
  const AttentionParams<Traits>& params;
  u32 query, rank, first_head;  // `rank` is the block's, in its cluster
  int heads, first_tiles, first_tile;  // its tiles are first_tile, first_tile + SPLITS, and so on

  DEVICE Task(const AttentionParams<Traits>& params, u32 block, int split_in_block)
      : params(params), first_tiles(ceil_div(params.first.rows, TILE_ROWS)) {
    const u32 cluster = block / Traits::CLUSTER_SPLITS;
    query = params.head_clusters.quotient(cluster);
    first_head = params.head_clusters.remainder(cluster) * HEADS, heads = min(params.heads - first_head, HEADS);
    rank = block % Traits::CLUSTER_SPLITS, first_tile = rank * Traits::BLOCK_SPLITS + split_in_block;
  }

  DEVICE bool is_in_last(int tile) const { return !Traits::HAS_FIRST || first_tile + tile * SPLITS >= first_tiles; }

  // An offset into the parameters, unlike a choice of two references, keeps the loads in constant memory.
  DEVICE const Pool& pool(int tile) const {
    const u8* first = reinterpret_cast<const u8*>(&params.first.pool);
    return *reinterpret_cast<const Pool*>(first + is_in_last(tile) * sizeof(params.first));
  }

  DEVICE int first_row(int tile) const {
    return (first_tile + tile * SPLITS - is_in_last(tile) * first_tiles) * TILE_ROWS;
  }

  // Spare heads repeat the last.
  DEVICE i64 output_row(int head) const { return i64(query) * params.heads + first_head + min(head, heads - 1); }
};

template <class Traits> class RowLocator {
  static constexpr bool HAS_FIRST = Traits::HAS_FIRST;
  const Task<Traits>& task;
  QuerySelection<typename Traits::First> first;
  QuerySelection<typename Traits::Last> last;

 public:
  DEVICE RowLocator(const Task<Traits>& task)
      : task(task), first(task.params.first, task.query), last(task.params.last, task.query) {}

  // After pdl_wait. Returns the number of tiles of each of the block's splits, whose last may have no valid row.
  // racecheck sees false hazards if splits pass different numbers of barriers.
  DEVICE int read_bounds() {
    if (HAS_FIRST) first.read_bounds(task.query);
    last.read_bounds(task.query);
    const u32 tiles = task.first_tiles + ceil_div(last.rows(), TILE_ROWS);
    return (tiles + task.SPLITS - 1 - task.rank * Traits::BLOCK_SPLITS) / task.SPLITS;
  }

  // Lanes may differ in their selection, and a branch would make their loads take turns. So both selections are
  // asked, one of them for a row that it does not have.
  DEVICE Place find(int tile, int number) const {
    const bool is_in_last = task.is_in_last(tile);
    const u32 row = task.first_row(tile) + number;
    RowLookup of_first = {is_in_last ? ~0u : row}, of_last = {is_in_last ? row : ~0u};
    if (HAS_FIRST) first.load_index(of_first);
    last.load_index(of_last);
    if (HAS_FIRST) first.load_detail(of_first);
    last.load_detail(of_last);
    return is_in_last ? last.place(of_last) : first.place(of_first);
  }
};

}  // namespace metrale::fp8kv
