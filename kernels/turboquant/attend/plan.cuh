// How a request's tokens are split; reference/turboquant/plans.py has the reasons and the same arithmetic.
#pragma once
#include "turboquant/cache.cuh"

// The steps that the splits share, for a query that sees this many tokens.
DEVICE int steps_at(int length) { return STEPS_ARE_PAGES ? pages_at(length) : ceil_div(length, STEP_TOKENS); }

// In this order, because `finish` reads the lengths before its own wait.
DEVICE void wait_then_let_finish_start() {
  pdl_wait();
  pdl_launch_dependents();
}

// [request][token][head][WIDTH]. If causal, they belong to the tokens of the latest append.
struct Queries {
  const Half* rows;
  int requests, tokens, is_causal;
  float factor;  // from a product to a score in the units of the kernel's softmax

  DEVICE int tokens_of(Span span) const { return is_causal ? span.length - span.before : tokens; }
};

// The splits take the steps in turn. A long request takes further rounds, each of as many splits.
struct Plan {
  int round_splits, round_steps, rounds;

  DEVICE int splits(u32 steps) const {
    if (!HAS_ROUNDS || steps <= round_steps) return round_splits;
    return min(ceil_div(steps, round_steps), rounds) * round_splits;
  }

  DEVICE int busy_splits(int steps) const { return min(splits(steps), steps); }
};
