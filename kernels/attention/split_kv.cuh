// Split-KV: how a request's tokens are shared out. reference/attention/plans.py has the reasons, and is the twin.
#pragma once
#include "kv/view.cuh"
#include "ptx/pdl.cuh"

namespace metrale::attention {

// The splits take the steps in turn. A step is a quantisation group if STEPS_ARE_GROUPS, and otherwise STEP_TOKENS. One
// wave of splits fills the GPU. A long request takes further waves, but only if its capacity says that it HAS_WAVES.
template <class Splits> struct SplitPlan {
  int wave_splits, wave_steps, waves;

  static DEVICE int steps_at(int length) {
    return Splits::STEPS_ARE_GROUPS ? kv::groups_at(length) : ceil_div(length, Splits::STEP_TOKENS);
  }

  DEVICE int splits_at(int length) const {
    const u32 steps = steps_at(length);
    if (!Splits::HAS_WAVES || steps <= wave_steps) return wave_splits;
    return min(ceil_div(steps, wave_steps), waves) * wave_splits;
  }

  DEVICE int busy_splits_at(int length) const { return min(splits_at(length), steps_at(length)); }
};

// In this order, because merge_splits reads the lengths before its own wait.
DEVICE void pdl_wait_then_launch_merge() {
  pdl_wait();
  pdl_launch_dependents();
}

}  // namespace metrale::attention
