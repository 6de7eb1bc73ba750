// A quantisation group: the Lloyd-Max codes of 32 tokens of one head, stored in the order that the tensor core takes
// them. The KV format F gives their BITS.
#pragma once
#include "kv/ring.cuh"
#include "kv/rows.cuh"

namespace metrale::turboquant {

constexpr int GROUP_STEPS = kv::GROUP_TOKENS / MMA_ROWS;

// A fragment is a lane's eight codes of one A operand: [token, dimension] for keys, and [dimension, token] for values.
// A quad is four, in BITS words: both steps of one slice, and then of the next. With odd SLICES the last has only two.
template <class F> struct Quad {
  static constexpr int BITS = F::BITS, COUNT = ceil_div(F::SLICES, 2);
  static constexpr int LANE_WORDS = F::SLICES / 2 * BITS + F::SLICES % 2 * ceil_div(BITS, 2);
  static constexpr int TURN = BITS == 3 || F::SLICES % 2 ? 1 : BITS;  // the words that the lanes take turns at
  u32 words[BITS];

  // A fragment of 3 bits has a pair of codes in each byte. The fourth hides in the spare bits of the other three.
  static __host__ DEVICE constexpr int place_of(int i) { return BITS == 3 ? i / 2 * 8 + i % 2 * 3 : i * BITS; }

  // Bits that hold no code of this fragment are arbitrary.
  DEVICE u32 fragment(int index) const {
    if constexpr (BITS == 2) return words[index / 2] >> index % 2 * 16;
    else if (index < BITS) return words[index];
    else return select_bits(0x03030303, words[0] >> 6, select_bits(0x0F0F0F0F, words[1] >> 4, words[2] >> 2));
  }

  static DEVICE Quad of(const u32 (&fragments)[4]) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < BITS; ++i) {
      if constexpr (BITS == 2) quad.words[i] = fragments[2 * i] | fragments[2 * i + 1] << 16;
      else quad.words[i] = fragments[i] | (BITS == 3 ? fragments[3] << 6 - i * 2 & 0xC0C0C0C0 : 0);
    }
    return quad;
  }

  static DEVICE bool has_word(int number, int word) { return F::SLICES % 2 == 0 || number * BITS + word < LANE_WORDS; }

  static DEVICE Quad load(const u32* codes, int number) {
    Quad quad = {};
    if constexpr (TURN > 1) kv::load_turns<WARP, TURN>(quad.words, codes + number * BITS * WARP, lane_id());
#pragma unroll
    for (int i = 0; TURN == 1 && i < BITS; ++i)
      if (has_word(number, i)) quad.words[i] = codes[(number * BITS + i) * WARP + lane_id()];
    return quad;
  }

  DEVICE void store(u32* codes, int number) const {
    if constexpr (TURN > 1) kv::store_turns<WARP, TURN>(words, codes + number * BITS * WARP, lane_id());
#pragma unroll
    for (int i = 0; TURN == 1 && i < BITS; ++i)
      if (has_word(number, i)) codes[(number * BITS + i) * WARP + lane_id()] = words[i];
  }
};

// A group's keys or its values, with half of its mean key. Each takes the place of 16 tokens in a block.
// A value is its scale times its levels rotated back. A key is that times its channels' gains, plus the mean.
template <class F> struct alignas(16) HalfGroup {
  u32 codes[Quad<F>::LANE_WORDS * WARP];
  BF16 scales[GROUP_STEPS][4][4];  // [step][t]: of the tokens 2t, 2t + 1, 2t + 8 and 2t + 9
  signed char mean[F::WIDTH / 2];
  float mean_step;
  u32 padding[F::SLICES % 2 ? 1 : 3];

  DEVICE BF16& scale(u32 token) { return scales[token / 16][token % 8 / 2][token % 16 / 8 * 2 + token % 2]; }
};

// A group is stored at the place of its last tokens. So a block holds nothing of a later one's tokens, and requests can
// share it.
constexpr int HALF_GROUP_TOKENS = kv::GROUP_TOKENS / 2;
DEVICE int stored_position_of(int group) { return (group + 1) * kv::GROUP_TOKENS; }

template <class F> DEVICE HalfGroup<F>* half_group_at(const kv::Sequence& of, kv::Place place) {
  return reinterpret_cast<HalfGroup<F>*>(of.view.head_of(kv::KEYS, place.block, of.head)) +
         u32(place.offset) / HALF_GROUP_TOKENS;
}

struct GroupLookup {
  kv::Lookup halves[2];

  GroupLookup() = default;
  DEVICE GroupLookup(const kv::Sequence& of, int group, bool is_in_one_block = false) {
    halves[0] = of.look_up(stored_position_of(group));
    halves[1] = is_in_one_block ? kv::Lookup{halves[0].id, halves[0].offset + HALF_GROUP_TOKENS}
                                : of.look_up(stored_position_of(group) + HALF_GROUP_TOKENS);
  }
};

template <class F> struct StoredGroup {
  HalfGroup<F>* halves[2];  // both null if either block is missing

  DEVICE StoredGroup(const kv::Sequence& of, const GroupLookup& group) {
    const kv::Place places[2] = {group.halves[0].place(of.view.blocks), group.halves[1].place(of.view.blocks)};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      halves[i] = (places[0].block | places[1].block) < 0 ? nullptr : half_group_at<F>(of, places[i]);
  }
  DEVICE StoredGroup(const kv::Sequence& of, int group) : StoredGroup(of, GroupLookup(of, group)) {}

  DEVICE HalfGroup<F>& side(kv::Side which) const { return *(which == kv::KEYS ? halves[0] : halves[1]); }

  // Four channels, from a multiple of four on.
  DEVICE u32& mean(int dimension) const {
    return reinterpret_cast<u32&>(side(kv::Side(dimension >= F::WIDTH / 2)).mean[dimension % (F::WIDTH / 2)]);
  }
};

}  // namespace metrale::turboquant
