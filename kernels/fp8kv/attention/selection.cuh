// Which rows of a pool a query attends to: a window, the top k, or all of its block table's.
#pragma once
#include "common/divisor.cuh"
#include "fp8kv/pool.cuh"

namespace metrale::fp8kv {

// An integer whose load has been issued. Nothing waits for it until `value`.
struct PendingInt {
  int low = 0, high = 0;

  template <class Int> DEVICE void load(const Int* item) {
    const Int loaded = *item;
    low = int(loaded);
    if constexpr (sizeof(Int) == 8) high = loaded >> 32;
  }

  // Saturates at -1 and at the largest int.
  template <class Int> DEVICE int value() const {
    return sizeof(Int) < 8 || high == low >> 31 ? low : high < 0 ? -1 : int(~0u >> 1);
  }
};

// An index array that has a row for each query, or for each run of queries.
template <class Int> struct PerQuery {
  IndexArray<const Int> array;
  FastDivisor sharers;  // the neighbouring queries that share a row

  DEVICE const Int* row(u32 query) const { return is_given<Int> ? array.row(sharers.quotient(query)) : nullptr; }

  DEVICE int value(u32 query, int otherwise = 0) const {
    PendingInt found = {otherwise};
    if constexpr (is_given<Int>) found.load(row(query));
    return found.value<Int>();
  }
};

// Kind has a block's ENTRIES, the WINDOW of positions that a query sees, and each array's type: int, i64 or Absent.
// A window has slots and held positions, the top k has indices, and a whole table has block_lens.
template <class Kind> struct Selection {
  Pool pool;
  PerQuery<typename Kind::Block> block_table;
  PerQuery<typename Kind::Index> indices;
  PerQuery<typename Kind::Count> entry_counts;
  PerQuery<typename Kind::BlockLen> block_lens;
  PerQuery<typename Kind::Slot> slots;
  PerQuery<typename Kind::Position> positions;
  IndexArray<const typename Kind::Held> held_positions;
  u32 rows;
};

// A row takes two loads, one after the other: its index, and then a block's id or a window's position.
struct RowLookup {
  u32 row;
  PendingInt index, detail;
  int column = Place::NONE, entry = 0;
};

// A selection as one query sees it.
template <class Kind> class QuerySelection {
  using Block = typename Kind::Block;
  using Index = typename Kind::Index;
  using Held = typename Kind::Held;
  static constexpr u32 ENTRIES = Kind::ENTRIES, WINDOW = Kind::WINDOW;
  static constexpr bool IS_WHOLE_TABLE = is_given<typename Kind::BlockLen>;
  static constexpr bool HAS_POSITION = is_given<typename Kind::Position>;
  const Selection<Kind>& from;
  const Block* const table;
  const Index* const indices;
  u32 limit;  // indices from here on are masked, as negative ones are
  int slot, position;

  DEVICE int columns() const { return is_given<Block> ? from.block_table.array.columns : from.pool.blocks; }

  // A window's row r is its position that equals r modulo WINDOW, so a ring's spare rows change no result.
  DEVICE u32 index_of(const RowLookup& lookup) const {
    if constexpr (is_given<Index>) return lookup.index.value<Index>();
    else if constexpr (WINDOW == ENTRIES) return lookup.row;
    else return position < 0 ? ~0u : position - (position + WINDOW - lookup.row) % WINDOW;
  }

 public:
  DEVICE QuerySelection(const Selection<Kind>& from, u32 query)
      : from(from), table(from.block_table.row(query)), indices(from.indices.row(query)) {}

  // After pdl_wait.
  DEVICE void read_bounds(u32 query) {
    limit = 1u << 31;
    // One column past the table is enough to find that a row is missing.
    if (IS_WHOLE_TABLE) limit = min(max(from.block_lens.value(query), 0), columns() + 1) * ENTRIES;
    if (is_given<typename Kind::Count>) limit = min(limit, u32(max(from.entry_counts.value(query), 0)));
    slot = from.slots.value(query), position = from.positions.value(query);
  }

  DEVICE u32 rows() const { return IS_WHOLE_TABLE ? limit : from.rows; }

  DEVICE void load_index(RowLookup& lookup) const {
    if constexpr (is_given<Index>)
      if (lookup.row < from.rows) lookup.index.load(indices + lookup.row);
  }

  DEVICE void load_detail(RowLookup& lookup) const {
    const u32 index = index_of(lookup);
    const int column = is_given<Held> ? slot : index / ENTRIES;
    const bool is_wanted = lookup.row < rows() && index < limit && column >= 0;
    lookup.column = !is_wanted ? Place::NONE : column < columns() ? column : Place::MISSING;
    lookup.entry = index % ENTRIES;
    if (lookup.column < 0) return;
    if constexpr (is_given<Block>) lookup.detail.load(table + column);
    if constexpr (is_given<Held>) lookup.detail.load(&from.held_positions[column * ENTRIES + lookup.entry]);
  }

  DEVICE Place place(const RowLookup& lookup) const {
    if (lookup.column < 0) return {lookup.column};
    if constexpr (is_given<Block>) return from.pool.place(lookup.detail.value<Block>(), lookup.entry);
    if constexpr (is_given<Held>) {
      const int held = lookup.detail.value<Held>();
      const bool is_later = HAS_POSITION && held > position;
      const bool is_due = !HAS_POSITION || int(lookup.row) <= position;
      if (is_later || held == ROLLED_BACK) return {is_due ? Place::MISSING : Place::NONE};
      if (held < 0 || HAS_POSITION && position - held >= WINDOW) return {};
    }
    return {lookup.column, lookup.entry};
  }
};

}  // namespace metrale::fp8kv
