"""Attention for few queries, in the order of kernels/attention/decode."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from ..elementary import exp2_of_negative
from ..floats import F32
from ..gpu import ceil_div
from ..kv.formats import EXACT_PREFIX, GROUP_TOKENS, SLICE, Reader, groups_at, ring_start_at
from ..slabs import slabs
from .plans import RING_STEPS, Plan
from .request import Request
from .softmax import Partial, Step, concatenated, empty_partial, in_turn, online_softmax, sum_across

# These bound the temporaries, and spare a causal chunk most of its masked scores.
_ELEMENTS_AT_ONCE, _MOST_ROWS = 1 << 22, 256


def partials(
    rows: np.ndarray, ends: np.ndarray, request: Request, plan: Plan
) -> Iterator[tuple[slice, slice, Partial]]:
    """For some of the heads and some of the rows [kv_heads, rows, width] at a time."""
    view, length, (kv_heads, _, width) = request.view, request.length, rows.shape
    splits = plan.splits(view.layout.format.steps_at(length))
    head_count = min(kv_heads, max(1, _ELEMENTS_AT_ONCE // (length * width + 1)))
    per_row = head_count * max(length, splits * plan.kv_warps * width)
    row_count = min(_MOST_ROWS, max(1, _ELEMENTS_AT_ONCE // per_row))
    for heads in slabs(kv_heads, most=head_count):
        reader = view.layout.format.reader(view.used(request.number, heads), view.dtype)
        for some in slabs(len(ends), most=row_count):
            found = _split_partials(reader, rows[heads, some], ends[some], request, plan)
            if request.exact:
                exact = _exact_partials(heads, rows[heads, some], ends[some], request, plan)
                found = concatenated(exact, found)
            yield heads, some, found


def _split_partials(
    reader: Reader, q: np.ndarray, ends: np.ndarray, request: Request, plan: Plan
) -> Partial:
    """A partial [heads, rows] for each split."""
    form = request.view.layout.format
    steps, last = form.steps_at(request.length), form.steps_at(int(ends[-1]))
    splits, busy = plan.splits(steps), min(plan.splits(steps), steps)
    warp_steps = [
        range(split + rank * splits, last, plan.kv_warps * splits)
        for rank in range(plan.kv_warps)
        for split in range(busy)
    ]
    first, read = (EXACT_PREFIX, groups_at(ends) * GROUP_TOKENS) if form.has_ring else (0, ends)
    tokens = np.arange(read[-1])
    is_visible = request.mask.is_visible(first + tokens, ends) & (tokens < read[:, None])
    lanes = in_turn(form.step_tokens, 8)
    if plan.rows == 4 and form.step_tokens == 2 * SLICE:  # idle columns take the second tile
        lanes = lanes.reshape(16, 2)
    warps = _mainloop(reader, q, request, is_visible, warp_steps, lanes)
    by_rank = Partial(*(field.reshape(plan.kv_warps, busy, *field.shape[1:]) for field in warps))
    largest = np.fmax.reduce(by_rank.max)
    rescale = exp2_of_negative(by_rank.max - largest) if plan.kv_warps > 1 else np.float32(1)
    weight_sums = np.zeros((*largest.shape, 16), F32)
    weight_sums[..., : plan.kv_warps] = np.moveaxis(by_rank.sum * rescale, 0, -1)
    sums = by_rank.sums * np.expand_dims(rescale, -1)
    even, odd = (sum(sums[parity::2], np.zeros_like(sums[0])) for parity in range(2))
    return Partial(largest, sum_across(weight_sums), reader.rotated_back(even + odd))


def _exact_partials(
    heads: slice, q: np.ndarray, ends: np.ndarray, request: Request, plan: Plan
) -> Partial:
    """The ring's steps go round the first four partials, and the exact prefix to the next."""
    ring = range(2 * groups_at(ends[0]), ceil_div(int(ends[-1]) - EXACT_PREFIX, SLICE))
    positions = np.r_[:SLICE, EXACT_PREFIX + ring.start * SLICE : EXACT_PREFIX + ring.stop * SLICE]
    oldest = ring_start_at(ends[:, None])
    is_prefix = np.arange(len(positions)) < SLICE
    is_exact = np.where(is_prefix, positions < EXACT_PREFIX, positions >= oldest)
    is_visible = request.mask.is_visible(positions, ends) & is_exact
    warp_steps: list[list[int]] = [[] for _ in range(plan.exact_splits)]
    if not ends[-1]:
        is_visible, positions = is_visible[:, :0], positions[:0]
    else:
        warp_steps[RING_STEPS % plan.exact_splits].append(0)
    for index, step in enumerate(ring):
        warp_steps[step % min(plan.exact_splits, RING_STEPS)].append(1 + index)
    assert request.exact
    reader = Reader(request.exact.at(heads, positions))
    return _mainloop(reader, q, request, is_visible, warp_steps, in_turn(SLICE, 8))


def _mainloop(
    reader: Reader,
    q: np.ndarray,
    request: Request,
    is_visible: np.ndarray,
    warp_steps: Sequence[Sequence[int]],
    lanes: np.ndarray,
) -> Partial:
    """A partial [heads, rows] for each warp."""
    count, size = is_visible.shape[-1], lanes.size
    values, scales = reader.values[:, :count], reader.scales[:, :count]
    is_non_finite = ~(np.isfinite(values).all(axis=-1) & np.isfinite(scales))
    scores = reader.scores(q, request.factor, count, request.gpu)
    scores = np.where(is_non_finite[:, None], np.nan, scores)
    scores = np.where(is_visible, scores, -np.inf)
    busy = [index for index, own in enumerate(warp_steps) if own]

    def steps() -> Iterator[Step]:
        for numbers in zip_longest(*(warp_steps[index] for index in busy), fillvalue=count):
            tokens = np.array(numbers)[:, None] * size + np.arange(size)
            exists, tokens = tokens < count, tokens.clip(max=count - 1)
            is_finite = ~is_non_finite[:, tokens]
            yield Step(
                np.where(exists, scores[:, :, tokens], -np.inf).swapaxes(1, 2),
                np.where(is_finite[..., None], values[:, tokens], 0),
                np.where(is_finite, scales[:, tokens], 0),
            )

    shape = len(q), len(busy), *q.shape[1:]
    found = online_softmax(steps(), shape, reader.dtype, lanes, request.gpu)
    found.sum[~np.isfinite(found.sums).all(axis=-1)] = np.nan
    whole = empty_partial((len(warp_steps), *q.shape))
    for field, value in zip(whole, found, strict=True):
        field[busy] = value.swapaxes(0, 1)
    return whole
