// Programmatic dependent launch (PDL): a kernel starts while the ones before it still run.
// The macro HOPPER is 1 where sm_90a's features may be used. Otherwise code needs only sm_80, and these do nothing.
#pragma once
#include "common/types.cuh"

namespace metrale {

// Returns when earlier kernels have ended. Until then a kernel must write no global memory, and trust none that
// they may write.
DEVICE void pdl_wait() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this, or ended.
DEVICE void pdl_launch_dependents() {
#if HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace metrale
