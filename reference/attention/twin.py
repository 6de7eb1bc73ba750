"""Attention over a pool of KV blocks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..floats import F32, padded
from ..gpu import H100, Gpu, round_up
from ..kv.batch import Request
from ..kv.formats import Reader
from ..kv.ring import SPARE_TOKENS, ExactRange, Slot
from ..kv.view import Sequence, View
from ..slabs import slabs
from .mask import CAUSAL, Mask, SoftCap
from .order import TILE_TOKENS, chains_of, in_order
from .softmax import Partial, empty_partial, factor_of, merged, of_sinks, results

# These bound the temporaries, and spare a causal chunk most of its masked scores.
_ELEMENTS_AT_ONCE, _MOST_QUERIES = 1 << 22, 128


class _Scoring(NamedTuple):
    mask: Mask
    factor: np.float32
    cap: SoftCap | None
    gpu: Gpu
    chains: int


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    view: View,
    requests: Iterable[Request],
    *,
    k: np.ndarray | None = None,
    v: np.ndarray | None = None,
    mask: Mask = CAUSAL,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    chains: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [tokens, heads, head_dim] and its log-sum-exp. Writes k and v if given.

    chains: those of a pool with more KV heads, so that some of its heads can be followed alone.
    """
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.full(q.shape[:-1], -np.inf, F32)
    factor = factor_of(q.shape[-1] ** -0.5 if scale is None else scale)
    cap, chains = (
        SoftCap.of(softcap) if softcap else None,
        chains or chains_of(view.geometry.kv_heads),
    )
    scoring = _Scoring(mask, factor, cap, gpu, chains)
    form, sequences = view.geometry.format, view.sequences(requests, k, v)
    for sequence in sequences if k is not None else ():
        form.append(sequence, gpu)
    for sequence in sequences:
        tokens = sequence.request.tokens
        whole = _of_request(form.rows_of(q[tokens], view.dtype), sequence, scoring)
        if sinks is not None:
            whole = merged(whole, of_sinks(sinks))
        whole.sum[~np.isfinite(whole.sums).all(axis=-1)] = np.nan
        rows, lse[tokens] = results(whole, output.dtype)
        output[tokens] = rows[..., : q.shape[-1]]
        if k is not None and form.has_ring:
            Slot(sequence).advance()
    return output, lse


def _of_request(q: np.ndarray, sequence: Sequence, scoring: _Scoring) -> Partial:
    """[tokens, heads], for queries [heads, tokens, width]."""
    form, _, _, kv_heads, _ = sequence.view.geometry
    (heads, count, width), ratio = q.shape, len(q) // kv_heads
    whole = empty_partial((count, heads, width))
    begins, ends = scoring.mask.visible_to(sequence.request)
    lows, highs = form.stored(begins, ends)
    first, end = lows[0] // TILE_TOKENS * TILE_TOKENS, highs[-1]
    for some_heads in slabs(kv_heads, max(end - first, 0) * width, _ELEMENTS_AT_ONCE):
        own = sequence._replace(heads=some_heads)
        reader = form.reader(own, range(first, end)) if first < end else None
        query_heads = slice(some_heads.start * ratio, some_heads.stop * ratio)
        per_query = (query_heads.stop - query_heads.start) * max(end - first, width)
        most = min(_ELEMENTS_AT_ONCE // per_query + 1, _MOST_QUERIES)
        for some in slabs(count, most=min(most, SPARE_TOKENS) if form.has_ring else most):
            rows = q[query_heads, some].reshape(some_heads.stop - some_heads.start, -1, width)
            low, high, begin, stop = (np.tile(a[some], ratio) for a in (lows, highs, begins, ends))
            found = empty_partial(rows.shape)
            if reader and low[0] < high[-1]:
                found = _of_blocks(rows, reader, first, low, high, scoring)
            if form.has_ring:
                found = merged(found, _of_exact(rows, own, begin, stop, scoring))
            by_head = (f.reshape(-1, some.stop - some.start, *f.shape[2:]) for f in found)
            whole.put((some, query_heads), Partial(*(f.swapaxes(0, 1) for f in by_head)))
    return whole


def _of_blocks(
    q: np.ndarray,
    reader: Reader,
    first: int,
    begins: np.ndarray,
    ends: np.ndarray,
    scoring: _Scoring,
) -> Partial:
    """The reader's tokens start at position `first`."""
    first_tile = begins[0] // TILE_TOKENS
    positions = np.arange(first_tile * TILE_TOKENS, ends[-1])
    is_visible = (positions >= begins[:, None]) & (positions < ends[:, None])
    tokens = slice(positions[0] - first, ends[-1] - first)
    found = _of_tokens(q, reader, tokens, is_visible, scoring, first_tile)
    return found._replace(sums=reader.rotated_back(found.sums))


def _of_exact(
    q: np.ndarray, sequence: Sequence, begins: np.ndarray, ends: np.ndarray, scoring: _Scoring
) -> Partial:
    """The exact tokens are one more tile, with the rows of a slot."""
    slot, seen = Slot(sequence), ExactRange(begins, ends)
    rows = slot.tokens(seen.positions)
    if not slot.serves(scoring.mask.shortest(sequence.request)):
        rows = np.full_like(rows, np.nan)
    return _of_tokens(q, Reader(*rows), slice(None), seen.is_visible, scoring)


def _of_tokens(
    q: np.ndarray,
    reader: Reader,
    tokens: slice,
    is_visible: np.ndarray,
    scoring: _Scoring,
    first_tile: int = 0,
) -> Partial:
    scores = reader.scores(q, scoring.factor, tokens, scoring.gpu)
    scores = scoring.cap(scores) if scoring.cap else scores
    count, size = scores.shape[-1], round_up(scores.shape[-1], TILE_TOKENS)
    masked = np.full((*scores.shape[:-1], size), -np.inf, F32)
    np.copyto(masked[..., :count], scores, where=is_visible)
    values = padded(reader.values[:, tokens].swapaxes(1, 2), size).swapaxes(1, 2)
    scales = None if reader.scales is None else padded(reader.scales[:, tokens], size)
    # A value that is not finite spoils the queries that see it, and no others.
    is_spoiled = ~np.isfinite(values).all(axis=-1)
    if scales is not None:
        is_spoiled |= ~np.isfinite(scales)
        scales[is_spoiled] = 0
    if is_spoiled.any():
        values[is_spoiled] = 0
        masked[..., :count][is_spoiled[:, None, :count] & is_visible] = np.nan
    return in_order(masked, values, scales, reader.dtype, scoring.gpu, first_tile, scoring.chains)
