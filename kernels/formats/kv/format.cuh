// The interface of a KV format. A new format is a file in this folder, included below, and a subclass of
// the Format in reference/kv/formats.py, which is its twin and gives the kernels their Traits::Format.
//
// A format F is a type with these members:
//   Element, WIDTH        the type of the tokens and queries that it is given; the head size after padding
//   BOX_TOKENS            the tokens that one load takes; they divide a block
//   IS_ROTATED            whether its weighted sums must be rotated back (turboquant/rotation.cuh)
//   HAS_RING              whether it keeps exact tokens in slots (kv/ring.cuh), which ExactReader reads
//   stored(range)         those of a query's positions that are in its blocks, as its tiles count them
//   BLOCKS_PER_SM         that its Encoder must leave registers for; 0 for any number
//   Encoder::append       a block's part in writing a sequence's new tokens (kv/append.cu)
//   Decoder::dequantize   a block's part in decoding one (kv/dequantize.cu)
//   Reader                what decode attention needs: see reader.cuh
//   Expander              what prefill attention needs, if the format has it: see expander.cuh
// An Encoder, a Decoder and a Reader have a struct Shared: tables in shared memory, which their block fills first.
#pragma once
#include "formats/kv/codes.cuh"
#include "formats/kv/exact.cuh"
#include "formats/kv/fp8.cuh"
#include "formats/kv/plain.cuh"
#include "formats/kv/qjl.cuh"
