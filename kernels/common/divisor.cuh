// Divides numbers below 2^31 in two instructions, where the compiler's thirty would delay a kernel's first loads.
#pragma once
#include "common/types.cuh"

namespace metrale {

struct FastDivisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 number) const { return u64(number) * multiplier >> shift; }
  DEVICE u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

}  // namespace metrale
