"""The online softmax and the merge of its partials, as in kernels/attention."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..elementary import LOG2_E, exp2_of_negative, log_of_scaled
from ..floats import F32, fma, round_to
from ..gpu import Gpu
from ..slabs import in_slabs
from ..sums import tensor_core_dot

EMPTY_MAX = np.finfo(F32).min
_AHEAD = 4
_FEW_SUMS_PER_SM = 256


class Partial(NamedTuple):
    """Attention over some of the tokens: a softmax state and sums. Scores are in units of log 2."""

    max: np.ndarray
    """[...]: the largest score."""
    sum: np.ndarray
    """[...]: of the weights 2^(score - max)."""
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
    gpu: Gpu,
    slack: float = 0,
) -> Partial:
    """Sums of this shape, [..., queries, width], with weights rounded to `dtype`.

    Several lanes share a query's sum. Each row of `lanes` lists one's tokens of a step, in order.
    The max rises only when it is exceeded by more than `slack`.
    """
    largest, sums = np.full((*shape[:-1], 1), EMPTY_MAX), np.zeros(shape, F32)
    lane_sums = np.zeros((*shape[:-1], len(lanes)), F32)
    for scores, values, scales in steps:
        peak = np.fmax.reduce(scores, axis=-1, keepdims=True)
        earlier, largest = largest, np.where(peak > largest + slack, peak, largest)
        rescale, weights = exp2_of_negative(earlier - largest), exp2_of_negative(scores - largest)
        lane_sums = lane_sums * rescale
        for tokens in lanes.T:
            lane_sums += weights[..., tokens]
        rounded = (weights if scales is None else weights * scales[..., None, :]).astype(dtype)
        sums = tensor_core_dot(rounded, values.swapaxes(-1, -2), sums * rescale, gpu=gpu)
    return Partial(largest[..., 0], sum_across(lane_sums), sums)


def in_turn(tokens: int, lanes: int, run: int = 1) -> np.ndarray:
    """The `lanes` of `online_softmax`, if they take runs of tokens in turn."""
    return np.arange(tokens).reshape(-1, lanes, run).swapaxes(0, 1).reshape(lanes, -1)


def empty_partial(shape: tuple[int, ...]) -> Partial:
    """The partial of no tokens, with sums of this shape."""
    return Partial(np.full(shape[:-1], EMPTY_MAX), np.zeros(shape[:-1], F32), np.zeros(shape, F32))


def concatenated(*partials: Partial) -> Partial:
    return Partial(*map(np.concatenate, zip(*partials, strict=True)))


def merge_lanes(sums: int, gpu: Gpu) -> int:
    """A result of few sums has many partials, and they are shared among lanes to save latency."""
    return 8 if sums <= _FEW_SUMS_PER_SM * gpu.sms else 1


@np.errstate(all="ignore")
def merge_partials(partials: Partial, lanes: int = 1) -> Partial:
    """Along the first axis. So many lanes take the partials in turn."""
    count, *shape = partials.sums.shape
    partials = concatenated(partials, empty_partial((-count % (lanes * _AHEAD), *shape)))
    largest, (_, lane_sums, sums) = empty_partial(tuple(shape)).max, empty_partial((lanes, *shape))
    for first in range(0, count, lanes * _AHEAD):
        peak = np.fmax.reduce(partials.max[first : first + lanes * _AHEAD])
        earlier, largest = largest, np.fmax(largest, peak)
        rescale = exp2_of_negative(earlier - largest)
        lane_sums, sums = lane_sums * rescale, sums * rescale[..., None]
        for start in range(first, first + lanes * _AHEAD, lanes):
            taken = Partial(*(field[start : start + lanes] for field in partials))
            weights = exp2_of_negative(taken.max - largest)
            lane_sums = fma(weights, taken.sum, lane_sums)
            sums = fma(weights[..., None], taken.sums, sums)
    return Partial(largest, *(sum_across(np.moveaxis(field, 0, -1)) for field in (lane_sums, sums)))


@np.errstate(all="ignore")
def normalizers(largest: np.ndarray, weight_sum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor of the sums, and the log-sum-exp."""
    lse = np.where(weight_sum == 0, -np.inf, log_of_scaled(weight_sum, largest))
    return np.where(weight_sum == 0, 0, 1 / weight_sum), round_to(lse, F32)


@np.errstate(all="ignore")
def results(whole: Partial, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The output and the log-sum-exp."""
    inverse, lse = normalizers(whole.max, whole.sum)
    return round_to(whole.sums * inverse[..., None], dtype), lse


@np.errstate(over="ignore")
def merge(
    outputs: Sequence[np.ndarray] | np.ndarray,
    lses: Sequence[np.ndarray] | np.ndarray,
    *,
    dtype: DTypeLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Merges results over separate tokens: outputs [partials, ..., d] and lses [partials, ...]."""
    outputs, lses = np.asarray(outputs), np.asarray(lses)

    def of(rows: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, logs = np.moveaxis(rows, -2, 0), np.moveaxis(logs, -1, 0)
        is_empty = logs == -np.inf
        sums = np.where(is_empty[..., None], 0, rows.astype(F32))
        whole = merge_partials(
            Partial(np.where(is_empty, EMPTY_MAX, logs * LOG2_E), (~is_empty).astype(F32), sums)
        )
        return results(whole, outputs.dtype if dtype is None else dtype)

    by_query = np.moveaxis(outputs, 0, -2), np.moveaxis(lses, 0, -1)
    return in_slabs(of, lses.shape[1:], outputs.shape[-1], *by_query)
