"""y = x @ w.T + bias, summed in the kernels' order."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import nvfp4
from ..floats import BF16, E4M3_VALUES, F32, fma, round_to
from ..gpu import H100, Gpu, ceil_div
from ..nvfp4.tensor import BLOCK, Tensor, decode_blocks
from ..slabs import in_slabs, slabs
from ..sums import is_exact, kept_decoded, tensor_core_dot
from .plans import CHUNK, plan

_DECODED_SHRINK = np.float32(128)  # the kernels' decoded weights are this much too small
_UNITS = E4M3_VALUES / _DECODED_SHRINK
_SUMS_AT_ONCE = 8192
_WEIGHTS_AT_ONCE = 1 << 23
_TOKENS_AT_ONCE = 256


@np.errstate(all="ignore")
def linear(
    x: Any,
    w: Any,
    *,
    bias: np.ndarray | None = None,
    x_recipe: str | None = None,
    x_amax: ArrayLike | None = None,
    x_global_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    rows: ArrayLike | slice | None = None,
    columns: ArrayLike | slice | None = None,
) -> np.ndarray:
    """The bytes that `metrale.gemm.linear` gives on `gpu`. x and w are arrays or NVFP4 tensors.

    `rows` and `columns` choose part of the result, taken as [M, N]; only that part is computed.
    """
    (n, k), m = w.shape, math.prod(x.shape[:-1])
    dtype = result_dtype(x, dtype)
    tokens, outputs = _chosen(rows, m), _chosen(columns, n)
    shape = (*x.shape[:-1], len(outputs)) if rows is None else (len(tokens), len(outputs))
    x = quantized_if_asked(x, x_recipe, x_amax, x_global_scale)
    if not (len(tokens) and len(outputs) and k):
        addend = fma(0, 1, -0.0 if bias is None else bias[outputs])
        return round_to(np.broadcast_to(addend, (len(tokens), len(outputs))), dtype).reshape(shape)
    chains = plan(m, n, k, nvfp4=not isinstance(w, np.ndarray), gpu=gpu).chains(k)
    return round_to(scaled_sums(x, w, chains, tokens, outputs, dtype, bias), dtype).reshape(shape)


def result_dtype(x: Any, dtype: DTypeLike | None) -> np.dtype:
    return np.dtype(getattr(x, "dtype", BF16) if dtype is None else dtype)


def quantized_if_asked(x: Any, recipe: str | None, amax: Any, global_scale: Any) -> Any:
    if recipe is None:
        return x
    return nvfp4.quantize(x, recipe=recipe, amax=amax, global_scale=global_scale)


def scaled_sums(
    x: Any,
    w: Any,
    chains: list[range],
    tokens: np.ndarray,
    outputs: np.ndarray,
    dtype: np.dtype,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    """Some tokens and outputs of x @ w.T + bias in float32, for operands of `dtype`."""
    (n, k), order, is_tiled = w.shape, _order(chains), not isinstance(w, np.ndarray)
    multiplier = _scaled(_scaled(np.full(n, _DECODED_SHRINK if is_tiled else 1, F32), w), x)
    addend = np.full(n, -0.0, F32) if bias is None else bias

    def weights_of(part: Any) -> _Tiled | _Plain:
        return _Tiled(w.codes[part], w.scales[part]) if is_tiled else _Plain(w[part], dtype)

    if (whole := kept_decoded(w, lambda: weights_of(slice(None)).whole())) is not None:
        sums = _activations(x, tokens, dtype).astype(F32) @ whole.T
        return (sums * multiplier + addend.astype(F32))[:, outputs]
    y = np.empty((len(tokens), len(outputs)), F32)
    width = max(1, min(_SUMS_AT_ONCE // len(order), _WEIGHTS_AT_ONCE // k))
    for columns in slabs(len(outputs), most=width):
        part = outputs[columns]
        weights, finish = weights_of(part), partial(fma, b=multiplier[part], c=addend[part])
        for rows in slabs(len(tokens), most=_TOKENS_AT_ONCE):
            sums = _sums(_activations(x, tokens[rows], dtype), weights, order)
            y[rows, columns] = in_slabs(finish, sums.shape[:1], len(part), sums)
    return y


def _chosen(choice: Any, size: int) -> np.ndarray:
    return np.arange(size)[slice(None) if choice is None else choice].reshape(-1)


def _scaled(multiplier: np.ndarray, operand: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(operand, np.ndarray):
        return multiplier
    return (np.divide if operand.divides else np.multiply)(multiplier, operand.global_scale)


def _activations(x: np.ndarray | Tensor, tokens: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Some tokens as the tensor cores get them: for NVFP4 that is code * scale, which is exact."""
    index = np.unravel_index(tokens, x.shape[:-1]) if len(x.shape) > 1 else None
    if isinstance(x, np.ndarray):
        return x[index]
    return decode_blocks(x.codes[index], E4M3_VALUES[x.scales[index]]).astype(dtype)


def _order(chains: list[range]) -> np.ndarray:
    """Chunks as [chain, turn]. A short chain is filled up with -1, a chunk of zeros."""
    order = np.full((len(chains), max(map(len, chains))), -1)
    for row, chain in zip(order, chains, strict=True):
        row[: len(chain)] = chain
    return order


def _by_chunk(matrix: np.ndarray, width: int) -> np.ndarray:
    """[rows, columns] as [column in chunk, chunk, rows], with a last chunk of zeros."""
    chunks = ceil_div(matrix.shape[1], width) + 1
    padded = np.zeros((len(matrix), chunks * width), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded.reshape(len(matrix), chunks, width).T


def _doubled(codes: np.ndarray) -> np.ndarray:
    """Twice the value of each E2M1 code, as int8. This is several times faster than a table."""
    codes = codes.view(np.int8)
    size = codes & 7
    return np.maximum(size, np.maximum(2 * size - 4, 4 * size - 16)) * (
        1 - 2 * (codes >= 8).view("i1")
    )


class _Tiled(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray

    def whole(self) -> np.ndarray:
        return decode_blocks(self.codes, _UNITS[self.scales])

    def turns(self, order: np.ndarray) -> Iterator[np.ndarray]:
        """For each turn, float32 [chain, rows, CHUNK]; k is slowest in memory, as the sum wants."""
        codes, scales = _by_chunk(self.codes, CHUNK // 2), _by_chunk(self.scales, CHUNK // BLOCK)
        for chunks in order.T:
            pairs = np.ascontiguousarray(codes[:, chunks])
            values = _doubled(np.stack([pairs & 15, pairs >> 4], axis=1)).astype(F32)
            values = values.reshape(-1, BLOCK, *pairs.shape[1:])
            values *= _UNITS.take(scales[:, None, chunks]) / 2
            yield np.moveaxis(values.reshape(CHUNK, *pairs.shape[1:]), 0, -1)


class _Plain:
    def __init__(self, values: np.ndarray, dtype: np.dtype) -> None:
        self.values = values if values.dtype == dtype else values.astype(F32).astype(dtype)

    def whole(self) -> np.ndarray:
        return self.values.astype(F32)

    def turns(self, order: np.ndarray) -> Iterator[np.ndarray]:
        values = _by_chunk(self.values, CHUNK)
        for chunks in order.T:
            yield np.moveaxis(np.ascontiguousarray(values[:, chunks]), 0, -1)


def _sums(x: np.ndarray, weights: _Tiled | _Plain, order: np.ndarray) -> np.ndarray:
    if not is_exact():
        return x.astype(F32) @ weights.whole().T
    # The chains run side by side, as a batch.
    chained: Any = None
    for a, b in zip(_Plain(x, x.dtype).turns(order), weights.turns(order), strict=True):
        chained = tensor_core_dot(a, b, chained)
    return np.add.accumulate(chained)[-1]
