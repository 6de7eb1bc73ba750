// What a decoder does with a product's rounded results, in a kernel of its own or in the product's epilogue.
#pragma once
#include "common/exponential.cuh"

namespace metrale::decode {

template <class Half> DEVICE Half add_residual(Half value, float factor, Half residual) {
  return round_to<Half>(to_float(value) * factor + to_float(residual));
}

template <class Half> DEVICE Half swiglu(Half gate, Half up) {
  return round_to<Half>(to_float(gate) * sigmoid(to_float(gate)) * to_float(up));
}

}  // namespace metrale::decode
