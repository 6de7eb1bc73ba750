// Chooses each token's experts. Among equal scores the lower index wins; a NaN score counts as minus infinity.
//
// Shapes: logits [tokens][experts] of Traits::Element; expert_ids and weights [tokens][top_k].
// Grid: a block of one warp for each token, with three words of shared memory for each expert. No barriers.
#pragma once
#include "common/exponential.cuh"
#include "ptx/pdl.cuh"

namespace metrale::moe {

enum Scoring : int { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct Router {
  const float* bias;  // may be null
  int experts, top_k, groups, kept_groups, normalizes;
  Scoring scoring;
  float scale;
};

// Unsigned integers in the order of the scores. Zero is below them all, and marks what is out.
DEVICE u32 rank_of(float score) {
  const u32 bits = __float_as_uint(fmaxf(score, -__uint_as_float(INFINITY_BITS)) + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Finds the best of `count` ranks, and takes it out.
DEVICE int take_best(u32* ranks, int count) {
  u32 best = 0, place = 0;
  for (int i = lane_id(); i < count; i += WARP)
    if (ranks[i] > best) best = ranks[i], place = i;
  place = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? place : ~0u);
  if (place % WARP == lane_id()) ranks[place] = 0;
  return place;
}

template <class Element> DEVICE void score(float* scores, const Element* logits, const Router& router) {
  float top = -__uint_as_float(INFINITY_BITS), sum = 0;
  for (int i = lane_id(); i < router.experts; i += WARP) top = fmaxf(top, scores[i] = to_float(logits[i]));
  for (int distance = WARP / 2; distance; distance /= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
  for (int i = lane_id(); i < router.experts; i += WARP) {
    if (router.scoring == SOFTMAX) sum += scores[i] = exp_of(scores[i] - top);
    else scores[i] = router.scoring == SIGMOID ? sigmoid(scores[i]) : sqrtf(softplus(scores[i]));
  }
  if (router.scoring != SOFTMAX) return;
  for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  for (int i = lane_id(); i < router.experts; i += WARP) scores[i] /= sum;
}

// A group counts as the sum of its two best.
template <class Biased> DEVICE void keep_best_groups(u32* group_ranks, const Router& router, Biased biased) {
  const int size = router.experts / router.groups;
  for (int group = lane_id(); group < router.groups; group += WARP) {
    float first = -__uint_as_float(INFINITY_BITS), second = first;
    for (int i = group * size; i < (group + 1) * size; i++) {
      const float value = fmaxf(biased(i), -__uint_as_float(INFINITY_BITS));
      second = fmaxf(second, fminf(first, value));
      first = fmaxf(first, value);
    }
    group_ranks[group] = rank_of(size > 1 ? first + second : first);
  }
  for (int kept = 0; kept < router.kept_groups; kept++) take_best(group_ranks, router.groups);
}

template <class Element> struct RouteParams {
  const Element* logits;
  int* expert_ids;
  float* weights;
  Router router;
};

template <class Traits> __global__ void route_tokens(const RouteParams<typename Traits::Element> params) {
  extern __shared__ float scores[];
  const Router router = params.router;
  u32* ranks = reinterpret_cast<u32*>(scores + router.experts);
  u32* group_ranks = ranks + router.experts;
  int* expert_ids = params.expert_ids + i64(blockIdx.x) * router.top_k;
  float* weights = params.weights + i64(blockIdx.x) * router.top_k;
  pdl_launch_dependents();
  pdl_wait();

  score(scores, params.logits + i64(blockIdx.x) * router.experts, router);
  __syncwarp();
  const auto biased = [&](int i) { return router.bias ? scores[i] + router.bias[i] : scores[i]; };
  const bool has_groups = router.kept_groups < router.groups;
  if (has_groups) keep_best_groups(group_ranks, router, biased);
  __syncwarp();
  for (int i = lane_id(); i < router.experts; i += WARP)
    ranks[i] = has_groups && group_ranks[i / (router.experts / router.groups)] ? 0 : rank_of(biased(i));

  // Lane i keeps choices i and i + 32.
  int chosen[2] = {};
  float sum = 0;
  for (int choice = 0; choice < router.top_k; choice++) {
    const int expert = take_best(ranks, router.experts);
    sum += scores[expert];
    if (choice == lane_id()) chosen[0] = expert;
    if (choice == lane_id() + WARP) chosen[1] = expert;
  }
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int choice = lane_id() + i * WARP;
    if (choice >= router.top_k) break;
    const float weight = router.normalizes ? scores[chosen[i]] / (sum + 1e-20f) : scores[chosen[i]];
    expert_ids[choice] = chosen[i];
    weights[choice] = weight * router.scale;
  }
}

}  // namespace metrale::moe
