// Blocks of one cluster writing into each other's shared memory (sm_90).
#pragma once
#include "common/pipeline.cuh"

#if HOPPER
// The two halves of a barrier across all threads of the cluster. It orders no other memory.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE u32 address_in_block(const void* local, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

// `barrier` comes from address_in_block.
DEVICE void arrive_if(bool condition, u32 barrier) {
  asm volatile("{.reg .pred go; setp.ne.u32 go, %0, 0; @go mbarrier.arrive.shared::cluster.b64 _, [%1];}"
               ::"r"(u32(condition)), "r"(barrier) : "memory");
}

// Stores into block `rank`'s copy of `slot`, and counts 16 bytes on its copy of `landed`.
DEVICE void send_to_block(int rank, float4* slot, float4 value, Barrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address_in_block(slot, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                 "r"(address_in_block(&landed, rank)) : "memory");
}
#endif
