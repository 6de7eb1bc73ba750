// A thread block cluster's barrier and distributed shared memory (sm_90).
#pragma once
#include "ptx/barrier.cuh"

namespace metrale {

#if HOPPER
// The two halves of a barrier across all threads of the cluster. It orders no other memory.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE u32 map_shared_rank(const void* local, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

// `barrier` comes from map_shared_rank.
DEVICE void cluster_mbarrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{.reg .pred go; setp.ne.u32 go, %0, 0; @go mbarrier.arrive.shared::cluster.b64 _, [%1];}"
               ::"r"(u32(condition)), "r"(barrier) : "memory");
}

// Stores into block `rank`'s copy of `slot`, and counts the bytes on its copy of `full`.
DEVICE void st_async_to_rank(int rank, float2* slot, float2 value, Mbarrier& full) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               ::"r"(map_shared_rank(slot, rank)), "f"(value.x), "f"(value.y), "r"(map_shared_rank(&full, rank))
               : "memory");
}
DEVICE void st_async_to_rank(int rank, float4* slot, float4 value, Mbarrier& full) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(map_shared_rank(slot, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                 "r"(map_shared_rank(&full, rank)) : "memory");
}
#endif

}  // namespace metrale
