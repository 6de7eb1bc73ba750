// Which rows a query attends to, and where they are.
//
// A query's rows are those of two selections, each padded to whole tiles of TILE_ROWS. A cluster of SPLITS blocks
// serves HEADS of the query's heads, and its teams take the tiles in turn.
#pragma once
#include "fp8kv/attend/ints.cuh"
#include "fp8kv/pool.cuh"

constexpr int TILE_ROWS = 32;

// A window has `slots` and `held`. The rows of a pool are all of its table's, or those that `indices` name.
struct Selection {
  Pool pool;
  Ints table, indices, counts, block_lens, slots, held, positions;
  u32 rows;
};

// What is known of a row on the way to its address: its index, and then a block's id or a window's position.
struct Clues {
  u32 row;
  Pending index, detail;
  int column = Place::NONE, entry = 0;
};

// A selection as one query sees it. A block has ENTRIES rows, and a window's query sees the latest WINDOW positions.
// The types are those of its arrays: int, i64 or Absent.
template <u32 ENTRIES, u32 WINDOW, class Block, class Index, class Count, class BlockLen, class Slot, class Held,
          class Position>
class Finder {
  const Selection& from;
  const Block* const table;
  const Index* const indices;
  u32 limit;  // indices from here on are masked, as negative ones are
  int slot, position;

  DEVICE int columns() const { return is_given<Block> ? from.table.columns : from.pool.blocks; }

  // A window's row r is its position that equals r modulo WINDOW, so a ring's spare rows change no result.
  DEVICE u32 index_of(const Clues& clues) const {
    if constexpr (is_given<Index>) return clues.index.value<Index>();
    else if constexpr (WINDOW == ENTRIES) return clues.row;
    else return position < 0 ? ~0u : position - (position + WINDOW - clues.row) % WINDOW;
  }

 public:
  DEVICE Finder(const Selection& from, u32 query)
      : from(from), table(from.table.row<Block>(query)), indices(from.indices.row<Index>(query)) {}

  // After the wait for earlier kernels.
  DEVICE void read_bounds(u32 query) {
    limit = 1u << 31;
    // One column past the table is enough to find that a row is missing.
    if (is_given<BlockLen>)
      limit = min(max(value_for<BlockLen>(from.block_lens, query, 0), 0), columns() + 1) * ENTRIES;
    if (is_given<Count>) limit = min(limit, u32(max(value_for<Count>(from.counts, query, 0), 0)));
    slot = value_for<Slot>(from.slots, query, 0);
    position = value_for<Position>(from.positions, query, 0);
  }

  DEVICE u32 rows() const { return is_given<BlockLen> ? limit : from.rows; }

  DEVICE void ask_for_index(Clues& clues) const {
    if constexpr (is_given<Index>)
      if (clues.row < from.rows) clues.index.ask(indices + clues.row);
  }

  DEVICE void ask_for_detail(Clues& clues) const {
    const u32 index = index_of(clues);
    const int column = is_given<Slot> ? slot : index / ENTRIES;
    const bool is_wanted = clues.row < rows() && index < limit && column >= 0;
    clues.column = !is_wanted ? Place::NONE : column < columns() ? column : Place::MISSING;
    clues.entry = index % ENTRIES;
    if (clues.column < 0) return;
    if constexpr (is_given<Block>) clues.detail.ask(table + column);
    if constexpr (is_given<Held>)
      clues.detail.ask(static_cast<const Held*>(from.held.items) + (column * ENTRIES + clues.entry));
  }

  DEVICE Place place(const Clues& clues) const {
    if (clues.column < 0) return {clues.column};
    if constexpr (is_given<Block>) return from.pool.place(clues.detail.value<Block>(), clues.entry);
    if constexpr (is_given<Held>) {
      const int held = clues.detail.value<Held>();
      const bool is_later = is_given<Position> && held > position;
      const bool is_due = !is_given<Position> || int(clues.row) <= position;
      if (is_later || held == ROLLED_BACK) return {is_due ? Place::MISSING : Place::NONE};
      if (held < 0 || is_given<Position> && position - held >= WINDOW) return {};
    }
    return {clues.column, clues.entry};
  }
};

struct Call {
  Selection selections[2];
  const BF16* queries;  // [query][head][HEAD_DIMS]
  int heads;
  Divisor head_blocks;
  float factor;  // from a product to a score in units of log 2
};

// The blocks that read the same rows are neighbours, so they run together and share them in the L2 cache.
struct Job {
  const Call& call;
  static constexpr int STRIDE = SPLITS * TEAMS;
  u32 query, split, first_head;
  int heads, first_tiles, first_tile;  // a team's tiles are first_tile, first_tile + STRIDE, and so on

  DEVICE Job(const Call& call, int team, u32 block = blockIdx.x)
      : call(call), first_tiles(ceil_div(call.selections[0].rows, TILE_ROWS)) {
    query = call.head_blocks.quotient(block / SPLITS);
    first_head = call.head_blocks.remainder(block / SPLITS) * HEADS, heads = min(call.heads - first_head, HEADS);
    split = block % SPLITS, first_tile = split * TEAMS + team;
  }

  DEVICE bool is_in_last(int tile) const { return !HAS_FIRST || first_tile + tile * STRIDE >= first_tiles; }
  DEVICE const Selection& selection(int tile) const { return call.selections[is_in_last(tile)]; }
  DEVICE int first_row(int tile) const {
    return (first_tile + tile * STRIDE - is_in_last(tile) * first_tiles) * TILE_ROWS;
  }

  // Spare heads repeat the last.
  DEVICE i64 output_row(int head) const { return i64(query) * call.heads + first_head + min(head, heads - 1); }
};

class Locator {
  const Job& job;
  FIRST_FINDER first;
  LAST_FINDER last;

 public:
  DEVICE Locator(const Job& job)
      : job(job), first(job.call.selections[0], job.query), last(job.call.selections[1], job.query) {}

  // After the wait for earlier kernels. Returns the number of tiles of each of the block's teams; a team's last
  // may have no valid row. racecheck sees false hazards if teams pass different numbers of barriers.
  DEVICE int read_bounds() {
    if (HAS_FIRST) first.read_bounds(job.query);
    last.read_bounds(job.query);
    const u32 tiles = job.first_tiles + ceil_div(last.rows(), TILE_ROWS);
    return (tiles + Job::STRIDE - 1 - job.split * TEAMS) / Job::STRIDE;
  }

  // A row takes two loads, one after the other. Lanes may differ in their selection, and a branch would make their
  // loads take turns. So both selections are asked, one of them for a row that it does not have.
  DEVICE Place find(int tile, int number) const {
    const bool is_in_last = job.is_in_last(tile);
    const u32 row = job.first_row(tile) + number;
    Clues of_first = {is_in_last ? ~0u : row}, of_last = {is_in_last ? row : ~0u};
    if (HAS_FIRST) first.ask_for_index(of_first);
    last.ask_for_index(of_last);
    if (HAS_FIRST) first.ask_for_detail(of_first);
    last.ask_for_detail(of_last);
    return is_in_last ? last.place(of_last) : first.place(of_first);
  }
};
