// The weight formats, and all that the GEMM's mainloops know of one. A format decodes a tile of 16 rows by 64 columns,
// in shared memory, into the A operands of four tensor-core steps. It is a type that has
//
//   a base class       its layout in global memory, from layouts.cuh
//   TILE_BYTES         of a tile in shared memory
//   SHRINK             how many times too small the decoded values are; the epilogue multiplies by it. It keeps them
//                      exact in each type of activations that the host's side `accepts`
//   Lane(tile)         this lane's addresses in the tile at that shared address, made once before the mainloop
//   load(lane, offset) starts on the tile that lies `offset` bytes later
//   decode(step, a)    gives that tile's A operand for a step (ptx/mma.cuh), with its block scales applied
//
// To add one, write its file and include it here. metrale/formats/weights/interface.py has the host's side.
#pragma once
#include "formats/weights/nvfp4.cuh"
#include "formats/weights/unquantized.cuh"
