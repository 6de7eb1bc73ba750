// The interface of a KV format. A new format is a file in this folder, included below, and a subclass of
// the Format in reference/kv/formats.py, which is its twin and gives the kernels their Traits::Format.
//
// A format F is a type with these members:
//   Element, WIDTH                   the type of the tokens and queries that it is given; the head size after padding
//   SLICES, RUN                      how a quad of lanes holds a row (kv/rows.cuh)
//   HAS_RING                         whether it keeps an exact prefix and ring beside quantisation groups (kv/view.cuh)
//   BLOCKS_PER_SM                    that its Encoder must leave registers for; 0 for any number
//   Encoder::append                  a block's part in an append (kv/append.cu)
//   Decoder::dequantize              a block's part in making dense rows (kv/dequantize.cu), for prefill attention too
//   Reader<Config>                   a warp's access to the stored bytes, for decode attention
// Each of the last three has a struct Shared, its block's shared memory, which is given fill(view) before pdl_wait.
//
// A Reader is made from a work item, that memory and a worker (attention/decode). It has steps of TILES tiles of 16
// tokens, takes weights of the type Operand, prefetches PREFETCHED steps ahead, and LOADS_AHEAD the next keys or not:
//   NEEDS_LENGTH                     whether its loads need the true length, and cannot start from a guess at it
//   is_visible, unmasked             which of its tokens a query takes, under attention/mask.cuh; the steps that all do
//   prefetch_start, prefetch         bring a work item's start, or a step, into the L2 cache
//   prepare_query, prepare, start    a warp's share of the worker's preparations, and its use of them
//   load_keys, load_values           bring a step into registers
//   score                            multiplies the queries by the loaded keys
//   zero_non_finite                  zeroes the values that are not finite, and says which they were
//   value_scale, value_operand       the factors of the weighted sum
//   store_sums, store_partial        put a lane's sums in a row; turn such a row into a partial's, in the values' basis
#pragma once
#include "formats/kv/codes.cuh"
#include "formats/kv/plain.cuh"
#include "formats/kv/qjl.cuh"
