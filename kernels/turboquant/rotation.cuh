// TurboQuant's random rotation, unnormalised: signs, a Hadamard transform within each slice of 16 dimensions, and a mix
// across the slices. The mix is a Hadamard transform too if it can be, and otherwise Hartley's.
//
// The KV format F lists those coefficients in HARTLEY, and its rotated_dimension(slice, k) says what a slice holds.
#pragma once
#include "common/warp.cuh"
#include "kv/rows.cuh"

namespace metrale::turboquant {

// A channel's sign, from a view's bits.
DEVICE float signed_by(const u32 (&sign_bits)[8], u32 channel, float value) {
  return __uint_as_float(__float_as_uint(value) ^ sign_bits[channel / 32] >> channel % 32 << 31);
}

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

// Rotates 16 rows, of which this lane gives g and g + 8, with a factor for each channel in place of its sign. The
// tensor core does the first four stages, so each slice comes out in the order of an A operand: [row, dimension] or, if
// TRANSPOSED, [dimension, row].
template <class Type, bool TRANSPOSED, class F>
DEVICE void rotate(float (&rotated)[F::SLICES][8], const kv::Row<F> (&rows)[2], const kv::Row<F>& factors) {
  auto entry = [](int k) { return __popc(lane_g() & k) % 2 ? -1.f : 1.f; };
  const u32 plus = round_to_pair<Type>(entry(2 * lane_t()), entry(2 * lane_t() + 1));
#pragma unroll
  for (int slice = 0; slice < F::SLICES; ++slice) {
    const u32 low = multiply_pairs<Type>(plus, factors.low(slice)),
              high = multiply_pairs<Type>(plus, factors.high(slice));
    const u32 matrix[4] = {low, low, high, high ^ 0x80008000};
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

// The same for 16 rows, whose slices are each in the order of an A operand.
template <class F> DEVICE void transform_rows(float (&rows)[F::SLICES][8]) {
  const auto butterfly = [](float& a, float& b) {
    const float sum = a + b;
    b = a - b, a = sum;
  };
  mix_slices<F>(rows);
#pragma unroll
  for (auto& slice : rows) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) butterfly(slice[i], slice[i + 1]);
#pragma unroll
    for (float& value : slice) value = hadamard_across<4>(value);
#pragma unroll
    for (int i = 0; i < 4; ++i) butterfly(slice[i], slice[i + 4]);
  }
}

// Rotates the tensor core's sums back. A slice's column k then holds its rotated_dimension.
template <class F, int EIGHTS> DEVICE void rotate_rows_back(float (&sums)[EIGHTS][4], const u32 (&sign_bits)[8]) {
  float rows[F::SLICES][8];
#pragma unroll
  for (int i = 0; i < 8 * F::SLICES; ++i) rows[i / 8][i % 8] = sums[i / 4][i % 4];
  transform_rows<F>(rows);
#pragma unroll
  for (int i = 0; i < 8 * F::SLICES; ++i) {
    const int dimension = F::rotated_dimension(i / 8, 2 * lane_t()) + i % 8 / 4 * 2 + i % 2;
    sums[i / 4][i % 4] = signed_by(sign_bits, dimension, rows[i / 8][i % 8]);
  }
}

// A warp rotates a row of shared memory back, in place.
template <class F> DEVICE void rotate_back(float* sums, const u32 (&sign_bits)[8]) {
  kv::WarpRow<F> row;
  __syncwarp();
#pragma unroll
  for (int slice = 0; slice < F::SLICES; ++slice) row.at[slice][0] = sums[slice * MMA_DEPTH + row.k()];
  __syncwarp();
  transform(row, [&](int dimension, float value) { sums[dimension] = signed_by(sign_bits, dimension, value); });
  __syncwarp();
}

// A warp rotates and scales the query whose channels are source(dimension), into target(dimension).
template <class F, class Source, class Target>
DEVICE void rotate_query(Source source, const u32 (&sign_bits)[8], float factor, Target target) {
  kv::WarpRow<F> row;
#pragma unroll
  for (int slice = 0; slice < F::SLICES; ++slice) {
    const int dimension = F::rotated_dimension(slice, row.k());
    row.at[slice][0] = signed_by(sign_bits, dimension, source(dimension));
  }
  transform(row, [&](int dimension, float value) { target(dimension) = round_to<BF16>(value * factor); });
}

}  // namespace metrale::turboquant
