// The arrays of indices that attention reads. Each is int, i64 or Absent.
#pragma once
#include "common/types.cuh"

// Divides numbers below 2^31 in two instructions, where the compiler's thirty would delay the first loads.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 number) const { return u64(number) * multiplier >> shift; }
  DEVICE u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

struct Absent {};
template <class Int> constexpr bool is_given = !is_same<Int, Absent>;

// A dense array of integers. So many neighbouring queries share a row of it.
struct Ints {
  const void* items;
  int columns;
  Divisor sharers;

  template <class Int> DEVICE const Int* row(u32 query) const {
    return is_given<Int> ? static_cast<const Int*>(items) + i64(sharers.quotient(query)) * columns : nullptr;
  }
};

// An integer that has been asked for. Nothing waits for it until `value`.
struct Pending {
  int low = 0, high = 0;

  template <class Int> DEVICE void ask(const Int* item) {
    const Int loaded = *item;
    low = int(loaded);
    if constexpr (sizeof(Int) == 8) high = loaded >> 32;
  }

  // Saturates at -1 and at the largest int.
  template <class Int> DEVICE int value() const {
    return sizeof(Int) < 8 || high == low >> 31 ? low : high < 0 ? -1 : int(~0u >> 1);
  }
};

template <class Int> DEVICE int value_for(const Ints& ints, u32 query, int otherwise) {
  Pending found = {otherwise};
  if constexpr (is_given<Int>) found.ask(ints.row<Int>(query));
  return found.value<Int>();
}
