// The down projection of a token together with its weighted sum, which saves a launch where that
// is a tenth of the time. A cluster takes one strip of y and runs through the token's experts; its
// blocks take the slots in turn. The arithmetic is that of few_rows.cu followed by weighted_sum.
// The kernel before must have waited for the routing.
#include "gemm/few_rows/consumers.cuh"
#include "gemm/few_rows/producers.cuh"
#include "moe/quads.cuh"
#include "moe/routing.cuh"

constexpr int SPLITS = PLAN_SPLITS, OWN_SLOTS = ceil_div(PLAN_TOP_K, SPLITS);
static_assert(OWN_SLOTS <= PLAN_WAYS, "each slot needs a warp to finish it");

struct Results {
  Quad parts[OWN_SLOTS][PLAN_WAYS][STRIP_QUADS];
  Quad of_slot[PLAN_TOP_K][STRIP_QUADS];  // in the cluster's first block
};

using L = Layout<ELEMENT, WEIGHTS, 1, 1, PLAN_WAYS, 1, SHARED_BYTES - int(sizeof(Results))>;
using Output = QuadOutput<ELEMENT, ROUNDED, false>;

extern "C" __global__ void __launch_bounds__(L::THREADS, 1 + HOPPER)
    down_and_sum(const __grid_constant__ Sources from, const __grid_constant__ ExpertIds ids, const float* weights,
                 const __grid_constant__ Output output) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& memory = *reinterpret_cast<L::Memory*>(shared_bytes);
  auto& results = *reinterpret_cast<Results*>(shared_bytes + sizeof(L::Memory));
  const int split = blockIdx.x % SPLITS, strip = blockIdx.x / SPLITS, first_slot = blockIdx.y * PLAN_TOP_K;
  const int warp = warp_id(), quad = strip * STRIP_QUADS + lane_id() % STRIP_QUADS;

  // Lane i looks at slot i.
  const int own_expert = lane_id() < PLAN_TOP_K ? ids.expert_of(first_slot + lane_id()) : -1;
  const float own_weight = lane_id() < PLAN_TOP_K ? weights[first_slot + lane_id()] : 0;
#if HOPPER
  if (warp == L::CONSUMERS && is_elected()) prefetch(from.weight_map);
  if (warp == L::CONSUMERS + 1 && is_elected()) memory.sums_landed.init(1);
#endif
  constexpr int ARRIVALS = Producer<L>::COPY_ARRIVALS + Producer<L>::GATHER_ARRIVALS;
  memory.ring.init(L::STAGES, L::THREADS, ARRIVALS, L::CONSUMERS * Consumer<L>::ARRIVALS);
  publish_barriers();
#if HOPPER
  if (SPLITS > 1) arrive_in_cluster();
#endif
  __syncthreads();
  const u32 used_slots = __ballot_sync(ALL_LANES, own_expert >= 0);

  const auto for_each_slot = [&](auto use) {
#pragma unroll 1
    for (int slot = split; slot < PLAN_TOP_K; slot += SPLITS)
      if (used_slots >> slot & 1) use(slot, __shfl_sync(ALL_LANES, own_expert, slot));
  };
  const Work work = {0, 0, 1, 0, 1, 0, int(ceil_div(u32(from.columns), L::WAYS * CHUNK)), true};
  Producer<L> producer = {from, memory, work};
  if (warp == L::CONSUMERS) {
    int copied = 0;
    for_each_slot([&](int, int expert) {
      producer.work.first_strip = expert * output.expert_strips + strip;
      producer.for_each_stage([&](L::Stage& stage, Barrier& filled, int number) {
        producer.hold_back(copied++);
        producer.copy_weight_stage(stage, filled, number);
      });
    });
  }
  if (warp == L::CONSUMERS + 1) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    for_each_slot([&](int slot, int) { producer.gather_x(first_slot + slot, false); });
  }
#if HOPPER
  if (SPLITS > 1) wait_for_cluster();
#endif
  if (warp >= L::CONSUMERS) return wait_for_own_copies();

  const Consumer<L> consumer = {work, memory, 0, warp};
  const auto addresses = consumer.addresses();
  const int finished_slot = warp * SPLITS + split;
  const int finished_expert = __shfl_sync(ALL_LANES, own_expert, min(finished_slot, WARP - 1));
  wait_for_earlier_kernels();
  const Output::Loaded loaded = output.load(max(finished_expert, 0), quad);
  RingPosition at;
  for_each_slot([&](int slot, int) {
    Consumer<L>::Sums sums = {};
    consumer.multiply(sums, addresses, at);
    if (lane_id() % 4 == 0)
      results.parts[slot / SPLITS][warp][lane_id() / 4] = {sums[0][0][0], sums[0][0][2], sums[1][0][0], sums[1][0][2]};
  });
  const Quad multipliers = output.multipliers(loaded, L::Weights::SHRINK);
  sync_threads(1, L::CONSUMERS * WARP);

  if (finished_expert >= 0 && lane_id() < STRIP_QUADS) {
    const Quad result = Output::scaled(add_quads<L::WAYS>(&results.parts[warp][0][lane_id()], STRIP_QUADS), multipliers);
    Quad* place = &results.of_slot[finished_slot][lane_id()];
    if constexpr (SPLITS == 1) *place = result;
#if HOPPER
    else send_to_block(0, reinterpret_cast<float4*>(place), reinterpret_cast<const float4&>(result), memory.sums_landed);
#endif
  }
  if (SPLITS == 1) sync_threads(1, L::CONSUMERS * WARP);
  if (split || warp) return;
#if HOPPER
  if (SPLITS > 1) {
    if (is_elected()) memory.sums_landed.arrive_expecting(__popc(used_slots) * sizeof(results.of_slot[0]));
    memory.sums_landed.wait(0);
  }
#endif

  Quad total = {};
#pragma unroll
  for (int slot = 0; slot < PLAN_TOP_K; slot++) {
    const float weight = __shfl_sync(ALL_LANES, own_weight, slot);
    if (used_slots >> slot & 1) add_weighted(total, weight, results.of_slot[slot][lane_id() % STRIP_QUADS]);
  }
  if (lane_id() < STRIP_QUADS && output.exists(quad)) output.store(blockIdx.y, quad, total);
}
