// NVFP4 weights: their tile and its decoder. See interface.cuh, and docs/layouts.md for the picture.
// A lane's 16 bytes of a tile are its share of the A operand of four tensor-core steps, for mma.sync and wgmma alike.
#pragma once
#include "formats/weights/layouts.cuh"
#include "nvfp4/block.cuh"

namespace metrale::nvfp4 {

struct alignas(16) Tile {
  u32 codes[WARP][CHUNK_STEPS];  // a word is the four pairs a[0..3] of one step (see ptx/mma.cuh)
  u8 scales[8][2][CHUNK_STEPS];  // [g][row g or g + 8][step]
};
static_assert(sizeof(Tile) == TILE_ROWS * CHUNK * 9 / 16, "4.5 bits a value");

// Four pairs fill a word exactly if the last is cut in two. Taking them out costs 9 instructions.
DEVICE u32 join_pairs(CodePair a, CodePair b, CodePair c, CodePair d) {
  return a | b >> 6 | __funnelshift_l(c, c, 6) | (d & 0x81808180) >> 4 | (d & 0x00400040) << 4;
}

DEVICE void split_pairs(u32 word, CodePair (&pairs)[4]) {
  pairs[0] = word & PAIR_BITS;
  pairs[1] = word << 6 & PAIR_BITS;
  pairs[2] = __funnelshift_r(word, word, 6) & PAIR_BITS;
  pairs[3] = (word << 4 & 0x81808180) | (word >> 4 & 0x00400040);
}

// A stored scale is bits 14 to 7 of FP16(128 * scale). The fifth exponent bit makes every scale a
// normal number, which the decoder needs. A byte with a sign is no scale, and becomes NaN.
DEVICE u8 stored_from_e4m3(u32 byte) {
  return byte >= E4M3_NAN ? 0xFF : round_to<F16>(decode_e4m3(byte) * 128.f).bits >> 7;
}

DEVICE u32 e4m3_from_stored(u8 stored) {
  return stored == 0xFF ? E4M3_NAN : encode_e4m3(to_float(F16{u16(stored << 7)}) * 0x1p-7f);
}

}  // namespace metrale::nvfp4

namespace metrale::weights {

template <class Half> struct Nvfp4 : Packed {
  using Tile = nvfp4::Tile;
  static constexpr int TILE_BYTES = sizeof(Tile);
  static constexpr float SHRINK = 128.f;  // code * scale / 128 is exact in BF16 and FP16 alike

  struct Lane {
    u32 codes, scales;
    DEVICE explicit Lane(u32 tile)
        : codes(opaque(tile + lane_id() * sizeof(Tile::codes[0]))),
          scales(opaque(tile + sizeof(Tile::codes) + lane_id() / 4 * sizeof(Tile::scales[0]))) {}
  };

  Vector<u32, CHUNK_STEPS> codes;
  uint2 scales;

  DEVICE void load(const Lane& lane, u32 offset) {
    *this = {{}, in_shared<Vector<u32, CHUNK_STEPS>>(lane.codes + offset), in_shared<uint2>(lane.scales + offset)};
  }

  DEVICE void decode(int step, u32 (&a)[4]) const {
    const u32 row_scales[2] = {scale_of(scales.x, step), scale_of(scales.y, step)};
    nvfp4::split_pairs(codes.at[step], a);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // FP16 wants the magnitude three bits higher; times 9 copies it there.
      if constexpr (is_same<Half, F16>) a[i] = a[i] * 9 & 0x8E008E00;
      a[i] = multiply_pairs<Half>(a[i], row_scales[i % 2]);
    }
  }

  // Steps s and s + 2 are widened together, so two calls share their work.
  DEVICE static u32 scale_of(u32 four_scales, int step) {
    u32 pair;
    if constexpr (is_same<Half, F16>) {
      pair = (step % 2 ? four_scales >> 1 : four_scales << 7) & 0x7F807F80;
    } else {
      // Setting the top exponent bits gives scale * 2^119, but turns zero into 2^97. Subtracting
      // 2^97 mends that, and is too small to move any other scale.
      pair = and_or(step % 2 ? four_scales >> 4 : four_scales << 4, 0x0FF00FF0, 0x70007000);
      pair = fma_pairs<BF16>(pair, 0x3F803F80, 0xF000F000);
    }
    return repeat_half(pair, step / 2);
  }
};

}  // namespace metrale::weights
