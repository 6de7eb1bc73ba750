// A request's length, and how an append changes it.
#pragma once
#include "common/types.cuh"

namespace metrale::kv {

// The tokens from `before` to `length` came with the latest append.
struct alignas(8) Span { int length, before; };

enum Fault { NO_FAULT, OVERFLOWED, BAD_COUNT };

struct Request {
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
  DEVICE void report(Request& request, u32 readers) { ticket = atomicInc(&request.readers, readers - 1); }

  DEVICE void settle(Request& request, u32 readers) const {
    if (ticket != readers - 1) return;
    request.span = span;
    if (fault) request.fault = fault;
  }
};

}  // namespace metrale::kv
