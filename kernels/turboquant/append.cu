// Appends a chunk to a paged or a plain cache. The blocks of a head take 64 tokens each, in turn.
#if BITS < 16
#include "turboquant/encode.cuh"
#else
#include "turboquant/cache.cuh"
#endif

constexpr int THREADS = 4 * WARP, BLOCK_TOKENS = RING_TOKENS;

// The block copies the keys and values at these positions from the chunk to their slots.
DEVICE void keep(const ExactRows& keys, const ExactRows& values, int first, int end) {
  constexpr int PIECES = WIDTH / 8, AHEAD = 2;
  const int count = (end - first) * PIECES;
#pragma unroll 1
  for (int start = threadIdx.x; start < count; start += AHEAD * THREADS) {
    uint4 pieces[AHEAD][2];
#pragma unroll
    for (int i = 0; i < 2 * AHEAD; ++i) {
      const int piece = min(start + i / 2 * THREADS, count - 1);
      const Half* row = (i % 2 ? values : keys).in_chunk(first + piece / PIECES);
      pieces[i / 2][i % 2] = reinterpret_cast<const uint4*>(row)[piece % PIECES];
    }
#pragma unroll
    for (int i = 0; i < 2 * AHEAD; ++i) {
      const int piece = start + i / 2 * THREADS;
      Half* row = (i % 2 ? values : keys).slot(first + piece / PIECES);
      if (piece < count) reinterpret_cast<uint4*>(row)[piece % PIECES] = pieces[i / 2][i % 2];
    }
  }
}

DEVICE void keep_latest(const ExactRows& keys, const ExactRows& values, Span span) {
  keep(keys, values, max(span.before, span.length - RING_TOKENS), span.length);
}

// Unless `turns_ring`, the ring keeps the older tokens that the chunk's queries see, and turn_ring must follow.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    append(const __grid_constant__ Cache cache, const Chunk<Half> chunk, int streams, int turns_ring) {
  pdl_launch_dependents();
  const int parts = gridDim.x / streams, head = blockIdx.x % cache.heads;
  const int part = blockIdx.x / cache.heads % parts, request = blockIdx.x / cache.heads / parts;
#if BITS < 16
  __shared__ Signs signs;
  __shared__ Cells cells;
  signs.fill(cache);
  cells.fill();
#endif
  pdl_wait();
  const Reservation reservation(cache, chunk, request, parts * cache.heads);
  const Span span = reservation.span;
  const ExactRows keys(cache, chunk, KEYS, request, head, span.before);
  const ExactRows values(cache, chunk, VALUES, request, head, span.before);
#if BITS < 16
  const int warp = warp_id(), end = pages_at(span.length);
  // Keys take longer than values, so a warp takes them in turn.
  int page = pages_at(span.before) + 2 * part + warp / 2;
#pragma unroll 1
  for (int side = warp % 2; page < end; page += 2 * parts, side ^= 1) {
    const i64 index = cache.first_page(request, head) + page;
    const int first = SINKS + page * PAGE_TOKENS;
    if (side == KEYS) encode_page<KEYS>(cache, index, keys, first, signs, cells);
    else encode_page<VALUES>(cache, index, values, first, signs, cells);
  }
  if (part) return;
  __syncthreads();  // only this block's pages read the ring
  keep(keys, values, span.before, min(span.length, SINKS));
  if (turns_ring) keep_latest(keys, values, span);
#else
  const int first = span.before + part * BLOCK_TOKENS;
  keep(keys, values, first, min(first + BLOCK_TOKENS, span.length));
#endif
}

// A block for each head of each request.
extern "C" __global__ void __launch_bounds__(THREADS) turn_ring(const Cache cache, const Chunk<Half> chunk) {
  pdl_launch_dependents();
  pdl_wait();
  const int request = blockIdx.x / cache.heads, head = blockIdx.x % cache.heads;
  const Span span = cache.requests[request].span;
  auto rows = [&](Side side) { return ExactRows(cache, chunk, side, request, head, span.before); };
  keep_latest(rows(KEYS), rows(VALUES), span);
}
