// How attention's two kernels get the tensor core's operands from quantisation groups.
#pragma once
#include "formats/kv/expander.cuh"
#include "formats/kv/rotated.cuh"
#include "turboquant/codes.cuh"
#include "turboquant/gains.cuh"

namespace metrale::kv {

// Two slices of a group's keys or values.
template <class F>
DEVICE void look_up_quad(Operands* a, const turboquant::Levels<F>& levels, const u32* codes, int number) {
  const auto quad = turboquant::Quad<F>::load(codes, number);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (F::BITS == 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        levels.look_up_half(a[i / 2][i % 2], half, quad.words[i / 2], i % 2 * 2 + half);
    } else {
      levels.look_up(a[i / 2][i % 2], quad.fragment(i));
    }
  }
}

// A tile is four groups, and a warp scores one. Its second operands of queries are the plain ones.
template <class F> struct CodesReader : RotatedReader<F> {
  using Base = RotatedReader<F>;
  using Base::Base, Base::OWN_SLICES, Base::OWN_QUADS;
  using HalfGroup = turboquant::HalfGroup<F>;
  static constexpr bool HAS_BIASES = true;

  struct Stage { HalfGroup groups[TILE_WARPS][2]; };

  struct Loader {
    static constexpr int BOX_BYTES = F::BOX_TOKENS / turboquant::HALF_GROUP_TOKENS * sizeof(HalfGroup);
    const Sequence& of;
    const Boxes<F::BOX_TOKENS> boxes;

    DEVICE Loader(const Sequence& of, const TmaDescriptor (&)[2], int first, Range wanted)
        : of(of),
          boxes(of, turboquant::stored_position_of(first / GROUP_TOKENS),
                {turboquant::stored_position_of(u32(wanted.begin) / GROUP_TOKENS), wanted.end + GROUP_TOKENS}) {}

    DEVICE void prefetch(Side) const {
      boxes.for_own([&](int, Place at) { prefetch_range(turboquant::half_group_at<F>(of, at), BOX_BYTES); });
    }

    DEVICE void load(Stage& stage, Side, Mbarrier& full, bool once) const {
      boxes.template load<BOX_BYTES>(
          &stage, [&](Place at) { return turboquant::half_group_at<F>(of, at); }, full, once);
    }
  };

  template <class Queries>
  static DEVICE void prepare_query(Queries* queries, int row, const typename F::Element* query, const u8* gains,
                                   const View& view, float factor) {
    const auto gained = [&](int dimension) {
      return to_float(query[dimension]) * turboquant::power_of_two(gains[dimension]);
    };
    queries[1].template put<IN_ORDER>(row, query);
    turboquant::rotate_query<F>(gained, view.sign_bits[0], factor, [&](int dimension) -> BF16& {
      return queries[0].template at<F::RUN, BF16>(row, dimension);
    });
  }

  DEVICE void load_keys(Operands (&a)[2], const Stage& stage, int pair, int) const {
    look_up_quad(a, this->levels, stage.groups[this->rank][KEYS].codes, pair);
  }

  DEVICE void load_values(Operands (&a)[OWN_SLICES], const Stage& stage, int quarter) const {
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i)
      look_up_quad(a + 2 * i, this->levels, stage.groups[quarter][VALUES].codes, this->own_quad(i));
  }

  // The factor is in the rotated queries.
  DEVICE QuadScales scales(const Stage& stage, Side side, int step, float) const {
    const auto& stored = stage.groups[step / WARP_STEPS][side].scales[step % WARP_STEPS][lane_t()];
    const uint2 pairs = reinterpret_cast<const uint2&>(stored);
    const Floats<BF16, 8> four = {pairs.x, pairs.y};
    return {four.get(0), four.get(1), four.get(2), four.get(3)};
  }

  // Two channels of a group's mean, as a pair.
  static DEVICE u32 mean_pair(const HalfGroup (&group)[2], int eight) {
    const auto& codes = group[8 * eight / (F::WIDTH / 2)].mean[8 * eight % (F::WIDTH / 2) + 2 * lane_t()];
    return ByteRow<F>::widen(__byte_perm(reinterpret_cast<const u16&>(codes), 0, 0x4140));
  }

  // Each group's mean key times each query. The means are not rotated, so a large one meets the query unrounded, as an
  // exact key does.
  template <class Queries, int ROWS>
  static DEVICE void find_biases(float (&biases)[ROWS][TILE_WARPS], const Stage& stage, const Queries* queries,
                                 float factor) {
    const auto& group = stage.groups[lane_g() % TILE_WARPS];
    float sums[Queries::SETS][4] = {};
#pragma unroll
    for (int slice = 0; slice < F::SLICES; ++slice) {
      const u32 a[4] = {mean_pair(group, 2 * slice), 0, mean_pair(group, 2 * slice + 1), 0};
#pragma unroll
      for (int set = 0; set < Queries::SETS; ++set) {
        const Vector<u32, 4> b = queries[1](set, slice / 2);
        mma<typename F::Element>(sums[set], a, b.at[slice % 2 * 2], b.at[slice % 2 * 2 + 1]);
      }
    }
    const float step = group[KEYS].mean_step;
#pragma unroll
    for (int i = 0; i < 2 * Queries::SETS; ++i)
      if (const int row = i / 2 * 8 + 2 * lane_t() + i % 2; row < ROWS && lane_g() < TILE_WARPS)
        biases[row][lane_g()] = sums[i / 2][i % 2] * step * factor;
  }
};

#if HOPPER
// A warp takes one group. The mean keys of a slot's groups are the first rows of a further operand.
template <class F> struct CodesExpander : ExpanderDefaults<F> {
  using HalfGroup = turboquant::HalfGroup<F>;
  static constexpr bool EXPANDS = true;
  static constexpr int MEAN_BYTES = ceil_div(F::WIDTH / 2, 16) * 16;

  struct Stored {
    HalfGroup half;
    signed char later_mean[MEAN_BYTES];  // with the keys
  };

  struct Slot : ScaledSlot<F> {
    float mean_steps[TILE_WARPS];
    SwizzledTile<MMA_COLUMNS, F::WIDTH> means;
  };

  struct Loader {
    const Sequence& of;
    turboquant::GroupLookup lookup;

    DEVICE Loader(const Sequence& of, const TmaDescriptor (&)[2], int first, Range wanted) : of(of) {
      if (wanted.overlaps(first, GROUP_TOKENS))
        lookup = {of, int(u32(first) / GROUP_TOKENS), F::BOX_TOKENS == GROUP_TOKENS};
    }

    DEVICE void load(Stored& stored, Side side, Mbarrier& landed) const {
      if (lookup.halves[0].offset == Place::UNWANTED) return;
      const turboquant::StoredGroup<F> group(of, lookup);
      if (!group.halves[0]) return fill_with_nan(&stored, sizeof(stored));
      if (!elect_one()) return;
      landed.expect_tx(side == KEYS ? sizeof(Stored) : sizeof(HalfGroup));
      bulk_load(shared_address(&stored), &group.side(side), sizeof(HalfGroup), landed, false);
      if (side == KEYS)
        bulk_load(shared_address(stored.later_mean), group.side(VALUES).mean, MEAN_BYTES, landed, false);
    }
  };

  static DEVICE void expand(Slot& slot, Stored& stored, const turboquant::LevelTable<F>& table, int rank, Side side,
                            const Sequence&, float) {
    auto& tile = slot.tile;
    const turboquant::Levels<F> levels(table);
    const u32 lane = lane_id_again(), first_bit = lane / 8 % 2, second_bit = lane / 16;
    const u32 row = rank * WARP_TOKENS + 8 * (side == KEYS ? first_bit : second_bit) + lane % 8;
    const u32 target = shared_address(&tile) + swizzled_offset(row, side == KEYS ? second_bit : first_bit);
#pragma unroll
    for (int number = 0; number < turboquant::Quad<F>::COUNT; ++number) {
      Operands a[2];
      look_up_quad(a, levels, stored.half.codes, number);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slice = 2 * number + i / 2;
        const u32 address = tile.moved(target, 2 * slice) + i % 2 * MMA_ROWS * CHUNK_BYTES;
        if (slice < F::SLICES && side == KEYS) stmatrix_x4<false>(address, a[i / 2][i % 2]);
        if (slice < F::SLICES && side == VALUES) stmatrix_x4<true>(address, a[i / 2][i % 2]);
      }
    }
    slot.scale(rank * WARP_TOKENS + lane) = to_float(stored.half.scale(lane));
    if (const u32 column = 4 * lane; side == KEYS && column < F::WIDTH) {
      const auto* const mean =
          column < F::WIDTH / 2 ? stored.half.mean + column : stored.later_mean + column - F::WIDTH / 2;
      const ByteRow<F> four = {*reinterpret_cast<const u32*>(mean)};
      (&slot.means.template piece<uint2>(rank, column / 64, column / 8 % 8))[lane % 2] = {four.low(0), four.high(0)};
      if (column == 0) slot.mean_steps[rank] = stored.half.mean_step;
    }
  }

  // The quads of a warp take the rows `upper_row` and eight below.
  template <class Queries>
  static DEVICE void rotate_queries(Queries& rotated, Queries& given, int upper_row, const Sequence& of, float factor) {
    const u8* const gains = kv::Slot<F>{of}.gains();
    float rows[F::SLICES][8];
#pragma unroll
    for (int slice = 0; slice < F::SLICES; ++slice) {
      const int first = F::rotated_dimension(slice, 2 * lane_t());
      const u32 exponents = reinterpret_cast<const u32&>(gains[first]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 pairs =
            (&given.template piece<uint2>(upper_row + 8 * half, first / 64, first / 8 % 8))[first / 4 % 2];
        const Floats<typename F::Element, 8> four = {pairs.x, pairs.y};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float gain = turboquant::power_of_two(u8(exponents >> 8 * i));
          rows[slice][i / 2 * 4 + 2 * half + i % 2] =
              four.get(i) * turboquant::signed_by(of.view.sign_bits[0], first + i, gain);
        }
      }
    }
    turboquant::transform_rows<F>(rows);
#pragma unroll
    for (int i = 0; i < 4 * F::SLICES; ++i) {
      const float* const pair = rows[i / 4] + i % 4 * 2;
      (&rotated.template piece<u32>(upper_row + i % 2 * 8, i / 16, i / 2 % 8))[lane_t()] =
          round_to_pair<BF16>(pair[0] * factor, pair[1] * factor);
    }
  }
};
#else
template <class F> struct CodesExpander;
#endif

}  // namespace metrale::kv
