// A worker does one work item: its warps take the split's steps in turn, and add their partials in shared memory.
#pragma once
#include "attention/decode/mainloop.cuh"

namespace metrale::attention::decode {

template <class C> using ReaderOf = typename C::Format::template Reader<C>;

template <class C> struct Shared {
  typename ReaderOf<C>::Shared reader;
  alignas(16) float maxes[C::WARPS][C::ROWS];
  SoftmaxState states[C::WARPS][C::ROWS];
  alignas(16) float sums[C::WARPS][C::ROWS][C::WIDTH + 4];  // the padding spreads a warp's stores over the banks
};

// After this the warps have the same max for each query, so their partials only need adding.
template <class C, class Softmax>
DEVICE void agree_on_max(Softmax& softmax, const Worker<C>& worker, Shared<C>& shared) {
  constexpr int LAST = C::KV_WARPS - 1;
  float(*const maxes)[C::ROWS] = shared.maxes + worker.index * C::KV_WARPS;
#pragma unroll
  for (int query = 0; query < 2 * C::SETS; ++query)
    if (lane_id() < 4 && column_of(query) < C::ROWS)
      maxes[worker.rank][column_of(query)] = softmax.states[query / 2][query % 2].max;
  softmax.finalize();
  worker.sync();
  if (C::KV_WARPS == 1) return;
  float found[C::SETS][2];
#pragma unroll
  for (int query = 0; query < 2 * C::SETS; ++query) {
    const int row = column_of(query) % C::ROWS;
    found[query / 2][query % 2] = fmaxf(maxes[min(lane_g(), LAST)][row], maxes[min(lane_g() + 8, LAST)][row]);
  }
  softmax.raise_max(found);
}

// One warp adds a query's partials. Its halves take the even and the odd warps'.
template <class C>
DEVICE void add_partials(const Shared<C>& shared, const Worker<C>& worker, int row, PartialSlot destination) {
  const int first = worker.index * C::KV_WARPS;
  const SoftmaxState own = lane_id() < C::KV_WARPS ? shared.states[first + lane_id()][row] : SoftmaxState{};
  kv::WarpRow<typename C::Format> sums = {};
#pragma unroll
  for (int even = 0; even < C::KV_WARPS; even += 2)
#pragma unroll
    for (int slice = 0; slice < C::Format::SLICES; ++slice)
      if (const int rank = even + lane_id() / 16; even + 1 < C::KV_WARPS || rank < C::KV_WARPS)
        sums.at[slice][0] += shared.sums[first + rank][row][16 * slice + sums.k()];
#pragma unroll
  for (auto& sum : sums.at) sum[0] = sum_across<16, 16>(sum[0]);
  const float sum = sum_across<1, 8>(own.sum);
  ReaderOf<C>::store_partial(sums, shared.reader, destination.sums);
  if (lane_id() == 0) destination.state = {own.max, sum};
}

// A reader's shared memory has room to prepare SEGMENT_STEPS steps, so a longer split is done a segment at a time.
template <class C> DEVICE Steps first_segment(Steps steps) {
  const int end = C::HAS_SEGMENTS ? min(steps.first + C::SEGMENT_STEPS * steps.stride, steps.end) : steps.end;
  return {steps.first, end, steps.stride};
}

// A load from L2 takes about 0.35 us on an H100. So the work starts from a guess at the steps, made before pdl_wait,
// while the true length is on its way.
template <class C>
DEVICE void attend_as_worker(const Task<C>& task, const Steps guess, const typename C::Plan& plan,
                             const Worker<C>& worker, Shared<C>& shared, const Partials& partials) {
  Work<C> work(task);
  ReaderOf<C> reader(work, shared.reader, worker);
  auto prepare = [&](Steps steps) {
    reader.prepare(worker, first_segment<C>(steps));
    if (const Steps own = worker.share_of(steps); own.first < own.end) reader.load_keys(own.first);
  };
  Steps steps = guess;
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    // Within the loop, so that the compiler works out the addresses before the wait.
    pdl_wait_then_launch_merge();
    const kv::Span span = task.read_span();
#pragma unroll 1
    for (int row = C::KV_WARPS - 1 - worker.rank; is_guess && row < C::ROWS; row += C::KV_WARPS)
      reader.prepare_query(row, shared.reader);
    prepare(steps);
    if (!is_guess) break;
    work.measure(span);
    if (!work.is_needed(plan)) return;
    steps = work.steps(plan);
    if (steps.end == guess.end && steps.stride == guess.stride) break;
  }

  Mainloop<C, ReaderOf<C>> mainloop;
#pragma unroll 1
  for (;;) {
    reader.start(worker);
    mainloop.run(reader, work, worker.share_of(first_segment<C>(steps)));
    if (first_segment<C>(steps).end == steps.end) break;
    steps.first = first_segment<C>(steps).end;
    worker.sync();
    prepare(steps);
  }

  agree_on_max(mainloop.softmax, worker, shared);
  const int warp = worker.index * C::KV_WARPS + worker.rank;
  mainloop.store(work, [&](int row) { return PartialSlot{shared.states[warp][row], shared.sums[warp][row]}; });
  worker.sync();
#pragma unroll 1
  for (int row = worker.rank; row < work.rows; row += C::KV_WARPS)
    add_partials(shared, worker, row, partials.slot(work.query_at(row), C::EXACT_SPLITS + work.split, C::WIDTH));
}

}  // namespace metrale::attention::decode
