// TurboQuant's random rotation, unnormalised: signs, a Hadamard transform within each slice of 16 dimensions, and a mix
// across the slices. The mix is a Hadamard transform too if it can be, and otherwise Hartley's.
//
// The KV format F lists those coefficients in HARTLEY, and its rotated_dimension(slice, k) says what a slice holds.
#pragma once
#include "common/warp.cuh"
#include "kv/rows.cuh"

namespace metrale::turboquant {

// The sign bits of 16-bit floats, for each of the format's ROTATIONS and each dimension.
template <class F> struct alignas(16) Signs {
  u16 bits[F::ROTATIONS][F::WIDTH];

  DEVICE void fill(const u32 (&packed)[2][8]) {
    for (int i = threadIdx.x; i < F::ROTATIONS * F::WIDTH; i += blockDim.x) {
      const int rotation = i / F::WIDTH, index = i % F::WIDTH;
      bits[rotation][index] = bool(packed[rotation][index / 32] >> index % 32 & 1) << 15;
    }
  }
};

template <class F, int SLICES, int COUNT> DEVICE void mix_slices(float (&values)[SLICES][COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (SLICES & SLICES - 1) {
      float mixed[SLICES] = {};
#pragma unroll
      for (int to = 0; to < SLICES; ++to)
#pragma unroll
        for (int from = 0; from < SLICES; ++from)
          mixed[to] = fmaf(F::HARTLEY[to * from % SLICES], values[from][i], mixed[to]);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) values[slice][i] = mixed[slice];
    } else {
#pragma unroll
      for (int bit = 1; bit < SLICES; bit *= 2)
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
          if (slice & bit) continue;
          const float a = values[slice][i], b = values[slice + bit][i];
          values[slice][i] = a + b, values[slice + bit][i] = a - b;
        }
    }
  }
}

// Rotates 16 rows, of which this lane gives g and g + 8. The tensor core does the first four stages, so each slice
// comes out in the order of an A operand: [row, dimension] or, if TRANSPOSED, [dimension, row].
template <class Type, bool TRANSPOSED, class F>
DEVICE void rotate(float (&rotated)[F::SLICES][8], const kv::Row<F> (&rows)[2], const kv::Row<F>& signs) {
  auto entry = [](int k) { return __popc(lane_g() & k) % 2 ? -1.f : 1.f; };
  const u32 plus = round_to_pair<Type>(entry(2 * lane_t()), entry(2 * lane_t() + 1)), minus = plus ^ 0x80008000;
#pragma unroll
  for (int slice = 0; slice < F::SLICES; ++slice) {
    const u32 low = plus ^ signs.low(slice);
    const u32 matrix[4] = {low, low, plus ^ signs.high(slice), minus ^ signs.high(slice)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      if constexpr (TRANSPOSED) mma<Type>(sums, matrix, rows[half].low(slice), rows[half].high(slice));
      else kv::multiply<Type>(sums, rows, slice, matrix[half], matrix[half + 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rotated[slice][4 * half + i] = sums[i];
    }
  }
  mix_slices<F>(rotated);
}

// The rotation of one row without its signs, which is its own transpose. Each element goes to one lane's
// emit(dimension, value).
template <class F, class Emit> DEVICE void transform(kv::WarpRow<F>& row, Emit emit) {
  const int odd = lane_id() / 16;
  mix_slices<F>(row.at);
#pragma unroll
  for (int even = 0; even < F::SLICES; even += 2) {
    const float value = hadamard_across<16>(odd ? row.at[min(even + 1, F::SLICES - 1)][0] : row.at[even][0]);
    if (even + odd < F::SLICES) emit(F::rotated_dimension(even + odd, row.k()), value);
  }
}

template <class F> DEVICE void rotate_back(float* destination, kv::WarpRow<F>& row, const Signs<F>& signs) {
  transform(row, [&](int dimension, float value) {
    destination[dimension] = __uint_as_float(__float_as_uint(value) ^ signs.bits[0][dimension] << 16);
  });
}

// A warp rotates and scales a query.
template <class F, class Type>
DEVICE void rotate_query(BF16* rotated, const Type* query, const u16 (&signs)[F::WIDTH], float factor) {
  kv::WarpRow<F> row;
#pragma unroll
  for (int slice = 0; slice < F::SLICES; ++slice) {
    const int dimension = F::rotated_dimension(slice, row.k());
    row.at[slice][0] = to_float(Type{u16(query[dimension].bits ^ signs[dimension])});
  }
  transform(row, [&](int dimension, float value) { rotated[dimension] = round_to<BF16>(value * factor); });
}

}  // namespace metrale::turboquant
