// The second half of attention over the FP8 cache: the softmax of scores.cu's scores and the weighted sum of the rows,
// shared out by head and by dimension.
//
// Shapes: scores from the workspace (scores_of), rows in a Traits::Format, and outputs [query][head][HEAD_DIMS].
// Grid: x is HEADS of a query's heads, and y is SLICES slices of 64 dimensions, each of codes or of RoPE values.
// Warps: a PV warpgroup for each slice dequantises it into registers and adds it to its sums. Then come the softmax's
// warps, with LANES lanes a head, and a loader warp for each of the STAGES stages, which hold TILES tiles each.
// Barriers: one pipeline, which the loaders and the softmax fill; and a named barrier for the epilogue.
#pragma once
#include "fp8kv/attention/epilogue.cuh"
#include "fp8kv/attention/slice_loader.cuh"
#include "fp8kv/attention/transposed.cuh"
#include "ptx/pdl.cuh"

namespace metrale::fp8kv {

template <class Traits> struct Values {
  using Format = typename Traits::Format;
  using Element = typename Traits::Element;
  using Product = TransposedProduct<Traits::HEADS>;
  static constexpr int HEADS = Traits::HEADS, SLICES = Traits::SLICES, LANES = HEADS <= 16 ? 8 : 4;
  static constexpr int STAGES = Traits::STAGES, TILES = Traits::TILES, STEPS = TILE_ROWS / MMA_DEPTH;
  static constexpr int PV_WARPS = SLICES * WARPGROUP_WARPS, SOFTMAX_WARPS = HEADS * LANES / WARP;
  static constexpr int THREADS = (PV_WARPS + SOFTMAX_WARPS + STAGES) * WARP;
  static constexpr int LANE_STEPS = 8 / LANES;  // a lane has four scores of so many of a tile's steps of 16 rows
  static_assert(TILES % 2 == 0 && SCORE_TILES % TILES == 0);
  using Stored = StoredSlices<Format, SLICES, 1>;
  using Range = typename Stored::Range;
  using LaneScales = Floats<typename Stored::Scale, 8>;

  struct Stage {
    Stored stored[TILES];
    Vector<float, 4> scores[TILES * LANE_STEPS][HEADS * LANES];  // each thread's own
    alignas(8) float rescales[TILES][HEADS];
  };

  struct Shared {
    SwizzledTile<HEADS, TILES * TILE_ROWS> weights[STAGES];
    Stage stages[STAGES];
    Epilogue<Traits> epilogue;
    FixedPipeline<STAGES> pipeline;
  };
  static_assert(sizeof(Shared) <= Traits::SHARED_BYTES, "the launch gives too little shared memory");

  static DEVICE SoftmaxState weigh_stages(Shared& shared, const Task<Traits>& task, int thread, u32 turns) {
    const int head = thread / LANES, first_step = thread % LANES / 4;
    const u8* source = reinterpret_cast<u8*>(scores_of(task, 0, first_step, min(head, task.heads - 1)) + 4 * lane_t());
    const u32 stride = STEPS / LANE_STEPS * task.params.heads * MMA_DEPTH * sizeof(float);
    auto copy_scores = [&](u32 turn, int stage) {
      if (turn < turns) {
#pragma unroll
        for (int i = 0; i < TILES * LANE_STEPS; ++i, source += stride)
          cp_async_16<false>(shared_address(&shared.stages[stage].scores[i][thread]), source, 0, true);
      }
      cp_async_commit_group();
    };
#pragma unroll 1
    for (int turn = 0; turn < STAGES; ++turn) copy_scores(turn, turn);

    SoftmaxState state = SoftmaxState::empty();
    PipelineState at;
#pragma unroll 1
    for (u32 turn = 0; turn < turns; ++turn, at.advance(STAGES)) {
      Stage& stage = shared.stages[at.stage];
      Vector<float, 4> scores[TILES * LANE_STEPS];
      auto score = [&](int tile, int i) -> float& {
        return scores[tile * LANE_STEPS + i / 4].at[i % 2 * 2 + i / 2 % 2];
      };
      float rescales[TILES];
      cp_async_wait_group<STAGES - 1>();
#pragma unroll
      for (int i = 0; i < TILES * LANE_STEPS; ++i) scores[i] = stage.scores[i][thread];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        rescales[tile] = state.update<LANES, 4 * LANE_STEPS>([&](int i) -> float& { return score(tile, i); });
      shared.pipeline.wait_empty(at);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
        for (int i = 0; i < 2 * LANE_STEPS; ++i) {
          auto& piece = shared.weights[at.stage].piece(head, tile / 2, tile % 2 * 4 + 2 * first_step + i);
          piece.at[lane_t()] = round_to_pair<BF16>(score(tile, 2 * i), score(tile, 2 * i + 1));
        }
        if (thread % LANES == 0) stage.rescales[tile][head] = rescales[tile];
      }
      Product::publish();
      shared.pipeline.full[at.stage].arrive();
      copy_scores(turn + STAGES, at.stage);
    }
    return state.gathered();
  }

  // Two codes of each of two rows become a pair for each dimension. The arithmetic is that of decode_codes.
  static DEVICE void decode_transposed(u32* pairs, u32 codes, const LaneScales& scales, int number) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float a = e4m3_to_float(half_of(codes, 0), i), b = e4m3_to_float(half_of(codes, 1), i);
      if constexpr (Format::IS_UE8M0) pairs[i] = multiply_pairs<BF16>(exact_bf16_pair(a, b), scales.words[number]);
      else pairs[i] = round_to_pair<BF16>(a * scales.get(2 * number), b * scales.get(2 * number + 1));
    }
  }

  // A PV warp's 16 dimensions, which are a quarter of a slice. Its operand's rows g and g + 8 are the dimensions 2g
  // and 2g + 1.
  struct Quarter {
    Range range;
    int slice, number;

    DEVICE bool has_codes() const { return range.has_codes(slice); }

    template <bool HAS_CODES> DEVICE void decode(u32 (&values)[STEPS][4], const Stored& stored) const {
      if constexpr (HAS_CODES) {
        u32 codes[4];
        ldmatrix_x4_trans(codes, shared_address(&stored.units[lane_id()][4 * slice + number]));
        const LaneScales scales = reinterpret_cast<const LaneScales&>(stored.scales[slice][lane_t()]);
#pragma unroll
        for (int i = 0; i < 4; ++i) decode_transposed(values[i / 2] + i % 2 * 2, codes[i], scales, i);
      } else {
        const int unit = range.first_unit(slice) + 2 * number;
        auto pair = [&](int row) { return reinterpret_cast<const u32*>(&stored.units[row][unit])[lane_g()]; };
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 even = pair(8 * i + 2 * lane_t()), odd = pair(8 * i + 2 * lane_t() + 1);
          values[i / 2][i % 2 * 2] = __byte_perm(even, odd, 0x5410);
          values[i / 2][i % 2 * 2 + 1] = __byte_perm(even, odd, 0x7632);
        }
      }
    }

    DEVICE void store(const typename Product::Sums& sums, const Task<Traits>& task,
                      const Epilogue<Traits>& epilogue) const {
      constexpr int CODE_DIMS = Format::CODE_DIMS, HEAD_DIMS = Format::HEAD_DIMS;
      struct alignas((CODE_DIMS % 2 || HEAD_DIMS % 2 ? 1 : 2) * sizeof(Element)) Pair { Element at[2]; };
      const int padding = has_codes() ? 0 : Format::CODE_SLICES * SLICE - CODE_DIMS;
      const int column = (range.first + slice) * SLICE + number * MMA_ROWS + 2 * lane_g() - padding;
      const int left = CODE_DIMS % SLICE || HEAD_DIMS % SLICE ? (has_codes() ? CODE_DIMS : HEAD_DIMS) - column : 2;
      Element* const outputs = static_cast<Element*>(task.params.output.outputs) + task.output_row(0) * HEAD_DIMS;
      if (left < 1) return;
#pragma unroll
      for (int i = 0; i < HEADS / 4; ++i) {
        const int head = i / 2 * MMA_COLUMNS + 2 * lane_t() + i % 2;
        const auto [a, b] = epilogue.outputs(head, column, sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
        const Pair pair = {round_to<Element>(a), round_to<Element>(b)};
        if (head >= task.heads) continue;
        if (left > 1) reinterpret_cast<Pair&>(outputs[head * HEAD_DIMS + column]) = pair;
        else outputs[head * HEAD_DIMS + column] = pair.at[0];
      }
    }
  };

  template <bool HAS_CODES>
  static DEVICE void multiply_stages(Shared& shared, typename Product::Sums& sums, Quarter quarter, u32 turns) {
    PipelineState at;
#pragma unroll 1
    for (u32 turn = 0; turn < turns; ++turn, at.advance(STAGES)) {
      const Stage& stage = shared.stages[at.stage];
      shared.pipeline.wait_full(at);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        u32 values[STEPS][4];
        quarter.template decode<HAS_CODES>(values, stage.stored[tile]);
        if (tile > 0) Product::template wait<0>();
        Product::pin_sums(sums);
#pragma unroll
        for (int i = 0; i < HEADS / MMA_COLUMNS; ++i) {
          const float2 rescales = reinterpret_cast<const float2*>(stage.rescales[tile])[4 * i + lane_t()];
          sums[i][0] *= rescales.x, sums[i][1] *= rescales.y, sums[i][2] *= rescales.x, sums[i][3] *= rescales.y;
        }
        Product::pin_sums(sums);
        Product::start(sums, values, shared.weights[at.stage], tile * STEPS);
      }
      Product::template wait<0>();
      Product::pin_sums(sums);
      shared.pipeline.empty[at.stage].arrive();
    }
  }
};

template <class Traits>
__global__ void __launch_bounds__(Values<Traits>::THREADS, 1)
    fp8_attention_values(const __grid_constant__ AttentionParams<Traits> params) {
  using K = Values<Traits>;
  auto& shared = dynamic_shared<typename K::Shared>();
  pdl_launch_dependents();
  const Task<Traits> task(params, blockIdx.x);
  const typename K::Range range = {int(blockIdx.y * K::SLICES)};
  const int warp = warp_id();
  shared.pipeline.init(K::STAGES, K::THREADS, (K::SOFTMAX_WARPS + 1) * WARP, K::PV_WARPS * WARP);
  RowLocator<Traits> locator(task);
  // Only scores.cu can still be running, so nothing but the scores has to wait.
  const u32 turns = ceil_div(locator.read_bounds(), K::TILES);
  __syncthreads();

  auto sync_epilogue = [] { named_barrier_sync_unaligned(1, (K::PV_WARPS + K::SOFTMAX_WARPS) * WARP); };
  if (warp < K::PV_WARPS) {
    const typename K::Quarter quarter = {range, warp / WARPGROUP_WARPS, warp % WARPGROUP_WARPS};
    shared.epilogue.load_angles(task, threadIdx.x, K::PV_WARPS * WARP);
    typename K::Product::Sums sums = {};
    if (quarter.has_codes()) K::template multiply_stages<true>(shared, sums, quarter, turns);
    else K::template multiply_stages<false>(shared, sums, quarter, turns);
    sync_epilogue();
    quarter.store(sums, task, shared.epilogue);
  } else if (warp < K::PV_WARPS + K::SOFTMAX_WARPS) {
    const int thread = threadIdx.x - K::PV_WARPS * WARP, head = thread / K::LANES;
    const float sink = shared.epilogue.load_sink(task, head);
    pdl_wait();
    SoftmaxState state = K::weigh_stages(shared, task, thread, turns);
    const bool is_first_lane = thread % K::LANES == 0;
    if (is_first_lane) shared.epilogue.factors[head] = shared.epilogue.finish(state, sink);
    sync_epilogue();
    if (is_first_lane && blockIdx.y == 0 && head < task.heads) params.output.write_lse(task.output_row(head), state);
  } else {
    const int stage = warp - K::PV_WARPS - K::SOFTMAX_WARPS;
    load_slices(shared.stages[stage].stored, shared.pipeline, stage, turns, task, locator, range);
  }
}

}  // namespace metrale::fp8kv
