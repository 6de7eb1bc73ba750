// The warp-level tensor-core step, sum[16, 8] += a[16, 16] * b[8, 16]^T.
//
// Lane 4g + t holds, as pairs of neighbouring k:
//   a[0]: row g,  k = 2t     a[1]: row g + 8, k = 2t     b0: column g, k = 2t
//   a[2]: row g,  k = 2t + 8 a[3]: row g + 8, k = 2t + 8 b1: column g, k = 2t + 8
// and the sums (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
#pragma once
#include "common/types.cuh"

namespace metrale {

constexpr int MMA_ROWS = 16, MMA_COLUMNS = 8, MMA_DEPTH = 16;

template <class Half> DEVICE void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                     \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<Half, BF16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Loads four 8x8 matrices from shared memory. Lane 8i + r gives the address of row r of matrix i.
DEVICE void ldmatrix_x4(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address) : "memory");
}

// The same, with each matrix transposed.
DEVICE void ldmatrix_x4_trans(u32 (&matrices)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address) : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which lane 4g + t holds row g, columns 2t and 2t + 1.
DEVICE u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE int lane_g() { return lane_id() / 4; }
DEVICE int lane_t() { return lane_id() % 4; }

}  // namespace metrale
