// What a decoder does next with a product's rounded results. The few-rows GEMM can do it before it stores them.
#pragma once
#include "common/exponential.cuh"

enum Ending { AS_IT_IS, ADDED, GATED, APPENDED };

template <class Half> DEVICE Half added(Half value, float factor, Half residual) {
  return round_to<Half>(to_float(value) * factor + to_float(residual));
}

template <class Half> DEVICE Half gated(Half gate, Half up) {
  return round_to<Half>(to_float(gate) * sigmoid(to_float(gate)) * to_float(up));
}
