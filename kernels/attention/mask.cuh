// Which tokens a query sees. The decode, prefill and merge kernels all ask here, and reference/attention/mask.py is the
// twin. A new mask is a field of Mask (and of PackedMask in metrale/attention/inputs.py) and a rule in `visible_to`.
//
// The kernels rely on what holds for every mask so far: a query sees all tokens before its `end`, and a later query
// sees no fewer. A mask that hides earlier tokens, such as a sliding window, must also change these:
//   Visible::before and shifted    which keep only the end
//   a Reader's is_visible          which may test a whole quantisation group, and not each token (formats/kv/codes.cuh)
//   a Reader's unmasked            the steps in which nothing is tested
//   prefill/work.cuh               the same for tiles, as `unmasked` and `is_masked`, and its shift for the ring
//   prefill/producer.cuh           which hides values that are not finite only in masked tiles
#pragma once
#include "kv/lengths.cuh"

namespace metrale::attention {

struct Visible {
  int end;  // also the length at which the query finds the cache, which decides the tokens that are still exact

  DEVICE bool contains(int position) const { return position < end; }
  DEVICE Visible before(int limit) const { return {min(end, limit)}; }
  DEVICE Visible shifted(int distance) const { return {end + distance}; }
};

// If causal, a request's queries are the tokens of its latest append, and each sees those up to its own. Otherwise all
// of the batch's queries see all tokens.
struct Mask {
  int is_causal;

  DEVICE int queries_of(kv::Span span, int most) const { return is_causal ? span.length - span.before : most; }
  DEVICE int first_new(kv::Span span) const { return is_causal ? span.before : span.length; }
  DEVICE Visible visible_to(kv::Span span, u32 query) const {
    return {is_causal ? int(span.before + query + 1) : span.length};
  }
};

}  // namespace metrale::attention
