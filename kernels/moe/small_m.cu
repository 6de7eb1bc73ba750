// One projection of all experts, for few tokens each: a grouped GEMM on the small-M mainloop (gemm/small_m).
//
// Shapes: x [x_rows][columns], weights [experts x expert_strips x 32][columns], y [slots or sorted rows][width].
// A slot is one of a token's top-k choices, and sorted rows are the slots in the order of their experts.
// Traits: those of SmallMConfig and ExpertEpilogue, and the types TokenId and ExpertId of the Routing's arrays.
// Grid: persistent blocks. A tile is a few strips of one expert, for one group of that expert's tokens. A new block
// needs 2 to 4 us to find its expert and get its first weights, while one that stays loads ahead into its next tile.
// Nothing is prefetched into L2: an SM decodes only about 30 bytes a nanosecond, against the 24 that memory gives it.
// Warps: the consumers, then one that loads weights and one that gathers x.
// Barriers: the mainloop's pipeline, and named barrier 1 + strip around each use of a strip's sums.
#pragma once
#include "gemm/small_m/consumer.cuh"
#include "gemm/small_m/producer.cuh"
#include "moe/epilogue.cuh"
#include "moe/routing.cuh"

namespace metrale::moe {

// Either listed groups of sorted rows or, if there are ExpertIds, the slots as they are.
template <class Traits> struct Routing {
  const Group* groups;
  IndexArray<const typename Traits::TokenId> token_ids;  // with groups: each row's row of x; if absent, its own
  ExpertIds<typename Traits::ExpertId> ids;
  int most_groups, x_rows;
  int x_is_by_token;  // with ids: whether x has a row for each token, or for each slot
  int is_earlier;     // whether the kernel before has already waited for the routing
};

// The tokens of a group; none past the last group. Lane i holds the row of token i.
struct Members { int expert, count, row; };

template <class Traits> struct ListedGroups {
  const Routing<Traits>& routing;

  DEVICE Members operator[](u32 index) const {
    const Group group = index < routing.most_groups ? routing.groups[index] : Group{};
    return {group.expert, group.rows, int(group.first_row + lane_id())};
  }

  DEVICE int x_row(const Members& members) const {
    if constexpr (is_given<typename Traits::TokenId>)
      if (lane_id() < members.count) return routing.token_ids.within(members.row, 0, routing.x_rows);
    return members.row;
  }
};

// With at most 64 slots a warp sees them all, two to a lane, and needs no sort.
// Of an expert's slots, every TOKENS-th leads a group.
template <class Traits> struct FoundGroups {
  static constexpr int TOKENS = Traits::TOKENS;
  const Routing<Traits>& routing;
  const int low = routing.ids.expert_of(lane_id()), high = routing.ids.expert_of(WARP + lane_id());
  const u64 leaders = find_leaders();

  DEVICE static u64 ballot(bool low, bool high) {
    return __ballot_sync(ALL_LANES, low) | u64(__ballot_sync(ALL_LANES, high)) << WARP;
  }

  DEVICE u64 find_leaders() const {
    if (TOKENS == 1) return ballot(low >= 0, high >= 0);
    const auto earlier = [](int expert) { return __popc(__match_any_sync(ALL_LANES, expert) & lower_lanes()); };
    int before_high = 0;
    if (routing.ids.slots > WARP) {
      before_high = earlier(high);
#pragma unroll 8
      for (int lane = 0; lane < WARP; lane++) before_high += __shfl_sync(ALL_LANES, low, lane) == high;
    }
    const int before_low = earlier(low);
    return ballot(low >= 0 && before_low % TOKENS == 0, high >= 0 && before_high % TOKENS == 0);
  }

  DEVICE Members operator[](u32 index) const {
    if (index >= __popcll(leaders)) return {};
    // The leader is the first slot with more than `index` leaders up to and including it.
    const auto is_before = [&](int slot) { return __popcll(leaders << 63 - slot) <= index; };
    const int slot = __popcll(ballot(is_before(lane_id()), is_before(WARP + lane_id())));
    const int expert = __shfl_sync(ALL_LANES, slot < WARP ? low : high, slot % WARP);
    if (TOKENS == 1) return {expert, 1, slot};
    u64 later = ballot(low == expert, high == expert) >> slot << slot;
    const int count = min(__popcll(later), TOKENS);
#pragma unroll 1
    for (int skipped = 1; skipped < count; skipped++)
      if (skipped <= lane_id()) later &= later - 1;
    return {expert, count, __ffsll(later) - 1};
  }

  DEVICE int x_row(const Members& members) const {
    return routing.x_is_by_token ? u32(members.row) / routing.ids.top_k() : members.row;
  }
};

// Deals the tiles of all groups to the blocks in turn.
template <class Traits> struct SmallMTileScheduler {
  Conditional<is_given<typename Traits::ExpertId>, FoundGroups<Traits>, ListedGroups<Traits>> groups;
  u32 block, blocks;

  // Calls use(members, first strip) for each of the block's tiles. Groups are read one tile ahead.
  template <class Use> DEVICE void for_each_tile(int expert_strips, Use use) const {
    const u32 per_group = ceil_div(u32(expert_strips), Traits::STRIPS);
    Members members = {0, -1};
    int first_strip = 0;
#pragma unroll 1
    for (u32 tile = block; uniform(members.count); tile += blocks) {
      const Members coming = groups[tile / per_group];
      if (members.count > 0)
        use(Members{int(uniform(members.expert)), int(uniform(members.count)), members.row}, first_strip);
      members = coming, first_strip = tile % per_group * Traits::STRIPS;
    }
  }
};

template <class Traits> struct SmallMParams {
  gemm::SmallMOperands operands;
  Routing<Traits> routing;
  ExpertEpilogue<Traits> epilogue;
};

template <class Traits>
__global__ void __launch_bounds__(gemm::SmallMConfig<Traits>::THREADS, 1 + HOPPER)
    grouped_gemm_small_m(const __grid_constant__ SmallMParams<Traits> params) {
  using Config = gemm::SmallMConfig<Traits>;
  using Producer = gemm::SmallMProducer<Config>;
  using Consumer = gemm::SmallMConsumer<Config, true>;
  constexpr int STRIPS = Config::STRIPS, STRIP_WARPS = Config::STRIP_WARPS;
  static_assert(Config::CHAINS == 1, "an expert's sum is one chain");
  const auto& epilogue = params.epilogue;
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<typename Config::SharedStorage*>(shared_bytes);
  const u32 warp = warp_id();

#if HOPPER
  if (warp == Config::WEIGHT_WARP && elect_one()) tma_prefetch_descriptor(params.operands.weights_tma);
#endif
  constexpr int ARRIVALS = Producer::LOAD_ARRIVALS + Producer::GATHER_ARRIVALS;
  shared.pipeline.init(Config::STAGES, Config::THREADS, ARRIVALS, Config::CONSUMERS * Consumer::ARRIVALS);
  fence_mbarrier_init();
  __syncthreads();

  gemm::SmallMTile tile = {0, 0, STRIPS, 0, 0, true};
  const Consumer consumer = {tile, shared, params.operands.chain_stages, warp};
  const auto addresses = consumer.addresses();
  if (!params.routing.is_earlier) pdl_wait();
  const SmallMTileScheduler<Traits> scheduler = {{params.routing}, blockIdx.x, gridDim.x};
  Producer producer = {params.operands, shared, tile};

  if (warp == Config::WEIGHT_WARP) {
    scheduler.for_each_tile(epilogue.expert_strips, [&](Members members, int first_strip) {
      producer.tile.first_strip = members.expert * epilogue.expert_strips + first_strip;
      producer.tile.strips = min(STRIPS, epilogue.expert_strips - first_strip);
      producer.for_each_stage([&](auto& stage, Mbarrier& full, int number) {
        producer.load_weight_stage(stage, full, number);
      });
    });
    return cp_async_wait_all();
  }

  if (warp == Config::X_WARP) {
    scheduler.for_each_tile(epilogue.expert_strips, [&](Members members, int) {
      const int x_row = scheduler.groups.x_row(members);
      producer.tile.tokens = members.count;
      pdl_wait();
      pdl_launch_dependents();
      producer.gather_x(x_row);
    });
    return cp_async_wait_all();
  }

  PipelineState at;
  pdl_wait();
  scheduler.for_each_tile(epilogue.expert_strips, [&](Members members, int first_strip) {
    const int own = lane_id() % STRIP_FRAGMENTS, fragment = (first_strip + consumer.strip) * STRIP_FRAGMENTS + own;
    const auto sync_strip = [&] {
      STRIP_WARPS == 1 ? __syncwarp() : named_barrier_sync(1 + consumer.strip, STRIP_WARPS * WARP);
    };
    tile.tokens = members.count;
    const auto loaded = epilogue.load(members.expert, fragment);
    typename Consumer::Sums sums;
    consumer.multiply(sums, addresses, at);
    consumer.send(sums);
    const Fragment multipliers = epilogue.multipliers(loaded);
    sync_strip();

    // Eight lanes finish one token of the strip.
#pragma unroll 1
    for (int first = consumer.rank * 4; first < members.count; first += STRIP_WARPS * 4) {
      const int token = first + lane_id() / STRIP_FRAGMENTS, row = __shfl_sync(ALL_LANES, members.row, token);
      if (token >= members.count || !epilogue.exists(fragment)) continue;
      const auto pair = [&](int row) {
        return reinterpret_cast<const float2&>(shared.inbox[0][consumer.strip][token][Config::place_of(row)]);
      };
      const float2 upper = pair(own), lower = pair(TILE_ROWS + own);
      const Fragment total = {upper.x, upper.y, lower.x, lower.y};
      epilogue.store(row, fragment, epilogue.scaled(total, multipliers));
    }
    sync_strip();
  });
}

}  // namespace metrale::moe
