"""Attention over a cache, in the order of kernels/turboquant/attend."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import DTypeLike

from ..attention import (
    Part,
    Step,
    concatenated,
    factor_of,
    in_turn,
    join,
    nothing,
    online_softmax,
    results,
    sum_across,
)
from ..elementary import exp2_of_negative
from ..floats import F32
from ..gpu import H100, Gpu, ceil_div
from ..slabs import slabs
from .cache import Cache
from .layout import GROUP, PAGE_TOKENS, QJL, SINKS, pages_at
from .plans import RING_STEPS, Plan, plan, step_tokens, steps_at
from .readers import ExactReader, PageReader, Reader, RegionReader

# These bound the temporaries, and spare a causal chunk most of its masked scores.
_ELEMENTS_AT_ONCE, _MOST_ROWS = 1 << 22, 256


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    cache: Cache,
    *,
    k: np.ndarray | None = None,
    v: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    scale: float | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    cut: Plan | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [batch, tokens, heads, head_dim] and its log-sum-exp. Appends k and v if given.

    `cut` replaces the plan, so that a part of a larger cache can be followed by itself.
    """
    layout = cache.layout
    _, tokens, heads, head_dim = q.shape
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.full(q.shape[:-1], -np.inf, F32)
    cut = cut or plan(layout, max(tokens, 1), heads // layout.kv_heads, gpu=gpu)
    factor = factor_of(head_dim**-0.5 if scale is None else scale)

    befores = cache.lengths.tolist()
    histories = [_History(cache, request) for request in range(layout.batch) if layout.has_pages]
    if k is not None and v is not None:
        cache.append(k, v, counts=counts)
        for request, history in enumerate(histories):
            history.extend(cache.rows_of(k[request]), cache.rows_of(v[request]))

    for request, (before, length) in enumerate(zip(befores, cache.lengths.tolist(), strict=True)):
        seen = np.full(tokens, length) if k is None else np.arange(before, length) + 1
        if len(seen):
            exact = histories[request] if histories else None
            whole = _attend(q[request, : len(seen)], seen, cache, request, exact, cut, factor)
            rows, lse[request, : len(seen)] = results(whole, output.dtype)
            output[request, : len(seen)] = rows[..., :head_dim]
    return output, lse


class _History:
    """The tokens that a chunk's queries see exactly, some of which its append will push out."""

    def __init__(self, cache: Cache, request: int) -> None:
        length = int(cache.lengths[request])
        self.skipped = pages_at(length) * PAGE_TOKENS
        self.rows = cache.exact(request, np.r_[: min(length, SINKS), SINKS + self.skipped : length])

    def extend(self, *fresh: np.ndarray) -> None:
        self.rows = [np.concatenate(pair, axis=1) for pair in zip(self.rows, fresh, strict=True)]

    def at(self, heads: slice, positions: np.ndarray) -> list[np.ndarray]:
        places = np.where(positions < SINKS, positions, positions - self.skipped)
        return [rows[heads].take(places, axis=1, mode="clip") for rows in self.rows]


def _attend(
    q: np.ndarray,
    seen: np.ndarray,
    cache: Cache,
    request: int,
    history: _History | None,
    cut: Plan,
    factor: np.float32,
) -> Part:
    """For one request's queries [tokens, heads, head_dim], each of which sees so many tokens."""
    layout, length = cache.layout, int(cache.lengths[request])
    tokens, kv_heads, width = len(q), layout.kv_heads, layout.width
    group = q.shape[1] // kv_heads
    by_head = cache.rows_of(q).reshape(kv_heads, group, tokens, width).swapaxes(1, 2)
    rows, seen = by_head.reshape(kv_heads, tokens * group, width), seen.repeat(group)
    whole = nothing(rows.shape)

    steps = steps_at(layout, length)
    head_count = min(kv_heads, max(1, _ELEMENTS_AT_ONCE // (length * width + 1)))
    per_row = head_count * max(length, cut.splits(steps) * cut.team * width)
    row_count = min(_MOST_ROWS, max(1, _ELEMENTS_AT_ONCE // per_row))
    for heads in slabs(kv_heads, most=head_count):
        reader = _reader(cache, request, heads)
        for some in slabs(len(seen), most=row_count):
            parts = _split_parts(reader, cache, rows[heads, some], seen[some], cut, steps, factor)
            if history:
                exact = _exact_parts(history, heads, rows[heads, some], seen[some], cut, factor)
                parts = concatenated(exact, parts)
            for field, value in zip(whole, join(parts, cut.join_lanes), strict=True):
                field[heads, some] = value

    def by_token(field: np.ndarray) -> np.ndarray:
        split = field.reshape(kv_heads, tokens, group, *field.shape[2:]).swapaxes(0, 1)
        return split.reshape(tokens, kv_heads * group, *field.shape[2:])

    return Part(*map(by_token, whole))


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
    history: _History, heads: slice, q: np.ndarray, seen: np.ndarray, cut: Plan, factor: np.float32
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
