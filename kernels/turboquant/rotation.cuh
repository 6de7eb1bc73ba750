// The random rotation, unnormalised: signs, a Hadamard transform within each group, and a mix across the groups.
// The mix is a Hadamard transform too if it can be, and otherwise Hartley's, whose coefficients HARTLEY lists.
#pragma once
#include "common/warp.cuh"
#include "turboquant/rows.cuh"

// The sign bits of 16-bit floats, for each rotation and dimension.
struct alignas(16) Signs {
  u16 bits[1 + QJL][WIDTH];

  DEVICE void fill(const Cache& cache) {
    for (int i = threadIdx.x; i < (1 + QJL) * WIDTH; i += blockDim.x)
      bits[i / WIDTH][i % WIDTH] = cache.negates(i / WIDTH, i % WIDTH) << 15;
  }
};

template <int COUNT> DEVICE void mix_groups(float (&values)[GROUPS][COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (GROUPS & GROUPS - 1) {
      constexpr float COEFFICIENTS[] = {HARTLEY};
      float mixed[GROUPS] = {};
#pragma unroll
      for (int to = 0; to < GROUPS; ++to)
#pragma unroll
        for (int from = 0; from < GROUPS; ++from)
          mixed[to] = fmaf(COEFFICIENTS[to * from % GROUPS], values[from][i], mixed[to]);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) values[group][i] = mixed[group];
    } else {
#pragma unroll
      for (int bit = 1; bit < GROUPS; bit *= 2)
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          if (group & bit) continue;
          const float a = values[group][i], b = values[group + bit][i];
          values[group][i] = a + b, values[group + bit][i] = a - b;
        }
    }
  }
}

// Rotates 16 rows, of which this lane gives g and g + 8. Each group comes out in the order of an A operand, as
// [row, dimension] or, if TRANSPOSED, as [dimension, row].
template <class Type, bool TRANSPOSED>
DEVICE void rotate(float (&rotated)[GROUPS][8], const Row (&rows)[2], const Row& signs) {
  auto entry = [](int k) { return __popc(lane_g() & k) % 2 ? -1.f : 1.f; };
  const u32 plus = round_to_pair<Type>(entry(2 * lane_t()), entry(2 * lane_t() + 1)), minus = plus ^ 0x80008000;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const u32 low = plus ^ signs.low(group);
    const u32 matrix[4] = {low, low, plus ^ signs.high(group), minus ^ signs.high(group)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      if constexpr (TRANSPOSED) mma<Type>(sums, matrix, rows[half].low(group), rows[half].high(group));
      else multiply<Type>(sums, rows, group, matrix[half], matrix[half + 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rotated[group][4 * half + i] = sums[i];
    }
  }
  mix_groups(rotated);
}

// One row in float32, of which the lanes k and k + 16 both hold element k of each group.
struct WarpRow {
  float at[GROUPS][1];

  static DEVICE int k() { return lane_id() % 16; }
  // In the region format, the rotation's groups are runs of neighbouring dimensions.
  static DEVICE int dimension(int group) { return QJL ? 16 * group + k() : dimension_of(group, k()); }

  // The rotation without its signs, which is its own transpose. Each element goes to one lane's emit(group, value).
  template <class Emit> DEVICE void transform(Emit emit) {
    const int odd = lane_id() / 16;
    mix_groups(at);
#pragma unroll
    for (int even = 0; even < GROUPS; even += 2) {
      const float value = hadamard_across<16>(odd ? at[min(even + 1, GROUPS - 1)][0] : at[even][0]);
      if (even + odd < GROUPS) emit(even + odd, value);
    }
  }

  // Calls emit(dimension, value).
  template <class Emit> DEVICE void rotate_back(const Signs& signs, Emit emit) {
    transform([&](int group, float value) {
      emit(dimension(group), __uint_as_float(__float_as_uint(value) ^ signs.bits[0][dimension(group)] << 16));
    });
  }
};

// A warp rotates and scales a query, for compressed keys.
template <class Type>
DEVICE void rotate_query(BF16* rotated, const Type* query, const u16 (&signs)[WIDTH], float factor) {
  WarpRow row;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group)
    row.at[group][0] = to_float(Type{u16(query[row.dimension(group)].bits ^ signs[row.dimension(group)])});
  row.transform([&](int group, float value) { rotated[row.dimension(group)] = round_to<BF16>(value * factor); });
}
