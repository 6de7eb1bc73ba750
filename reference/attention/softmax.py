"""The online softmax and the merge of its partials: the twin of kernels/attention/softmax.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..elementary import LOG2_E, log_of_scaled
from ..ex2 import ex2
from ..floats import F16, F32, fma, padded, round_to
from ..gpu import Gpu
from ..slabs import in_slabs
from ..sums import tensor_core_dot

EMPTY_MAX = np.finfo(F32).min
_WEIGHT_SUMS = 4


class Partial(NamedTuple):
    """Attention over some of the tokens: a softmax state and sums. Scores are in units of log 2."""

    max: np.ndarray
    """[...]: the largest score, or 15 less if the weights are FP16."""
    sum: np.ndarray
    """[...]: of the weights 2^(score - max)."""
    sums: np.ndarray
    """[..., width]: of the weighted values."""

    def at(self, index: Any) -> "Partial":
        return Partial(*(field[index] for field in self))

    def put(self, index: Any, other: "Partial") -> None:
        for field, value in zip(self, other, strict=True):
            field[index] = value


def factor_of(scale: float) -> np.float32:
    """From a product to a score."""
    return np.float32(scale) * LOG2_E


def sum_across(values: np.ndarray) -> np.ndarray:
    """Over the last axis, pairwise: neighbours first."""
    while (count := values.shape[-1]) > 1:
        values = padded(values, count + 1) if count % 2 else values
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


def empty_partial(shape: tuple[int, ...]) -> Partial:
    """The partial of no tokens, with sums of this shape."""
    return Partial(np.full(shape[:-1], EMPTY_MAX), np.zeros(shape[:-1], F32), np.zeros(shape, F32))


def empty_chain(shape: tuple[int, ...]) -> Partial:
    """The start of an online softmax. Until it is `gathered`, it has four sums of weights."""
    return empty_partial(shape)._replace(sum=np.zeros((*shape[:-1], _WEIGHT_SUMS), F32))


@np.errstate(all="ignore")
def updated(
    chain: Partial,
    scores: np.ndarray,
    values: np.ndarray,
    dtype: DTypeLike,
    gpu: Gpu,
    scales: np.ndarray | None = None,
) -> Partial:
    """One step of the online softmax, over a tile. Its weights are rounded to `dtype`.

    scores: [..., queries, tokens], minus infinity where a token is masked.
    values: [..., tokens, width], finite where a token is masked.
    scales: [..., tokens], a factor of each value that is applied to its weight instead.
    """
    peak = np.fmax.reduce(scores, axis=-1)
    if dtype == F16:  # its weights go up to 2^15, since it would lose those far below one
        nearest = peak - 15
        peak = np.where(nearest.astype(float) + 15 < peak, np.nextafter(nearest, np.inf), nearest)
    higher = np.fmax(chain.max, peak)
    rescale, weights = ex2(chain.max - higher)[..., None], ex2(scores - higher[..., None])
    # Pairs of tokens go to the four sums in turn.
    pairs = (weights[..., ::2] + weights[..., 1::2]).reshape(*higher.shape, -1, _WEIGHT_SUMS)
    weight_sums = fma(chain.sum, rescale, sum_across(pairs.swapaxes(-1, -2)))
    rounded = (weights if scales is None else weights * scales[..., None, :]).astype(dtype)
    sums = tensor_core_dot(rounded, values.swapaxes(-1, -2), chain.sums * rescale, gpu=gpu)
    return Partial(higher, weight_sums, sums)


def gathered(chain: Partial) -> Partial:
    return chain._replace(sum=sum_across(chain.sum))


@np.errstate(all="ignore")
def merged(own: Partial, other: Partial) -> Partial:
    higher = np.fmax(own.max, other.max)
    kept, added = ex2(own.max - higher), ex2(other.max - higher)
    sums = fma(other.sums, added[..., None], own.sums * kept[..., None])
    return Partial(higher, fma(other.sum, added, own.sum * kept), sums)


@np.errstate(over="ignore")
def of_sinks(sinks: np.ndarray) -> Partial:
    """A sink is a score that has no value."""
    scores = np.minimum(sinks.astype(F32) * LOG2_E, -EMPTY_MAX)
    return Partial(scores, np.ones((), F32), np.zeros(1, F32))


@np.errstate(all="ignore")
def results(whole: Partial, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The output and the log-sum-exp."""
    inverse = np.where(whole.sum == 0, 0, 1 / whole.sum)
    lse = np.where(whole.sum == 0, -np.inf, log_of_scaled(whole.sum, whole.max))
    return round_to(fma(whole.sums, inverse[..., None], 0), dtype), round_to(lse, F32)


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
        parts = Partial(np.where(is_empty, EMPTY_MAX, logs * LOG2_E), (~is_empty).astype(F32), sums)
        whole = empty_partial(sums.shape[1:])
        for part in range(len(sums)):
            whole = merged(whole, parts.at((part, ...)))
        return results(whole, outputs.dtype if dtype is None else dtype)

    by_query = np.moveaxis(outputs, 0, -2), np.moveaxis(lses, 0, -1)
    return in_slabs(of, lses.shape[1:], outputs.shape[-1], *by_query)
