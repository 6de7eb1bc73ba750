// One projection of the experts, for few tokens each: the loop of gemm/few_rows.
// A block takes a few strips of one expert, for one group of that expert's tokens.
#include "gemm/few_rows/consumers.cuh"
#include "gemm/few_rows/producers.cuh"
#include "moe/quads.cuh"
#include "moe/routing.cuh"

using L = Layout<ELEMENT, WEIGHTS, PLAN_TOKENS, PLAN_STRIPS, PLAN_WAYS, 1, SHARED_BYTES>;
using Output = QuadOutput<ELEMENT, PLAN_OUTCOME, PLAN_IS_GATED>;

struct Rows {
  const Group* groups;  // if null, rows are slots, and groups are found from the ids
  Indices token_ids;    // with groups: each row's row of x; if null, its own
  ExpertIds ids;
  int x_rows;
  int x_is_by_token;       // without groups: whether x has a row for each token, or for each slot
  int routing_is_earlier;  // whether the kernel before has already waited for the routing
};

// The weights that the next kernel will want for the same experts, if it is worth fetching them now.
struct NextWeights {
  const u8* first;
  u32 expert_bytes;

  DEVICE void prefetch(int expert, u32 part, u32 parts) const {
#if HOPPER
    const u32 share = ceil_div(expert_bytes, 128 * parts) * 128, start = part * share;
    if (start < expert_bytes && is_elected())
      prefetch_bytes(first + u64(expert) * expert_bytes + start, min(share, expert_bytes - start));
#endif
  }
};

// The tokens of a group. Lane i describes token i.
struct Members { int expert, count, row, x_row; };

DEVICE Members listed_members(const Rows& rows, int index) {
  const Group group = rows.groups[index];
  const int row = group.first_row + lane_id();
  const bool gathers = rows.token_ids.data && lane_id() < group.rows;
  return {group.expert, group.rows, row, gathers ? rows.token_ids.within(row, 0, rows.x_rows) : row};
}

// With at most 64 slots, a warp sees them all. Of an expert's slots, every TOKENS-th leads a group.
DEVICE Members found_members(const Rows& rows, int slot) {
  const int low = rows.ids.expert_of(lane_id()), high = rows.ids.expert_of(WARP + lane_id());
  const int expert = __shfl_sync(ALL_LANES, slot < WARP ? low : high, slot % WARP);
  const u64 same = __ballot_sync(ALL_LANES, low == expert) | u64(__ballot_sync(ALL_LANES, high == expert)) << WARP;
  u64 later = same >> slot << slot;
  const bool leads = expert >= 0 && __popcll(same ^ later) % L::TOKENS == 0;
  const int count = leads ? min(__popcll(later), L::TOKENS) : 0;
  for (int skipped = 1; skipped < count; skipped++)
    if (skipped <= lane_id()) later &= later - 1;
  const int row = __ffsll(later) - 1;
  return {expert, count, row, rows.x_is_by_token ? row / rows.ids.top_k : row};
}

extern "C" __global__ void __launch_bounds__(L::THREADS, 1 + HOPPER)
    experts_few_rows(const __grid_constant__ Sources from, const __grid_constant__ Rows rows,
                     const __grid_constant__ Output output, const NextWeights next) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& memory = *reinterpret_cast<L::Memory*>(shared_bytes);
  const u32 row_blocks = ceil_div(u32(output.expert_strips), L::STRIPS), group = blockIdx.x / row_blocks;
  const int first_strip = blockIdx.x % row_blocks * L::STRIPS, strips = min(L::STRIPS, output.expert_strips - first_strip);
  const u32 warp = warp_id(), consumers = strips * L::WAYS;

#if HOPPER
  if (warp == L::CONSUMERS && is_elected()) prefetch(from.weight_map);
#endif
  constexpr int ARRIVALS = Producer<L>::COPY_ARRIVALS + Producer<L>::GATHER_ARRIVALS;
  memory.ring.init(L::STAGES, L::THREADS, ARRIVALS, consumers * Consumer<L>::ARRIVALS);
  publish_barriers();
  __syncthreads();

  if (!rows.routing_is_earlier) wait_for_earlier_kernels();
  const Members members = rows.groups ? listed_members(rows, group) : found_members(rows, group);
  const int expert = uniform(members.expert), tokens = uniform(members.count);
  if (tokens == 0) {
    // Later kernels count on this one ending after the one before it.
    if (blockIdx.x == 0) wait_for_earlier_kernels();
    return;
  }

  const int stages = ceil_div(u32(from.columns), L::WAYS * CHUNK);
  const Work work = {0, expert * output.expert_strips + first_strip, strips, 0, tokens, 0, stages, true};
  Producer<L> producer = {from, memory, work};
  if (warp == L::CONSUMERS) producer.copy_weights(), next.prefetch(expert, blockIdx.x % row_blocks, row_blocks);
  if (warp == L::CONSUMERS + 1) wait_for_earlier_kernels(), producer.gather_x(members.x_row);
  if (warp >= consumers) return wait_for_own_copies();

  const Consumer<L> consumer = {work, memory, int(warp / L::WAYS), int(warp % L::WAYS)};
  const auto addresses = consumer.addresses();
  const int quad = (first_strip + consumer.strip) * STRIP_QUADS + lane_id() % STRIP_QUADS;
  wait_for_earlier_kernels();
  const Output::Loaded loaded = output.load(expert, quad);
  Consumer<L>::Sums sums = {};
  RingPosition at;
  consumer.multiply(sums, addresses, at);
  consumer.send(sums);
  const Quad multipliers = output.multipliers(loaded, L::Weights::SHRINK);
  sync_threads(1, consumers * WARP);

  // Eight lanes finish one token of the strip.
  for (int first = consumer.way * 4; first < tokens; first += L::WAYS * 4) {
    const int token = first + lane_id() / STRIP_QUADS, row = __shfl_sync(ALL_LANES, members.row, token);
    if (token >= tokens || !output.exists(quad)) continue;
    const Quad* parts = reinterpret_cast<const Quad*>(memory.inbox[0][consumer.strip][token]) + lane_id() % STRIP_QUADS;
    output.store(row, quad, Output::scaled(add_quads<L::WAYS>(parts, sizeof(memory.inbox[0]) / sizeof(Quad)), multipliers));
  }
}
