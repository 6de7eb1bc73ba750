// The QJL format. A request's keys are three regions of words, [codes | signs | norms], and its values are
// [codes | norms]. Each region is [head][capacity][words].
#pragma once
#include "turboquant/cache.cuh"

constexpr int CODE_WORDS = WIDTH / 16, SIGN_WORDS = WIDTH / 32;

// One head's part of each region. A word of norms is two FP16 values: the token's, then its residual's.
struct Regions {
  u32 *codes, *signs, *norms;

  DEVICE Regions(const Cache& cache, Side side, int request, int head) {
    const int sign_words = side == KEYS ? SIGN_WORDS : 0;
    const i64 slots = i64(cache.heads) * cache.capacity, first = i64(head) * cache.capacity;
    // Spare words follow each request, so that attention can read whole steps.
    const i64 pitch = ceil_div(slots * (CODE_WORDS + sign_words + 1) + PAGE_TOKENS * CODE_WORDS, 4) * 4;
    u32* words = reinterpret_cast<u32*>(side == KEYS ? cache.sides[KEYS] : cache.sides[VALUES]) + request * pitch;
    codes = words + first * CODE_WORDS;
    signs = words + slots * CODE_WORDS + first * SIGN_WORDS;
    norms = words + slots * (CODE_WORDS + sign_words) + first;
  }
};

DEVICE float norm_in(u32 word) { return to_float(F16{u16(word)}); }
DEVICE float residual_norm_in(u32 word) { return to_float(F16{u16(word >> 16)}); }
