// Hopper's asynchronous tensor-core step: a warpgroup adds a[64, 16] * b[COLUMNS, 16]^T to its sums.
// Each warp gives 16 rows of a from registers, and holds sums, laid out as for mma.sync (mma.cuh).
// b is read from shared memory. The arithmetic is that of mma.sync.
#pragma once
#include "ptx/tma.cuh"

namespace metrale {

constexpr int WARPGROUP_WARPS = 4, WARPGROUP_THREADS = WARPGROUP_WARPS * WARP;

// Describes swizzled rows of 128 bytes that start at a multiple of 1024. Add 2 for each step along k.
DEVICE u64 k_major_descriptor(u32 address) {
  constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
  return SWIZZLE_128_BYTES | EIGHT_ROWS_APART | (address & 0x3FFFF) / 16;
}

// The same bytes as an MN-major b: a row is one k, and each further 64 columns are in a chunk that starts
// `chunk_bytes` later. Add 128 for each step along k.
DEVICE u64 mn_major_descriptor(u32 address, u32 chunk_bytes) {
  return k_major_descriptor(address) | chunk_bytes / 16 << 16;
}

// A K-major b of 8x8 matrices, each in 128 bytes. The next along k, and the next along n, are so many bytes further.
DEVICE u64 unswizzled_descriptor(u32 address, u32 k_bytes, u32 n_bytes) {
  return u64(n_bytes / 16) << 32 | k_bytes / 16 << 16 | (address & 0x3FFFF) / 16;
}

// Only the low word changes, which spares the carry.
DEVICE u64 advanced(u64 descriptor, u32 steps) { return descriptor >> 32 << 32 | u32(descriptor) + steps; }

// 16-bit values in swizzled chunks.
template <int HEIGHT, int LENGTH> struct alignas(1024) SwizzledTile {
  static constexpr int CHUNKS = ceil_div(2 * LENGTH, CHUNK_BYTES);
  u8 chunks[CHUNKS][HEIGHT * CHUNK_BYTES];

  template <class Piece = Vector<u32, 4>> DEVICE Piece& piece(int row, int chunk, int number) {
    return *reinterpret_cast<Piece*>(chunks[chunk] + swizzled_offset(row, number));
  }
  // The address of a piece, so many further along the row. The two numbers must share no bit.
  static DEVICE u32 moved(u32 address, int pieces) {
    return (address ^ pieces % 8 * 16) + pieces / 8 * sizeof(chunks[0]);
  }
  DEVICE u64 step(int number) const {
    return advanced(k_major_descriptor(shared_address(this)), number / 4 * sizeof(chunks[0]) / 16 + number % 4 * 2);
  }
};

// wgmma sees what a thread has put in shared memory only after this.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Needed between writing a register and a wgmma that reads it.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

template <int KEPT> DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
}
template <int KEPT> DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(KEPT));
}

// Stores the transposes of two 8x8 matrices. Lane 8i + r gives the address of row r of result i.
DEVICE void stmatrix_x2_trans(u32 row_address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               ::"r"(row_address), "r"(first), "r"(second) : "memory");
}

// The reverse of ldmatrix_x4, or of ldmatrix_x4_trans.
template <bool TRANSPOSED> DEVICE void stmatrix_x4(u32 row_address, const u32 (&matrices)[4]) {
#define STORE(order)                                                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(row_address), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) : "memory")
  if constexpr (TRANSPOSED) STORE(".trans");
  else STORE("");
#undef STORE
}

// The experts use all up to 128, since steps of 32 alone waste 2 to 3% of a layer at 4,096 tokens.
// The dense GEMM's 176 fills the last wave of some shapes.
// With many more, the compiler runs out of registers and waits for each wgmma.
__host__ DEVICE constexpr bool is_wgmma_width(int columns) {
  return columns <= 256 && (columns % 32 == 0 || columns == 112 || columns == 176);
}

// The instruction names each sum, so each width needs its own list.
#define SUMS_4 "%0, %1, %2, %3"
#define SUMS_16 SUMS_4 ", %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_32 SUMS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_48 SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_56 SUMS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_64 SUMS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_80 SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_88 SUMS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_96 SUMS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_112 SUMS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_128 SUMS_112 ", %112, %113, %114, %115, %116, %117, %118, %119" \
                          ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_FOUR(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define BIND_SIXTEEN(i) BIND_FOUR(i), BIND_FOUR(i + 1), BIND_FOUR(i + 2), BIND_FOUR(i + 3)
#define BIND_4 BIND_FOUR(0)
#define BIND_16 BIND_SIXTEEN(0)
#define BIND_32 BIND_16, BIND_SIXTEEN(4)
#define BIND_48 BIND_32, BIND_SIXTEEN(8)
#define BIND_56 BIND_48, BIND_FOUR(12), BIND_FOUR(13)
#define BIND_64 BIND_48, BIND_SIXTEEN(12)
#define BIND_80 BIND_64, BIND_SIXTEEN(16)
#define BIND_88 BIND_80, BIND_FOUR(20), BIND_FOUR(21)
#define BIND_96 BIND_80, BIND_SIXTEEN(20)
#define BIND_112 BIND_96, BIND_SIXTEEN(24)
#define BIND_128 BIND_112, BIND_SIXTEEN(28)

// The last seven arguments are the operands' numbers, which follow those of the sums.
#define FOR_EACH_WIDTH(use)                                                                   \
  static_assert(TILES == 1 || is_wgmma_width(8 * TILES), "no such instruction below");        \
  FOR_WIDTH(use, 8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10")                             \
  FOR_WIDTH(use, 32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")                     \
  FOR_WIDTH(use, 64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")                     \
  FOR_WIDTH(use, 96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")                     \
  FOR_WIDTH(use, 112, 56, "%56", "%57", "%58", "%59", "%60", "%61", "%62")                    \
  FOR_WIDTH(use, 128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")                    \
  FOR_WIDTH(use, 160, 80, "%80", "%81", "%82", "%83", "%84", "%85", "%86")                    \
  FOR_WIDTH(use, 176, 88, "%88", "%89", "%90", "%91", "%92", "%93", "%94")                    \
  FOR_WIDTH(use, 192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")                 \
  FOR_WIDTH(use, 224, 112, "%112", "%113", "%114", "%115", "%116", "%117", "%118")            \
  FOR_WIDTH(use, 256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
#define FOR_WIDTH(use, columns, count, ...)                                                   \
  if constexpr (TILES * 8 == columns) {                                                       \
    if constexpr (is_same<Half, BF16>) use(WGMMA("bf16", columns, count), count, __VA_ARGS__); \
    else use(WGMMA("f16", columns, count), count, __VA_ARGS__);                               \
  }
#define WGMMA(type, columns, count) \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" SUMS_##count "}, "

// With a from registers. Unless `adds`, the sums start from zero.
template <class Half, bool B_IS_MN_MAJOR = false, int TILES>
DEVICE void wgmma_rs(float (&sums)[TILES][4], const u32 (&a)[4], u64 b, bool adds = true) {
#define FROM_REGISTERS(start, count, a0, a1, a2, a3, b_rows, flag, transposed)                     \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, " flag ", 0; "                                 \
               start "{" a0 ", " a1 ", " a2 ", " a3 "}, " b_rows ", adds, 1, 1, " transposed ";}"  \
               : BIND_##count : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(adds)), \
                                "n"(int(B_IS_MN_MAJOR)))
  FOR_EACH_WIDTH(FROM_REGISTERS)
}

// With a from shared memory too.
template <class Half, int TILES>
DEVICE void wgmma_ss(float (&sums)[TILES][4], u64 a, u64 b, bool adds) {
#define FROM_SHARED(start, count, a_rows, b_rows, flag, ...)                                  \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, " flag ", 0; "                            \
               start a_rows ", " b_rows ", adds, 1, 1, 0, 0;}"                                \
               : BIND_##count : "l"(a), "l"(b), "r"(u32(adds)))
  FOR_EACH_WIDTH(FROM_SHARED)
}

}  // namespace metrale
