"""Attention for many queries, in the order of kernels/turboquant/prompt."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..attention import NO_TOP, Part, in_turn, nothing, sum_across
from ..elementary import exp2_of_negative, polynomial
from ..floats import F16, F32, fma, padded
from ..gpu import ceil_div
from ..slabs import slabs
from ..sums import tensor_core_dot
from .cache import Cache, History
from .layout import PAGE_TOKENS, SINKS, pages_at
from .plans import PROMPT_ROWS, PromptPlan

_ELEMENTS_AT_ONCE = 1 << 22
_SLACK = np.float32(4)
# Of degree four, with the least largest relative error from 2^f on [-1/2, 1/2].
_EXP2 = [
    float.fromhex(c) for c in ("0x1.3a02ccp-7", "0x1.c9fc46p-5", "0x1.ec0378p-3", "0x1.62e12cp-1")
]


def _octaves(dtype: np.dtype) -> tuple[np.float32, np.float32]:
    """weights.cuh's HIGHEST and RANGE."""
    highest = np.float32(15) if dtype == F16 else _SLACK
    return highest, 127 + highest


def gain_of(factor: np.float32, dtype: np.dtype) -> np.float32:
    """From a product to weights.cuh's units. It is never zero, so that a mask stays infinite."""
    return max(abs(factor) / _octaves(dtype)[1], np.finfo(F32).smallest_subnormal)


def weight_at(depth: np.ndarray, dtype: np.dtype) -> np.ndarray:
    highest, span = _octaves(dtype)
    whole = np.rint(highest - depth.astype(float) * span).astype(F32)
    power = polynomial([*_EXP2, 1], fma(depth, -span, highest - whole))
    return (power.view(np.int32) + (whole.astype(np.int32) << 23)).view(F32)


def parts(
    rows: np.ndarray,
    seen: np.ndarray,
    cache: Cache,
    request: int,
    history: History | None,
    cut: PromptPlan,
    factor: np.float32,
) -> Iterator[tuple[slice, slice, Part]]:
    """For some of the heads and a job's rows [kv_heads, rows, width] at a time."""
    length, size = int(cache.lengths[request]), cut.tile_tokens
    splits = min(cut.splits, ceil_div(length, size))
    rows, gain = -rows if factor < 0 else rows, gain_of(factor, rows.dtype)
    for heads in slabs(len(rows), length * rows.shape[-1], _ELEMENTS_AT_ONCE):
        decoded = cache.narrow(request, heads)
        for some in slabs(len(seen), most=PROMPT_ROWS):
            (keys, values), is_seen = _entries(decoded, history, heads, seen[some, None])
            q = rows[heads, some]
            found = nothing((splits, *q.shape))
            for split in range(splits):
                starts = range(split * size, keys.shape[1], splits * size)
                tiles = (_tile(at, size, keys, values, is_seen) for at in starts)
                for field, value in zip(found, _attend(q, tiles, gain), strict=True):
                    field[split] = value
            yield heads, some, found


def _entries(
    decoded: list[np.ndarray], history: History | None, heads: slice, seen: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """A job's keys and values as job.cuh lists them, and which of them each row sees."""
    longest = seen.max()
    if history is None:
        return [side[:, :longest] for side in decoded], np.arange(longest) < seen
    settled = np.minimum(SINKS + pages_at(seen) * PAGE_TOKENS, seen)
    early = np.arange(settled.max())
    late = np.arange(SINKS + pages_at(seen.min()) * PAGE_TOKENS, longest)
    pairs = zip(decoded, history.at(heads, late), strict=True)
    entries = [np.concatenate([side[:, : len(early)], exact], axis=1) for side, exact in pairs]
    return entries, np.hstack([early < settled, (late >= settled) & (late < seen)])


def _tile(
    first: int, size: int, keys: np.ndarray, values: np.ndarray, is_seen: np.ndarray
) -> list[np.ndarray]:
    """The same for one tile, each with the entries last."""
    by_entry = keys.swapaxes(1, 2), values.swapaxes(1, 2), is_seen
    return [padded(array[..., first : first + size], size) for array in by_entry]


def _attend(q: np.ndarray, tiles: Iterable[list[np.ndarray]], gain: np.float32) -> Part:
    highest, span = _octaves(q.dtype)
    ceiling, sums = np.full((*q.shape[:-1], 1), NO_TOP), np.zeros(q.shape, F32)
    totals = np.zeros((*q.shape[:-1], 4), F32)
    for keys, values, is_seen in tiles:
        products = np.where(is_seen, tensor_core_dot(q, keys.swapaxes(1, 2)), -np.inf)
        exact = products.max(axis=-1, keepdims=True).astype(float) * gain
        peak = exact.astype(F32)
        peak = np.where(peak > exact, np.nextafter(peak, -np.inf), peak)
        earlier, ceiling = ceiling, np.where(peak <= ceiling, ceiling, peak + _SLACK / span)
        shrink = exp2_of_negative((earlier - ceiling) * span)
        weights = weight_at(np.fmax(fma(products, -gain, ceiling), 0).clip(max=1), q.dtype)
        totals *= shrink
        for tokens in in_turn(is_seen.shape[-1], 4, 2).T:
            totals += weights[..., tokens]
        is_harmful = ~np.isfinite(values).all(axis=1, keepdims=True)
        totals[(is_harmful & is_seen).any(axis=-1)] = np.nan
        sums = tensor_core_dot(
            weights.astype(q.dtype), np.where(is_harmful, 0, values), sums * shrink
        )
    top = np.maximum(fma(ceiling[..., 0], span, -highest), NO_TOP)
    is_finite = np.isfinite(top) & np.isfinite(sums).all(axis=-1)
    return Part(top, np.where(is_finite, sum_across(totals), np.nan), sums)
