// Blocks of one cluster reaching into each other's shared memory (sm_90).
#pragma once
#include "common/pipeline.cuh"

#if HOPPER
// The two halves of a barrier across all threads of the cluster. It orders no other memory.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Like __syncthreads, for the whole cluster. Only what each block wrote to its own shared memory is sure to be seen.
DEVICE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");  // waits for global memory too
#endif
  arrive_in_cluster();
  wait_for_cluster();
}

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

// Block `rank`'s copy of two or four floats.
template <class Floats> DEVICE Floats read_in_block(const Floats& local, int rank) {
  Floats copy;
  float* const at = reinterpret_cast<float*>(&copy);
  const u32 remote = address_in_block(&local, rank);
  if constexpr (sizeof(Floats) == 8)
    asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];" : "=f"(at[0]), "=f"(at[1]) : "r"(remote));
  else
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(at[0]), "=f"(at[1]), "=f"(at[2]), "=f"(at[3]) : "r"(remote));
  return copy;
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
