// One projection of the experts, for few tokens each: the loop of gemm/few_rows.
// A job is a few strips of one expert, for one group of that expert's tokens. A block stays resident
// and takes one job after another, so its copies run ahead into the next job.
#include "gemm/few_rows/consumers.cuh"
#include "gemm/few_rows/producers.cuh"
#include "moe/quads.cuh"
#include "moe/routing.cuh"

using L = Layout<ELEMENT, WEIGHTS, PLAN_TOKENS, PLAN_STRIPS, PLAN_WAYS, 1, SHARED_BYTES>;
using Multiplier = Consumer<L, true>;
using Output = QuadOutput<ELEMENT, PLAN_OUTCOME, PLAN_IS_GATED>;

struct Rows {
  const Group* groups;  // with PLAN_IS_LISTED; otherwise rows are slots
  Indices token_ids;    // with groups: each row's row of x; if null, its own
  ExpertIds ids;
  int most_groups, x_rows;
  int x_is_by_token;       // without groups: whether x has a row for each token, or for each slot
  int routing_is_earlier;  // whether the kernel before has already waited for the routing
};

// The tokens of a group; none past the last group. Lane i holds the row of token i.
struct Members { int expert, count, row; };

struct ListedGroups {
  const Rows& rows;

  DEVICE Members operator[](u32 index) const {
    const Group group = index < rows.most_groups ? rows.groups[index] : Group{};
    return {group.expert, group.rows, int(group.first_row + lane_id())};
  }

  DEVICE int x_row(const Members& members) const {
    if (!rows.token_ids.data || lane_id() >= members.count) return members.row;
    return rows.token_ids.within(members.row, 0, rows.x_rows);
  }
};

// With at most 64 slots a warp sees them all, two to a lane, and needs no sort.
// Of an expert's slots, every TOKENS-th leads a group.
struct FoundGroups {
  const Rows& rows;
  const int low = rows.ids.expert_of(lane_id()), high = rows.ids.expert_of(WARP + lane_id());
  const u64 leaders = find_leaders();

  DEVICE static u64 ballot(bool low, bool high) {
    return __ballot_sync(ALL_LANES, low) | u64(__ballot_sync(ALL_LANES, high)) << WARP;
  }

  DEVICE u64 find_leaders() const {
    if (L::TOKENS == 1) return ballot(low >= 0, high >= 0);
    const auto earlier = [](int expert) { return __popc(__match_any_sync(ALL_LANES, expert) & lower_lanes()); };
    int before_high = 0;
    if (rows.ids.slots > WARP) {
      before_high = earlier(high);
#pragma unroll 8
      for (int lane = 0; lane < WARP; lane++) before_high += __shfl_sync(ALL_LANES, low, lane) == high;
    }
    const int before_low = earlier(low);
    return ballot(low >= 0 && before_low % L::TOKENS == 0, high >= 0 && before_high % L::TOKENS == 0);
  }

  DEVICE Members operator[](u32 index) const {
    if (index >= __popcll(leaders)) return {};
    // The leader is the first slot with more than `index` leaders up to and including it.
    const auto is_before = [&](int slot) { return __popcll(leaders << 63 - slot) <= index; };
    const int slot = __popcll(ballot(is_before(lane_id()), is_before(WARP + lane_id())));
    const int expert = __shfl_sync(ALL_LANES, slot < WARP ? low : high, slot % WARP);
    if (L::TOKENS == 1) return {expert, 1, slot};
    u64 later = ballot(low == expert, high == expert) >> slot << slot;
    const int count = min(__popcll(later), L::TOKENS);
#pragma unroll 1
    for (int skipped = 1; skipped < count; skipped++)
      if (skipped <= lane_id()) later &= later - 1;
    return {expert, count, __ffsll(later) - 1};
  }

  DEVICE int x_row(const Members& members) const {
    return rows.x_is_by_token ? u32(members.row) / rows.ids.top_k : members.row;
  }
};

#if PLAN_IS_LISTED
using Groups = ListedGroups;
#else
using Groups = FoundGroups;
#endif

// Calls use(members, first strip) for each of the block's jobs. Groups are read one job ahead.
template <class Use> DEVICE void for_each_job(const Groups& groups, int expert_strips, Use use) {
  const u32 per_group = ceil_div(u32(expert_strips), L::STRIPS);
  Members members = {0, -1};
  int first_strip = 0;
#pragma unroll 1
  for (u32 job = blockIdx.x; uniform(members.count); job += gridDim.x) {
    const Members coming = groups[job / per_group];
    if (members.count > 0)
      use(Members{int(uniform(members.expert)), int(uniform(members.count)), members.row}, first_strip);
    members = coming, first_strip = job % per_group * L::STRIPS;
  }
}

extern "C" __global__ void __launch_bounds__(L::THREADS, 1 + HOPPER)
    experts_few_rows(const __grid_constant__ Sources from, const __grid_constant__ Rows rows,
                     const __grid_constant__ Output output) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& memory = *reinterpret_cast<L::Memory*>(shared_bytes);
  const u32 warp = warp_id();

#if HOPPER
  if (warp == L::CONSUMERS && elect_one()) tma_prefetch_descriptor(from.weight_map);
#endif
  constexpr int ARRIVALS = Producer<L>::COPY_ARRIVALS + Producer<L>::GATHER_ARRIVALS;
  memory.ring.init(L::STAGES, L::THREADS, ARRIVALS, L::CONSUMERS * Multiplier::ARRIVALS);
  fence_mbarrier_init();
  __syncthreads();

  Work work = {0, 0, L::STRIPS, 0, 0, 0, int(ceil_div(u32(from.columns), L::WAYS * CHUNK)), true};
  const Multiplier consumer = {work, memory, int(warp / L::WAYS), int(warp % L::WAYS)};
  const auto addresses = consumer.addresses();
  if (!rows.routing_is_earlier) pdl_wait();
  const Groups groups = {rows};
  Producer<L> producer = {from, memory, work};

  if (warp == L::CONSUMERS) {
    for_each_job(groups, output.expert_strips, [&](Members members, int first_strip) {
      producer.work.first_strip = members.expert * output.expert_strips + first_strip;
      producer.work.strips = min(L::STRIPS, output.expert_strips - first_strip);
      producer.for_each_stage([&](L::Stage& stage, Mbarrier& filled, int number) {
        producer.copy_weight_stage(stage, filled, number);
      });
    });
    return cp_async_wait_all();
  }

  if (warp == L::CONSUMERS + 1) {
    for_each_job(groups, output.expert_strips, [&](Members members, int) {
      const int x_row = groups.x_row(members);
      producer.work.tokens = members.count;
      pdl_wait();
      pdl_launch_dependents();
      producer.gather_x(x_row);
    });
    return cp_async_wait_all();
  }

  PipelineState at;
  pdl_wait();
  for_each_job(groups, output.expert_strips, [&](Members members, int first_strip) {
    const int quad = (first_strip + consumer.strip) * STRIP_QUADS + lane_id() % STRIP_QUADS;
    const auto sync_strip = [&] { L::WAYS == 1 ? __syncwarp() : named_barrier_sync(1 + consumer.strip, L::WAYS * WARP); };
    work.tokens = members.count;
    const Output::Loaded loaded = output.load(members.expert, quad);
    Multiplier::Sums sums = {};
    consumer.multiply(sums, addresses, at);
    consumer.send(sums);
    const Quad multipliers = output.multipliers(loaded, L::Weights::SHRINK);
    sync_strip();

    // Eight lanes finish one token of the strip.
#pragma unroll 1
    for (int first = consumer.way * 4; first < members.count; first += L::WAYS * 4) {
      const int token = first + lane_id() / STRIP_QUADS, row = __shfl_sync(ALL_LANES, members.row, token);
      if (token >= members.count || !output.exists(quad)) continue;
      const Quad* parts = reinterpret_cast<const Quad*>(memory.inbox[0][consumer.strip][token]);
      const Quad total = add_quads<L::WAYS>(parts + lane_id() % STRIP_QUADS, sizeof(memory.inbox[0]) / sizeof(Quad));
      output.store(row, quad, Output::scaled(total, multipliers));
    }
    sync_strip();
  });
}
