// A thread block cluster's barrier and distributed shared memory (sm_90).
#pragma once
#include "ptx/barrier.cuh"

namespace metrale {

#if HOPPER
// The two halves of a barrier across all threads of the cluster. It orders no other memory.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Like __syncthreads, for the whole cluster. Only what each block wrote to its own shared memory is sure to be seen.
DEVICE void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");  // waits for global memory too
#endif
  cluster_arrive();
  cluster_wait();
}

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

// Block `rank`'s copy of two or four floats.
template <class Floats> DEVICE Floats load_from_rank(const Floats& local, int rank) {
  Floats copy;
  float* const at = reinterpret_cast<float*>(&copy);
  const u32 remote = map_shared_rank(&local, rank);
  if constexpr (sizeof(Floats) == 8)
    asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];" : "=f"(at[0]), "=f"(at[1]) : "r"(remote));
  else
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(at[0]), "=f"(at[1]), "=f"(at[2]), "=f"(at[3]) : "r"(remote));
  return copy;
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
