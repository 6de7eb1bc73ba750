// The stages that work on each value of their result, y[rows][columns], apart. A thread takes a piece of PIECE values.
#include "common/pipeline.cuh"
#include "gemm/endings.cuh"

struct alignas(PIECE * sizeof(ELEMENT)) Piece { ELEMENT at[PIECE]; };

// Below, columns and runs are counted in pieces.
template <class PieceAt> DEVICE void fill(Piece* y, u32 pieces, PieceAt piece_at) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (const u32 index = thread_in_grid(); index < pieces) y[index] = piece_at(index);
}

template <class ValueAt> DEVICE Piece piece_of(ValueAt value_at) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < PIECE; ++i) piece.at[i] = value_at(i);
  return piece;
}

extern "C" __global__ void add(Piece* y, u32 pieces, const Piece* x, const Piece* residual, float factor) {
  fill(y, pieces, [&](u32 index) {
    const Piece values = x[index], residuals = residual[index];
    return piece_of([&](int i) { return added(values.at[i], factor, residuals.at[i]); });
  });
}

// x has `run` gates, then their ups, and so on.
extern "C" __global__ void gate(Piece* y, u32 pieces, const Piece* x, u32 run) {
  fill(y, pieces, [&](u32 index) {
    const Piece gates = x[index + index / run * run], ups = x[index + index / run * run + run];
    return piece_of([&](int i) { return gated(gates.at[i], ups.at[i]); });
  });
}

extern "C" __global__ void
    embed(Piece* y, u32 pieces, const Piece* table, const int* ids, u32 columns, u32 vocabulary, float factor) {
  fill(y, pieces, [&](u32 index) {
    const int id = ids[index / columns];
    if (id < 0) return Piece{};  // padding
    if (id >= vocabulary) return piece_of([](int) { return ELEMENT{0x7FFF}; });  // NaN
    const Piece values = table[i64(id) * columns + index % columns];
    return piece_of([&](int i) { return round_to<ELEMENT>(to_float(values.at[i]) * factor); });
  });
}
