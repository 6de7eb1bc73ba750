"""Attention for few queries, in the order of kernels/turboquant/attend."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from ..attention import Part, Step, concatenated, in_turn, nothing, online_softmax, sum_across
from ..elementary import exp2_of_negative
from ..floats import F32
from ..gpu import ceil_div
from ..slabs import slabs
from .cache import Cache, History
from .layout import GROUP, PAGE_TOKENS, QJL, SINKS, pages_at
from .plans import RING_STEPS, Plan, step_tokens, steps_at
from .readers import ExactReader, PageReader, Reader, RegionReader

# These bound the temporaries, and spare a causal chunk most of its masked scores.
_ELEMENTS_AT_ONCE, _MOST_ROWS = 1 << 22, 256


def parts(
    rows: np.ndarray,
    seen: np.ndarray,
    cache: Cache,
    request: int,
    history: History | None,
    cut: Plan,
    factor: np.float32,
) -> Iterator[tuple[slice, slice, Part]]:
    """For some of the heads and some of the rows [kv_heads, rows, width] at a time."""
    layout, length = cache.layout, int(cache.lengths[request])
    kv_heads, width = layout.kv_heads, layout.width
    steps = steps_at(layout, length)
    head_count = min(kv_heads, max(1, _ELEMENTS_AT_ONCE // (length * width + 1)))
    per_row = head_count * max(length, cut.splits(steps) * cut.team * width)
    row_count = min(_MOST_ROWS, max(1, _ELEMENTS_AT_ONCE // per_row))
    for heads in slabs(kv_heads, most=head_count):
        reader = _reader(cache, request, heads)
        for some in slabs(len(seen), most=row_count):
            found = _split_parts(reader, cache, rows[heads, some], seen[some], cut, steps, factor)
            if history:
                exact = _exact_parts(history, heads, rows[heads, some], seen[some], cut, factor)
                found = concatenated(exact, found)
            yield heads, some, found


def _reader(cache: Cache, request: int, heads: slice) -> Reader:
    stored = {name: view[heads] for name, view in cache.used(request).items()}
    if cache.layout.has_pages:
        return PageReader(stored, int(cache.layout.bits), cache.flips)
    if cache.layout.bits == QJL:
        return RegionReader(stored, cache.flips)
    return ExactReader([rows.view(cache.dtype) for rows in stored.values()])


def _split_parts(
    reader: Reader,
    cache: Cache,
    q: np.ndarray,
    seen: np.ndarray,
    cut: Plan,
    steps: int,
    factor: np.float32,
) -> Part:
    """A part [heads, rows] for each split."""
    ends = pages_at(seen) * PAGE_TOKENS if cache.layout.has_pages else seen
    last, size = steps_at(cache.layout, int(seen[-1])), step_tokens(cache.layout)
    splits, busy = cut.splits(steps), min(cut.splits(steps), steps)
    walks = [
        range(split + rank * splits, last, cut.team * splits)
        for rank in range(cut.team)
        for split in range(busy)
    ]
    is_seen = np.arange(ends[-1]) < ends[:, None]
    lanes = in_turn(size, 8)
    if cut.rows == 4 and size == PAGE_TOKENS:  # idle columns take the second tile
        lanes = lanes.reshape(16, 2)
    warps = _walk(reader, q, factor, is_seen, walks, lanes)
    by_rank = Part(*(field.reshape(cut.team, busy, *field.shape[1:]) for field in warps))
    top = np.fmax.reduce(by_rank.top)
    shrink = exp2_of_negative(by_rank.top - top) if cut.team > 1 else np.ones_like(by_rank.top)
    totals = np.zeros((*top.shape, 16), F32)
    totals[..., : cut.team] = np.moveaxis(by_rank.total * shrink, 0, -1)
    sums = by_rank.sums * shrink[..., None]
    even, odd = (sum(sums[parity::2], np.zeros_like(sums[0])) for parity in range(2))
    return Part(top, sum_across(totals), reader.rotated_back(even + odd))


def _exact_parts(
    history: History, heads: slice, q: np.ndarray, seen: np.ndarray, cut: Plan, factor: np.float32
) -> Part:
    """The ring's steps go round the first four parts, and the sinks to the next."""
    ring = range(2 * pages_at(int(seen[0])), ceil_div(int(seen[-1]) - SINKS, GROUP))
    positions = np.r_[:GROUP, SINKS + ring.start * GROUP : SINKS + ring.stop * GROUP]
    oldest, ends = SINKS + pages_at(seen[:, None]) * PAGE_TOKENS, seen[:, None]
    is_sink = np.arange(len(positions)) < GROUP
    is_seen = (positions < ends) & np.where(is_sink, positions < SINKS, positions >= oldest)
    walks: list[list[int]] = [[] for _ in range(cut.exact_splits)]
    if not seen[-1]:
        is_seen, positions = is_seen[:, :0], positions[:0]
    else:
        walks[RING_STEPS % cut.exact_splits].append(0)
    for index, step in enumerate(ring):
        walks[step % min(cut.exact_splits, RING_STEPS)].append(1 + index)
    return _walk(
        ExactReader(history.at(heads, positions)), q, factor, is_seen, walks, in_turn(GROUP, 8)
    )


def _walk(
    reader: Reader,
    q: np.ndarray,
    factor: np.float32,
    is_seen: np.ndarray,
    walks: Sequence[Sequence[int]],
    lanes: np.ndarray,
) -> Part:
    """A part [heads, rows] for each walk, which lists a warp's steps."""
    count, size = is_seen.shape[-1], lanes.size
    values, scales = reader.values[:, :count], reader.scales[:, :count]
    is_harmful = ~(np.isfinite(values).all(axis=-1) & np.isfinite(scales))
    scores = np.where(is_harmful[:, None], np.nan, reader.scores(q, factor, count))
    scores = np.where(is_seen, scores, -np.inf)
    busy = [index for index, walk in enumerate(walks) if walk]

    def steps() -> Iterator[Step]:
        for numbers in zip_longest(*(walks[index] for index in busy), fillvalue=count):
            tokens = np.array(numbers)[:, None] * size + np.arange(size)
            exists, tokens = tokens < count, tokens.clip(max=count - 1)
            is_harmless = ~is_harmful[:, tokens]
            yield Step(
                np.where(exists, scores[:, :, tokens], -np.inf).swapaxes(1, 2),
                np.where(is_harmless[..., None], values[:, tokens], 0),
                np.where(is_harmless, scales[:, tokens], 0),
            )

    walked = online_softmax(steps(), (len(q), len(busy), *q.shape[1:]), reader.dtype, lanes)
    walked.total[~np.isfinite(walked.sums).all(axis=-1)] = np.nan
    parts = nothing((len(walks), *q.shape))
    for field, value in zip(parts, walked, strict=True):
        field[busy] = value.swapaxes(0, 1)
    return parts
