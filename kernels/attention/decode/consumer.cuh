// What the decode kernel's QK, softmax and PV warps share: each role goes through the same tiles in the same order.
#pragma once
#include "attention/decode/shared.cuh"

namespace metrale::attention::decode {

// The two kinds of tile.
template <class C> struct StoredTile {
  using Reader = typename C::Format::Reader;
  int first_token, chain;
  bool is_masked, starts_chain, ends_chain, ends_partial;

  DEVICE Range seen_by(const Inputs& in, const Work<C>& work, int row) const {
    return work.template stored_for<typename C::Format>(in, row).shifted(-first_token);
  }
  DEVICE u32 partial_of(const DecodeParams& params, const Work<C>& work, int row) const {
    return work.partial_of(params.inputs, params.partials, row, chain);
  }
};

template <class C> struct ExactTile {
  using Reader = kv::ExactReader<typename C::Format>;
  static constexpr bool is_masked = true, starts_chain = true, ends_chain = true, ends_partial = true;

  DEVICE kv::ExactRange seen_by(const Inputs& in, const Work<C>& work, int row) const {
    return {work.visible_to(in, row), work.visible_to(in, row).end};
  }
  DEVICE u32 partial_of(const DecodeParams& params, const Work<C>& work, int row) const {
    return params.partials.of_exact(work.query_at(params.inputs, row));
  }
};

// A role adds start(work, its number, reader) and attend(work, tile, reader).
template <class C> struct Consumer {
  const DecodeParams& params;
  Shared<C>& shared;
  const int rank;  // in its role
  PipelineState at, buffer;

  DEVICE Consumer(const DecodeParams& params, Shared<C>& shared, int rank)
      : params(params), shared(shared), rank(rank) {}

  DEVICE ScoreBuffer<C::ROWS>& acquire(BufferState state) const {
    shared.buffer_barriers[state][buffer.stage].wait(buffer.phase ^ (state == EMPTY));
    return shared.buffers[buffer.stage];
  }

  // In these two every lane arrives, since racecheck does not accept one for its warp.
  DEVICE void pass_on(BufferState state) {
    shared.buffer_barriers[state][buffer.stage].arrive();
    buffer.advance(C::BUFFERS);
  }
  DEVICE void release_stage() { shared.pipeline.empty[at.stage].arrive(); }

  DEVICE void next_stage() { at.advance(C::STAGES); }
  // A wait knows only a phase's parity, so the QK warps can skip none at a stage that holds keys at other times.
  // The other roles then need no wait of their own.
  static constexpr bool QK_AWAITS_VALUES = C::Format::Reader::HAS_ONE_STAGE || C::STAGES % 2;

  // The tensor core's columns: a lane has two rows of each set of eight. Four rows are there twice.
  static DEVICE int first_column(int set) { return (8 * set + 2 * lane_t()) % C::ROWS; }
};

template <template <class> class Role, class C> DEVICE void consume(Role<C>& role) {
  using F = typename C::Format;
  const Inputs& in = role.params.inputs;
  Shared<C>& shared = role.shared;
#pragma unroll 1
  for (u32 number = 0;; ++number) {
    shared.work_pipeline.consumer_wait(number);
    const Work<C>& work = shared.works[number % WORK_STAGES];
    if (!uniform(work.rows)) return;
    const kv::Sequence sequence = work.sequence(in);
    const typename F::Reader reader(shared.tables, sequence, role.rank);
    role.start(work, number, reader);

    const auto agreed = [](int value) { return int(uniform(value)); };
    const Tiles<C::CHAINS> tiles = {agreed(work.tiles.begin), agreed(work.tiles.end)};
    const Range seen = work.template stored_for_all<F>(in), unmasked = {agreed(seen.begin), agreed(seen.end)};
    const int first = agreed(work.first_part), end = agreed(work.end_chain());
#pragma unroll 1
    for (TileOrder<C::CHAINS> order = {tiles, first, end}; order.exists(); order.advance()) {
      const bool is_masked = !unmasked.covers(order.first_token(), TILE_TOKENS);
      const bool ends_partial = order.ends_chain() && (first || order.chain + 1 == end);
      const StoredTile<C> tile = {order.first_token(),  order.chain,        is_masked,
                                  order.starts_chain(), order.ends_chain(), ends_partial};
      role.attend(work, tile, reader);
    }
    if constexpr (F::HAS_RING)
      if (uniform(work.has_exact())) role.attend(work, ExactTile<C>{}, kv::ExactReader<F>(0, sequence, role.rank));
    shared.work_pipeline.consumer_release(number);
  }
}

}  // namespace metrale::attention::decode
