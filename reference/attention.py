"""The online softmax and the joining of its parts, as in kernels/attention."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .elementary import LOG2_E, exp2_of_negative, log_of_scaled
from .floats import F32, fma, round_to
from .gpu import Gpu
from .sums import tensor_core_dot

NO_TOP = np.finfo(F32).min
_AHEAD = 4
_FEW_SUMS_PER_SM = 256


class Part(NamedTuple):
    """Attention over some of the tokens. Scores are in units of log 2."""

    top: np.ndarray
    """[...]: the largest score."""
    total: np.ndarray
    """[...]: of the weights 2^(score - top)."""
    sums: np.ndarray
    """[..., width]: of the weighted values."""


class Step(NamedTuple):
    """The tokens that a warp weighs at once."""

    scores: np.ndarray
    """[..., queries, tokens]; minus infinity where a token is masked."""
    values: np.ndarray
    """[..., tokens, width], all finite."""
    scales: np.ndarray
    """[..., tokens]: a factor of each value that is applied to its weight instead."""


def factor_of(scale: float) -> np.float32:
    """From a product to a score."""
    return np.float32(scale) * LOG2_E


def sum_across(values: np.ndarray) -> np.ndarray:
    """Over the last axis, as a warp's lanes add: neighbours first."""
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


@np.errstate(all="ignore")
def online_softmax(
    steps: Iterable[Step], shape: tuple[int, ...], dtype: DTypeLike, lanes: int
) -> Part:
    """Sums of this shape, [..., queries, width], with weights rounded to `dtype`.

    So many lanes share a query's total. Each has every eighth token, or of each 16 if there are 16.
    """
    top, sums = np.full((*shape[:-1], 1), NO_TOP), np.zeros(shape, F32)
    totals = np.zeros((*shape[:-1], 8, lanes // 8), F32)
    for scores, values, scales in steps:
        earlier, top = top, np.fmax(top, np.fmax.reduce(scores, axis=-1, keepdims=True))
        shrink, weights = exp2_of_negative(earlier - top), exp2_of_negative(scores - top)
        totals = totals * shrink[..., None]
        by_lane = weights.reshape(*shape[:-1], lanes // 8, -1, 8)
        for own in np.moveaxis(by_lane, -2, 0):
            totals += own.swapaxes(-1, -2)
        rounded = (weights * scales[..., None, :]).astype(dtype)
        sums = tensor_core_dot(rounded, values.swapaxes(-1, -2), sums * shrink)
    total = np.where(np.isfinite(sums).all(axis=-1), sum_across(sum_across(totals)), np.nan)
    return Part(top[..., 0], total, sums)


def nothing(shape: tuple[int, ...]) -> Part:
    """The part of no tokens, with sums of this shape."""
    return Part(np.full(shape[:-1], NO_TOP), np.zeros(shape[:-1], F32), np.zeros(shape, F32))


def concatenated(*parts: Part) -> Part:
    return Part(*map(np.concatenate, zip(*parts, strict=True)))


def join_lanes(sums: int, gpu: Gpu) -> int:
    """A result of few sums has many parts, and they are shared among lanes to save latency."""
    return 8 if sums <= _FEW_SUMS_PER_SM * gpu.sms else 1


@np.errstate(all="ignore")
def join(parts: Part, lanes: int = 1) -> Part:
    """Along the first axis. So many lanes take the parts in turn."""
    count, *shape = parts.sums.shape
    parts = concatenated(parts, nothing((-count % (lanes * _AHEAD), *shape)))
    top, (_, totals, sums) = nothing(tuple(shape)).top, nothing((lanes, *shape))
    for first in range(0, count, lanes * _AHEAD):
        earlier, top = top, np.fmax(top, np.fmax.reduce(parts.top[first : first + lanes * _AHEAD]))
        shrink = exp2_of_negative(earlier - top)
        totals, sums = totals * shrink, sums * shrink[..., None]
        for start in range(first, first + lanes * _AHEAD, lanes):
            taken = Part(*(field[start : start + lanes] for field in parts))
            weights = exp2_of_negative(taken.top - top)
            totals = fma(weights, taken.total, totals)
            sums = fma(weights[..., None], taken.sums, sums)
    return Part(top, *(sum_across(np.moveaxis(field, 0, -1)) for field in (totals, sums)))


@np.errstate(all="ignore")
def results(whole: Part, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The output and the log-sum-exp."""
    is_empty = whole.total == 0
    output = whole.sums * np.where(is_empty, 0, 1 / whole.total)[..., None]
    lse = np.where(is_empty, -np.inf, log_of_scaled(whole.total, whole.top))
    return round_to(output, dtype), round_to(lse, F32)


@np.errstate(over="ignore")
def merge(
    outputs: Sequence[np.ndarray] | np.ndarray,
    lses: Sequence[np.ndarray] | np.ndarray,
    *,
    dtype: DTypeLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Joins results over separate tokens: outputs [parts, ..., d] and lses [parts, ...]."""
    outputs, lses = np.asarray(outputs), np.asarray(lses)
    is_empty = lses == -np.inf
    sums = np.where(is_empty[..., None], 0, outputs.astype(F32))
    whole = join(Part(np.where(is_empty, NO_TOP, lses * LOG2_E), (~is_empty).astype(F32), sums))
    return results(whole, outputs.dtype if dtype is None else dtype)
