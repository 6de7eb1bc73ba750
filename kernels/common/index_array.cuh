// The arrays of ids, positions and counts that callers give. What is read from one is never trusted.
#pragma once
#include "common/types.cuh"

namespace metrale {

// The type of an array that a call does not have.
struct Absent {};
template <class Int> constexpr bool is_given = !is_same<Int, Absent>;

// A dense array of int or i64, whose last axis has `columns` items.
template <class Int> struct IndexArray {
  Int* items;
  int columns;

  DEVICE Int* row(u32 number) const { return items + i64(number) * columns; }
  DEVICE Int& operator[](u32 i) const { return items[i]; }

  // Item i less `first`, or -1 unless that is below `count`. Without a branch, many loads overlap.
  DEVICE int within(u32 i, u32 first, u32 count) const {
    const auto offset = Conditional<sizeof(Int) == 8, u64, u32>(items[i]) - first;
    return offset < count ? int(offset) : -1;
  }
};

}  // namespace metrale
