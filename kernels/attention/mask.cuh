// Which tokens a query sees, and what becomes of its scores. reference/attention/mask.py is the twin.
//
// The kernels rely on two things: a query sees one range of positions, and neither end of a later query's is earlier.
#pragma once
#include "common/exponential.cuh"
#include "kv/view.cuh"

namespace metrale::attention {

using kv::Range;

struct Mask {
  int is_causal;  // if not, every query is at the request's last token
  int window;     // the most tokens that a query sees, with its own

  // The end is also the length at which the query finds the cache, which decides the tokens that are still exact.
  DEVICE Range visible_to(const kv::Request& request, int query) const {
    const int end = is_causal ? request.before() + query + 1 : request.length;
    return {max(end - window, 0), end};
  }
};

// cap * tanh(score / cap). Scores, and `limit`, are in units of log 2.
struct SoftCap {
  float limit, inverse;  // zeros for none

  DEVICE float operator()(float score) const {
    const float x = score * inverse, square = x * x;
    const float far = fmaf(reciprocal(1.f + ex2(x * (2 * LOG2_E))), -2.f * limit, limit);
    return square < 0x1p-6f ? score * fmaf(fmaf(square, 2.f / 15, -1.f / 3), square, 1.f) : far;
  }
};

}  // namespace metrale::attention
