// The length of a request in a cache that keeps its own lengths, and how an append advances it.
#pragma once
#include "common/types.cuh"

namespace metrale::kv {

// The tokens from `before` to `length` came with the latest append.
struct alignas(8) Span { int length, before; };

enum Fault { NO_FAULT, OVERFLOWED, BAD_COUNT };

struct Counter {
  Span span;
  u32 readers;  // of the running append, that have read the length
  Fault fault;
};

// One reader's view of an append. The last to read the old length writes the new one.
struct Growth {
  Span span;
  Fault fault;
  u32 ticket = ~0u;

  DEVICE void measure(int before, int count, int most, int capacity) {
    fault = u32(count) > most ? BAD_COUNT : count > capacity - before ? OVERFLOWED : NO_FAULT;
    span = {fault ? before : before + count, before};
  }

  // Only once the old length has arrived.
  DEVICE void report(Counter& counter, u32 readers) { ticket = atomicInc(&counter.readers, readers - 1); }

  DEVICE void settle(Counter& counter, u32 readers) const {
    if (ticket != readers - 1) return;
    counter.span = span;
    if (fault) counter.fault = fault;
  }
};

}  // namespace metrale::kv
