// Index arrays that have a row for each query, or for each run of queries, and their loads.
#pragma once
#include "common/index_array.cuh"

namespace metrale::fp8kv {

// Divides numbers below 2^31 in two instructions, where the compiler's thirty would delay the first loads.
struct FastDivisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 number) const { return u64(number) * multiplier >> shift; }
  DEVICE u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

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

}  // namespace metrale::fp8kv
