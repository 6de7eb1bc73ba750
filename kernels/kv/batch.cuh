// The requests of one call. Nothing that a caller's arrays hold is trusted. reference/kv/batch.py is the twin.
#pragma once
#include "kv/counter.cuh"

namespace metrale::kv {

struct Request {
  int number;
  int first_token, count;  // its rows of the packed tokens
  int length;              // with those
  int slot;                // negative if its length or its slot is out of range: it then finds no block

  DEVICE bool is_bad() const { return slot < 0; }
  DEVICE bool has(int token) const { return u32(token - first_token) < count; }
  DEVICE int before() const { return length - count; }
  DEVICE bool operator==(const Request& other) const {
    return first_token == other.first_token && count == other.count && length == other.length && slot == other.slot;
  }

  DEVICE Request of_lane(int lane) const {
    const auto get = [&](int own) { return __shfl_sync(ALL_LANES, own, lane); };
    return {get(number), get(first_token), get(count), get(length), get(slot)};
  }
};

// Either the caller's four arrays, or a cache's `counters`. Then request r has block r, slot r, and the r-th run of
// `mean_count` tokens. The loads skip the L1 cache, which may hold what a guess read before pdl_wait.
struct Batch {
  const int *query_starts, *lengths, *block_table, *slots;
  Counter* counters;
  int requests, tokens, mean_count, columns;  // the mean is at least one if there are tokens
  int capacity, slot_count;  // the most tokens of a request, and the pool's slots

  DEVICE int clamped(int start) const { return min(max(start, 0), tokens); }
  DEVICE int start_of(int number) const {
    return counters ? number * mean_count : clamped(__ldcg(query_starts + number));
  }

  // A cache's request has the tokens of its latest append or, unless `are_new`, all that it has room for.
  // It has no branch, so that the loads of several requests can be in flight at once.
  DEVICE Request request(int number, bool are_new = true) const {
    const int* const length_at = counters ? &counters[number].span.length : lengths + number;
    const int* const start_at = counters ? length_at : query_starts + number;
    const int length = __ldcg(length_at), start = __ldcg(start_at), next = __ldcg(start_at + 1);
    const int named = __ldcg(slots ? slots + number : length_at), slot = slots ? named : number;
    const int first = counters ? number * mean_count : clamped(start);
    const int appended = are_new ? min(length - next, mean_count) : mean_count;  // a cache's `next` is span.before
    const int count = max(counters ? appended : clamped(next) - first, 0);
    const bool is_good = counters || (length >= count && length <= capacity && u32(slot) < slot_count);
    return {number, first, count, is_good ? length : count, is_good ? slot : -1};
  }

  // The last request whose key_of(number) is at most `key`, or else the first. A whole warp searches.
  template <class KeyOf> DEVICE int last_within(int key, KeyOf key_of) const {
    int first = 0;
#pragma unroll 1
    for (int stride = requests; stride > 1;) {
      stride = ceil_div(stride, WARP);
      const int own = first + lane_id() * stride;
      first += max(__popc(__ballot_sync(ALL_LANES, own < requests && key_of(own) <= key)) - 1, 0) * stride;
    }
    return first;
  }

  // The only one that a packed token can belong to. It needs no search if the requests have equal counts.
  DEVICE Request request_of(int token, bool are_new = true) const {
    const Request likely = request(min(u32(token) / mean_count, requests - 1), are_new);
    if (counters || uniform(likely.has(token))) return likely;
    return request(last_within(token, [&](int number) { return start_of(number); }));
  }
};

// One of several blocks' part in an append to a request. In a cache, its first thread reads the length, and the last
// block to have done so writes the new one. The constructor is a __syncthreads.
class Appending {
  const Batch& batch;
  const u32 blocks;
  Growth growth;

 public:
  Request request;

  // A cache's request takes counts[number] tokens, or all if that is null.
  DEVICE Appending(const Batch& batch, int number, const int* counts, u32 blocks) : batch(batch), blocks(blocks) {
    __shared__ Span agreed;
    const bool counts_blocks = batch.counters && threadIdx.x == 0;
    if (counts_blocks) {
      const int most = batch.mean_count;
      growth.measure(batch.counters[number].span.length, counts ? counts[number] : most, most, batch.capacity);
      agreed = growth.span;
    }
    __syncthreads();
    if (counts_blocks) growth.report(batch.counters[number], blocks);
    request = batch.counters
                  ? Request{number, batch.start_of(number), agreed.length - agreed.before, agreed.length, number}
                  : batch.request(number);
  }

  DEVICE ~Appending() { growth.settle(batch.counters[request.number], blocks); }
};

}  // namespace metrale::kv
