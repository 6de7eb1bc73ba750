"""Attention over the FP8 cache. The order of its sums is the specification of every kernel.

A score is the pairwise sum of one chain of tensor-core steps for each range of the dimensions. Each
selection's rows are cut into tiles, and one online softmax takes all the tiles in order. The sink
is merged last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..attention import softmax
from ..floats import BF16, F32, fma, padded, round_to
from ..gpu import H100, Gpu, round_up
from ..sums import tensor_core_dot
from .gathers import read_rows
from .places import MAX_POSITIONS, MISSING, NONE, ROLLED_BACK, find

TILE_ROWS = 32
SLICE = 64
"""Zeros fill up a row's codes, and its RoPE values, to a multiple of this."""
RANGE_DIMS = 128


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


def planned_rows(selection: Window | TopK) -> int:
    """Of each query, valid or not."""
    if isinstance(selection, Window):
        return selection.size or selection.codes.shape[1]
    return selection.indices.shape[-1]


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    *selections: Selection,
    sinks: np.ndarray | None = None,
    scale: float | None = None,
    inverse_rope: Sequence[np.ndarray] | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [..., heads, D] and its log-sum-exp. Of `gpu`, only the rule matters."""
    *queries, heads, head_dim = q.shape
    ordered, code_dims = sorted(selections, key=comes_last), selections[0].codes.shape[-1]
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.zeros(q.shape[:-1], F32)
    if not q.size:
        return output, lse
    factor = softmax.factor_of(head_dim**-0.5 if scale is None else scale)
    sink = softmax.of_sinks(np.full(heads, -np.inf) if sinks is None else sinks)

    for query in np.ndindex(*queries):
        each = (_tiles(chosen, places_of(chosen, query)) for chosen in ordered)
        tiles, valid = map(np.concatenate, zip(*each, strict=True))
        products = _products(q[query].astype(BF16), tiles, code_dims, gpu)
        scores = np.where(valid[:, None], products * factor, -np.inf)
        chain = softmax.empty_chain((heads, head_dim))
        for own_scores, rows in zip(scores, tiles, strict=True):
            chain = softmax.updated(chain, own_scores, rows, BF16, gpu)
        values, lse[query] = softmax.results(softmax.merged(softmax.gathered(chain), sink), F32)
        if inverse_rope is not None:
            _inverse_rope(values[:, code_dims:], query, *inverse_rope)
        output[query] = round_to(values, output.dtype)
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


def _products(q: np.ndarray, tiles: np.ndarray, code_dims: int, gpu: Gpu) -> np.ndarray:
    """[tiles, heads, TILE_ROWS], for q [heads, D]."""

    def ranges(x: np.ndarray) -> list[np.ndarray]:
        parts = np.split(x, [code_dims], axis=-1)
        x = np.concatenate([padded(part, round_up(part.shape[-1], SLICE)) for part in parts], -1)
        return [x[..., first : first + RANGE_DIMS] for first in range(0, x.shape[-1], RANGE_DIMS)]

    chains = [tensor_core_dot(a, b, gpu=gpu) for a, b in zip(ranges(q), ranges(tiles), strict=True)]
    return softmax.sum_across(np.stack(chains, axis=-1))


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
