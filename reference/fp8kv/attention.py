"""Attention over the FP8 cache, in the order of kernels/fp8kv/attention."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..attention.softmax import (
    Partial,
    Step,
    factor_of,
    in_turn,
    normalizers,
    online_softmax,
    sum_across,
)
from ..elementary import LOG2_E, exp2_of_negative
from ..floats import BF16, F32, fma, padded, round_to
from ..gpu import H100, Gpu, round_up
from ..kv.formats import slice_order
from ..sums import tensor_core_dot
from . import plans
from .gathers import read_rows
from .places import MAX_POSITIONS, MISSING, NONE, ROLLED_BACK, find
from .plans import SLICE, TILE_ROWS, USUAL_ENTRIES, Plan

_SLACK = 8


class Window(NamedTuple):
    """The rows of `gather_window`, or those of the `size` positions up to each query's own."""

    codes: Any
    rope: Any
    scales: Any
    held_positions: Any
    slots: Any
    positions: Any = None
    size: int | None = None


class TopK(NamedTuple):
    """The rows of `gather_top_k`."""

    codes: Any
    rope: Any
    scales: Any
    block_table: Any
    indices: Any
    entry_counts: Any = None


class All(NamedTuple):
    """The rows of `gather_all`."""

    codes: Any
    rope: Any
    scales: Any
    block_table: Any
    block_lens: Any
    entry_counts: Any = None


Selection = Window | TopK | All


def comes_last(selection: Selection) -> bool:
    """A table's width must not move the tiles of another selection."""
    return isinstance(selection, All)


def planned_rows(selection: Selection) -> int:
    if isinstance(selection, Window):
        return selection.size or selection.codes.shape[1]
    return selection.indices.shape[-1] if isinstance(selection, TopK) else USUAL_ENTRIES


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    *selections: Selection,
    sinks: np.ndarray | None = None,
    scale: float | None = None,
    inverse_rope: Sequence[np.ndarray] | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    plan: Plan | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [..., heads, D] and its log-sum-exp.

    `plan` replaces the plan, so that a few queries of a larger call can be followed by themselves.
    The sums still follow the rule of `gpu`.
    """
    *queries, heads, head_dim = q.shape
    ordered, code_dims = sorted(selections, key=comes_last), selections[0].codes.shape[-1]
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.zeros(q.shape[:-1], F32)
    if not q.size:
        return output, lse
    dims = code_dims, head_dim - code_dims
    plan = plan or plans.plan(
        lse.size // heads, heads, tuple(map(planned_rows, ordered)), dims, gpu=gpu
    )
    factor = factor_of(head_dim**-0.5 if scale is None else scale)
    sink = np.full(heads, -np.inf, F32) if sinks is None else sinks.astype(F32) * LOG2_E
    sink = np.minimum(sink, np.finfo(F32).max)

    for query in np.ndindex(*queries):
        each = (_tiles(chosen, places_of(chosen, query)) for chosen in ordered)
        rows, valid = map(np.concatenate, zip(*each, strict=True))
        partials = _partials(q[query].astype(BF16), rows, valid, code_dims, factor, plan, gpu)
        sums, lse[query] = _merged(partials, sink)
        if inverse_rope is not None:
            _inverse_rope(sums[:, code_dims:], query, *inverse_rope)
        output[query] = round_to(sums, output.dtype)
    return output, lse


def _own(array: Any, query: tuple[int, ...], inner: int = 0) -> Any:
    """A query's part of an array whose leading axes are some of the queries'."""
    return None if array is None else array[(*query[: array.ndim - inner], ...)]


def places_of(selection: Selection, query: tuple[int, ...]) -> np.ndarray:
    """Of each of a query's rows. Unlike in `gather_all`, no row moves up."""
    if isinstance(selection, Window):
        return _window_places(selection, query)
    shape, table = selection.codes.shape, _own(selection.block_table, query, 1)
    count = _saturated(_own(selection.entry_counts, query))
    if isinstance(selection, TopK):
        indices = _saturated(_own(selection.indices, query, 1))
    else:
        indices = np.arange(_own(selection.block_lens, query).clip(0, len(table) + 1) * shape[1])
    return np.where(count is None or indices < count, find(shape, table, indices), NONE)


def _saturated(integers: Any) -> Any:
    """As the kernels read them."""
    if integers is None:
        return None
    wide = integers.astype(np.int64)
    return np.where(wide < -MAX_POSITIONS, -1, np.minimum(wide, MAX_POSITIONS - 1))


def _window_places(window: Window, query: tuple[int, ...]) -> np.ndarray:
    """Row r is the position that equals r modulo the size, so spare rows change nothing."""
    shape, size = window.codes.shape, planned_rows(window)
    rows, position = np.arange(size), _saturated(_own(window.positions, query))
    entries = rows
    if size < shape[1]:
        entries = np.where(rows <= position, (position - (position - rows) % size) % shape[1], -1)
    places = find(shape, _own(window.slots, query)[None], entries)
    held = _saturated(window.held_positions.flat[places.clip(0)]) if shape[0] else places
    is_gone, is_seen = held == ROLLED_BACK, held >= 0
    if position is not None:
        is_gone = (is_gone | (held > position)) & (rows <= position)
        is_seen &= (held <= position) & (position - held < size)
    return np.select([places < 0, is_gone, is_seen], [places, MISSING, places], NONE)


def _tiles(selection: Selection, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows [tiles, TILE_ROWS, D] as a gather gives them, and which count. Missing ones are NaN."""
    places = np.pad(places, (0, -len(places) % TILE_ROWS), constant_values=NONE)
    places = places.reshape(-1, TILE_ROWS)
    rows = read_rows(*selection[:3], places, places >= 0).astype(F32)
    rows[places == MISSING, : selection.codes.shape[-1]] = np.nan
    return rows, places != NONE


def _slices(x: np.ndarray, code_dims: int) -> Iterator[np.ndarray]:
    """Of mma.cu, in its instructions' order of k. Each lane of a quad has 16 dimensions."""
    order = slice_order(SLICE, run=SLICE // 4)
    for part in np.split(x, [code_dims], axis=-1):
        for first in range(0, part.shape[-1], SLICE):
            yield padded(part[..., first : first + SLICE], SLICE)[..., order]


def _partials(
    q: np.ndarray,
    rows: np.ndarray,
    valid: np.ndarray,
    code_dims: int,
    factor: np.float32,
    plan: Plan,
    gpu: Gpu,
) -> Partial:
    """One for each split, of a query's heads [heads, D]. The splits take the tiles in turn."""
    splits = plan.cluster_splits * plan.block_splits
    rows, valid = (padded(array.T, round_up(len(array), splits)).T for array in (rows, valid))
    if plan.uses_wgmma:
        products, lanes = tensor_core_dot(q, rows, gpu=gpu), 4
    else:
        pairs = zip(_slices(q, code_dims), _slices(rows, code_dims), strict=True)
        first, *others = (tensor_core_dot(*pair, gpu=gpu) for pair in pairs)
        products, lanes = sum(others, first), 16
    scores = np.where(valid[:, None], products * factor, -np.inf)
    steps = (
        Step(scores[i : i + splits], rows[i : i + splits]) for i in range(0, len(rows), splits)
    )
    by_lane = in_turn(TILE_ROWS, lanes, 2)
    return online_softmax(steps, (splits, *q.shape), BF16, by_lane, gpu, _SLACK)


def _merged(partials: Partial, sink: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output and the log-sum-exp, as in cluster_merge.cuh."""
    top = np.fmax(np.fmax.reduce(partials.max), sink)
    weights = exp2_of_negative(partials.max - top)
    total = sum_across(padded((weights * partials.sum).T, 32)) + exp2_of_negative(sink - top)
    inverse, lse = normalizers(top, total)
    output = np.zeros_like(partials.sums[0])
    for factors, sums in zip(weights * inverse, partials.sums, strict=True):
        output = fma(factors[:, None], sums, output)
    return output, lse


def _inverse_rope(
    rope: np.ndarray,
    query: tuple[int, ...],
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray | None = None,
) -> None:
    at = query if positions is None else int(_own(positions, query))
    is_known = isinstance(at, tuple) or 0 <= at < len(cos)
    c, s = (cos[at].astype(F32), sin[at].astype(F32)) if is_known else (np.nan, 0)
    a, b = rope[:, ::2], rope[:, 1::2]
    rope[:, ::2], rope[:, 1::2] = fma(a, c, b * s), fma(b, c, -a * s)
