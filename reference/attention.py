"""The online softmax and the joining of its parts, as in kernels/attention."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .elementary import LOG2_E, exp2_of_negative, log_of_scaled
from .floats import F32, fma, round_to
from .gpu import Gpu
from .slabs import in_slabs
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
    """[..., tokens, width]; finite where a token is masked."""
    scales: np.ndarray | None = None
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
    steps: Iterable[Step],
    shape: tuple[int, ...],
    dtype: DTypeLike,
    lanes: np.ndarray,
    slack: float = 0,
) -> Part:
    """Sums of this shape, [..., queries, width], with weights rounded to `dtype`.

    Several lanes share a query's total. Each row of `lanes` lists one's tokens of a step, in order.
    The top rises only when it is exceeded by more than `slack`.
    """
    top, sums = np.full((*shape[:-1], 1), NO_TOP), np.zeros(shape, F32)
    totals = np.zeros((*shape[:-1], len(lanes)), F32)
    for scores, values, scales in steps:
        peak = np.fmax.reduce(scores, axis=-1, keepdims=True)
        earlier, top = top, np.where(peak > top + slack, peak, top)
        shrink, weights = exp2_of_negative(earlier - top), exp2_of_negative(scores - top)
        totals = totals * shrink
        for tokens in lanes.T:
            totals += weights[..., tokens]
        rounded = (weights if scales is None else weights * scales[..., None, :]).astype(dtype)
        sums = tensor_core_dot(rounded, values.swapaxes(-1, -2), sums * shrink)
    return Part(top[..., 0], sum_across(totals), sums)


def in_turn(tokens: int, lanes: int, run: int = 1) -> np.ndarray:
    """The `lanes` of `online_softmax`, if they take runs of tokens in turn."""
    return np.arange(tokens).reshape(-1, lanes, run).swapaxes(0, 1).reshape(lanes, -1)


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
def closed(top: np.ndarray, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor of the sums, and the log-sum-exp."""
    lse = np.where(total == 0, -np.inf, log_of_scaled(total, top))
    return np.where(total == 0, 0, 1 / total), round_to(lse, F32)


@np.errstate(all="ignore")
def results(whole: Part, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The output and the log-sum-exp."""
    inverse, lse = closed(whole.top, whole.total)
    return round_to(whole.sums * inverse[..., None], dtype), lse


@np.errstate(over="ignore")
def merge(
    outputs: Sequence[np.ndarray] | np.ndarray,
    lses: Sequence[np.ndarray] | np.ndarray,
    *,
    dtype: DTypeLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Joins results over separate tokens: outputs [parts, ..., d] and lses [parts, ...]."""
    outputs, lses = np.asarray(outputs), np.asarray(lses)

    def of(rows: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, logs = np.moveaxis(rows, -2, 0), np.moveaxis(logs, -1, 0)
        is_empty = logs == -np.inf
        sums = np.where(is_empty[..., None], 0, rows.astype(F32))
        whole = join(Part(np.where(is_empty, NO_TOP, logs * LOG2_E), (~is_empty).astype(F32), sums))
        return results(whole, outputs.dtype if dtype is None else dtype)

    by_query = np.moveaxis(outputs, 0, -2), np.moveaxis(lses, 0, -1)
    return in_slabs(of, lses.shape[1:], outputs.shape[-1], *by_query)
