// The residual add, the SwiGLU gate and the embedding lookup.
//
// Shapes: y[rows][columns] of Traits::Element. Columns and runs are counted in vectors of Traits::VECTOR values.
// Grid: a thread for each vector of y. No barriers.
#pragma once
#include "decode/elementwise.cuh"
#include "ptx/pdl.cuh"

namespace metrale::decode {

template <class Traits> struct alignas(Traits::VECTOR * sizeof(typename Traits::Element)) Values {
  typename Traits::Element at[Traits::VECTOR];

  template <class ValueAt> static DEVICE Values of(ValueAt value_at) {
    Values values;
#pragma unroll
    for (int i = 0; i < Traits::VECTOR; ++i) values.at[i] = value_at(i);
    return values;
  }
};

template <class Traits> struct ElementwiseOutput {
  Values<Traits>* y;
  u32 vectors;

  template <class VectorAt> DEVICE void fill(VectorAt vector_at) const {
    pdl_launch_dependents();
    pdl_wait();
    if (const u32 index = thread_in_grid(); index < vectors) y[index] = vector_at(index);
  }
};

template <class Traits> struct AddParams {
  ElementwiseOutput<Traits> output;
  const Values<Traits> *x, *residual;
  float factor;
};

template <class Traits> __global__ void residual_add(const AddParams<Traits> params) {
  params.output.fill([&](u32 index) {
    const Values<Traits> x = params.x[index], residual = params.residual[index];
    return Values<Traits>::of([&](int i) { return add_residual(x.at[i], params.factor, residual.at[i]); });
  });
}

template <class Traits> struct GateParams {
  ElementwiseOutput<Traits> output;
  const Values<Traits>* x;  // `run` gates, then their ups, and so on
  u32 run;
};

template <class Traits> __global__ void swiglu_gate(const GateParams<Traits> params) {
  params.output.fill([&](u32 index) {
    const u32 gate = index + index / params.run * params.run;
    const Values<Traits> gates = params.x[gate], ups = params.x[gate + params.run];
    return Values<Traits>::of([&](int i) { return swiglu(gates.at[i], ups.at[i]); });
  });
}

template <class Traits> struct EmbedParams {
  ElementwiseOutput<Traits> output;
  const Values<Traits>* table;  // [vocabulary][columns]
  const int* ids;               // [rows]
  u32 columns, vocabulary;
  float factor;
};

template <class Traits> __global__ void embed_tokens(const EmbedParams<Traits> params) {
  using Element = typename Traits::Element;
  params.output.fill([&](u32 index) {
    const int id = params.ids[index / params.columns];
    if (id < 0) return Values<Traits>{};  // padding
    if (id >= params.vocabulary) return Values<Traits>::of([](int) { return Element{0x7FFF}; });  // NaN
    const Values<Traits> row = params.table[i64(id) * params.columns + index % params.columns];
    return Values<Traits>::of([&](int i) { return round_to<Element>(to_float(row.at[i]) * params.factor); });
  });
}

}  // namespace metrale::decode
