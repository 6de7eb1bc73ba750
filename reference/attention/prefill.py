"""Attention for many queries, in the order of kernels/attention/prefill."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..elementary import exp2_of_negative, polynomial
from ..floats import F16, F32, fma, padded
from ..gpu import Gpu, ceil_div
from ..kv.formats import ring_start_at
from ..slabs import slabs
from ..sums import tensor_core_dot
from .plans import PREFILL_ROWS, PromptPlan
from .request import Request
from .softmax import EMPTY_MAX, Partial, empty_partial, in_turn, sum_across

_ELEMENTS_AT_ONCE = 1 << 22
_SLACK = np.float32(4)
# Of degree four, with the least largest relative error from 2^f on [-1/2, 1/2].
_EXP2 = [
    float.fromhex(c) for c in ("0x1.3a02ccp-7", "0x1.c9fc46p-5", "0x1.ec0378p-3", "0x1.62e12cp-1")
]


def _octaves(dtype: np.dtype) -> tuple[np.float32, np.float32]:
    """The kernel's RowSoftmax's HIGHEST and RANGE."""
    highest = np.float32(15) if dtype == F16 else _SLACK
    return highest, 127 + highest


def gain_of(factor: np.float32, dtype: np.dtype) -> np.float32:
    """From a product to RowSoftmax's units. It is never zero, so that a mask stays infinite."""
    return max(abs(factor) / _octaves(dtype)[1], np.finfo(F32).smallest_subnormal)


def weight_at(depth: np.ndarray, dtype: np.dtype) -> np.ndarray:
    highest, span = _octaves(dtype)
    whole = np.rint(highest - depth.astype(float) * span).astype(F32)
    power = polynomial([*_EXP2, 1], fma(depth, -span, highest - whole))
    return (power.view(np.int32) + (whole.astype(np.int32) << 23)).view(F32)


def partials(
    rows: np.ndarray, ends: np.ndarray, request: Request, plan: PromptPlan
) -> Iterator[tuple[slice, slice, Partial]]:
    """For some of the heads and a work item's rows [kv_heads, rows, width] at a time."""
    length, factor, size = request.length, request.factor, plan.tile_tokens
    splits = min(plan.splits, ceil_div(length, size))
    rows, gain = -rows if factor < 0 else rows, gain_of(factor, rows.dtype)
    for heads in slabs(len(rows), length * rows.shape[-1], _ELEMENTS_AT_ONCE):
        dense = request.view.dense_rows(request.number, heads)
        for some in slabs(len(ends), most=PREFILL_ROWS):
            (keys, values), is_visible = _entries(dense, request, heads, ends[some])
            q = rows[heads, some]
            found = empty_partial((splits, *q.shape))
            for split in range(splits):
                starts = range(split * size, keys.shape[1], splits * size)
                tiles = (_tile(at, size, keys, values, is_visible) for at in starts)
                for field, value in zip(found, _mainloop(q, tiles, gain, request.gpu), strict=True):
                    field[split] = value
            yield heads, some, found


def _entries(
    dense: list[np.ndarray], request: Request, heads: slice, ends: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """A work item's keys and values as work.cuh lists them, and which of them each row sees."""
    longest, mask = ends.max(), request.mask
    if request.exact is None:
        return [side[:, :longest] for side in dense], mask.is_visible(np.arange(longest), ends)
    ring_starts = ring_start_at(ends[:, None])
    early, late = np.arange(min(ring_starts.max(), longest)), np.arange(ring_starts.min(), longest)
    pairs = zip(dense, request.exact.at(heads, late), strict=True)
    entries = [np.concatenate([side[:, : len(early)], exact], axis=1) for side, exact in pairs]
    is_taken = np.hstack([early < ring_starts, late >= ring_starts])
    return entries, mask.is_visible(np.r_[early, late], ends) & is_taken


def _tile(
    first: int, size: int, keys: np.ndarray, values: np.ndarray, is_visible: np.ndarray
) -> list[np.ndarray]:
    """The same for one tile, each with the entries last."""
    by_entry = keys.swapaxes(1, 2), values.swapaxes(1, 2), is_visible
    return [padded(array[..., first : first + size], size) for array in by_entry]


def _mainloop(
    q: np.ndarray, tiles: Iterable[list[np.ndarray]], gain: np.float32, gpu: Gpu
) -> Partial:
    highest, span = _octaves(q.dtype)
    ceiling, sums = np.full((*q.shape[:-1], 1), EMPTY_MAX), np.zeros(q.shape, F32)
    lane_sums = np.zeros((*q.shape[:-1], 4), F32)
    for keys, values, is_visible in tiles:
        products = np.where(is_visible, tensor_core_dot(q, keys.swapaxes(1, 2), gpu=gpu), -np.inf)
        exact = products.max(axis=-1, keepdims=True).astype(float) * gain
        peak = exact.astype(F32)
        peak = np.where(peak > exact, np.nextafter(peak, -np.inf), peak)
        earlier, ceiling = ceiling, np.where(peak <= ceiling, ceiling, peak + _SLACK / span)
        rescale = exp2_of_negative((earlier - ceiling) * span)
        weights = weight_at(np.fmax(fma(products, -gain, ceiling), 0).clip(max=1), q.dtype)
        lane_sums *= rescale
        for tokens in in_turn(is_visible.shape[-1], 4, 2).T:
            lane_sums += weights[..., tokens]
        is_non_finite = ~np.isfinite(values).all(axis=1, keepdims=True)
        lane_sums[(is_non_finite & is_visible).any(axis=-1)] = np.nan
        sums = tensor_core_dot(
            weights.astype(q.dtype), np.where(is_non_finite, 0, values), sums * rescale, gpu=gpu
        )
    largest = np.maximum(fma(ceiling[..., 0], span, -highest), EMPTY_MAX)
    is_finite = np.isfinite(largest) & np.isfinite(sums).all(axis=-1)
    return Partial(largest, np.where(is_finite, sum_across(lane_sums), np.nan), sums)
