"""y = x @ w.T + bias, summed in the order of order.py."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import nvfp4
from ..floats import BF16, E4M3_VALUES, F32, fma, round_to
from ..formats.weights import UNQUANTIZED, format_of
from ..formats.weights.interface import CHUNK
from ..gpu import H100, Gpu, ceil_div
from ..nvfp4.tensor import Tensor, decode_blocks, globally_scaled
from ..slabs import in_slabs, slabs
from ..sums import is_exact, kept_decoded, tensor_core_dot
from .order import add_chains, chain_columns, chain_count

_SUMS_AT_ONCE = 8192
_WEIGHTS_AT_ONCE = 1 << 23  # of each product: `products_at_once` limits how many there are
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
    """The bytes that `metrale.gemm.linear` gives on `gpu`. x and w may be quantised tensors.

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
    y = scaled_sums(x, [w], chain_count(n, k), tokens[None], outputs, dtype, gpu, bias)
    return round_to(y, dtype).reshape(shape)


def result_dtype(x: Any, dtype: DTypeLike | None) -> np.dtype:
    return np.dtype(getattr(x, "dtype", BF16) if dtype is None else dtype)


def quantized_if_asked(x: Any, recipe: str | None, amax: Any, global_scale: Any) -> Any:
    if recipe is None:
        return x
    return nvfp4.quantize(x, recipe=recipe, amax=amax, global_scale=global_scale)


def products_at_once(tokens: int, outputs: int) -> int:
    """How many products of this size to give `scaled_sums`. Exact sums are slow in small steps."""
    return max(1, _SUMS_AT_ONCE // (tokens * outputs)) if is_exact() else 1


def scaled_sums(
    x: Any,
    ws: Sequence[Any],
    chains: int,
    tokens: np.ndarray,
    outputs: np.ndarray,
    dtype: np.dtype,
    gpu: Gpu,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    """Some outputs of each x[tokens[i]] @ ws[i].T + bias in float32, for operands of `dtype`.

    The weights have one shape and one format. The result is [i, token, output].
    """
    (n, k), weights = ws[0].shape, format_of(ws[0])
    multipliers = np.array([weights.multipliers(w) for w in ws])
    if not isinstance(x, np.ndarray):
        multipliers = globally_scaled(multipliers, x)
    addend = np.full(n, -0.0, F32) if bias is None else bias

    y = np.empty((*tokens.shape, len(outputs)), F32)
    wholes: list[Any] = [kept_decoded(w, partial(weights.decoded, w, np.s_[:], dtype)) for w in ws]
    if all(whole is not None for whole in wholes):
        for i, whole in enumerate(wholes):
            sums = _activations(x, tokens[i], dtype).astype(F32) @ whole.T
            y[i] = (sums * multipliers[i] + addend.astype(F32))[:, outputs]
        return y
    width = max(1, min(_SUMS_AT_ONCE // chains, _WEIGHTS_AT_ONCE // k))
    for columns in slabs(len(outputs), most=width):
        part = outputs[columns]
        for rows in slabs(tokens.shape[1], most=_TOKENS_AT_ONCE):
            xs = [_activations(x, own[rows], dtype) for own in tokens]
            for i, sums in enumerate(_sums(xs, ws, part, chains, gpu)):
                finish = partial(fma, b=multipliers[i, part], c=addend[part])
                y[i, rows, columns] = in_slabs(finish, sums.shape[:1], len(part), sums)
    return y


def _chosen(choice: Any, size: int) -> np.ndarray:
    return np.arange(size)[slice(None) if choice is None else choice].reshape(-1)


def _activations(x: np.ndarray | Tensor, tokens: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Some tokens as the tensor cores get them: for NVFP4 that is code * scale, which is exact."""
    index = np.unravel_index(tokens, x.shape[:-1]) if len(x.shape) > 1 else None
    if isinstance(x, np.ndarray):
        return x[index]
    return decode_blocks(x.codes[index], E4M3_VALUES[x.scales[index]]).astype(dtype)


def _sums(
    xs: Sequence[np.ndarray], ws: Sequence[Any], rows: np.ndarray, chains: int, gpu: Gpu
) -> Sequence[np.ndarray]:
    weights, k, dtype = format_of(ws[0]), ws[0].shape[1], xs[0].dtype
    if not is_exact():
        pairs = zip(xs, ws, strict=True)
        return [x.astype(F32) @ weights.decoded(w, rows, dtype).T for x, w in pairs]
    # All products' chains run side by side, a chunk at a time. Chunk -1 is zeros.
    chunks = np.arange(chains * chain_columns(k, chains) // CHUNK).reshape(chains, -1)
    chunks[chunks >= ceil_div(k, CHUNK)] = -1
    a_chunks = _side_by_side([UNQUANTIZED.chunks(x, slice(None), dtype, chunks) for x in xs])
    b_chunks = _side_by_side([weights.chunks(w, rows, dtype, chunks) for w in ws])
    sums: Any = None
    for a, b in zip(a_chunks, b_chunks, strict=True):
        sums = tensor_core_dot(a, b, sums, gpu=gpu)
    return [add_chains(own) for own in np.split(sums, len(ws))]


def _side_by_side(operands: Sequence[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
    """Joins their chains. Joining copies, so a lone operand is left as it is."""
    return map(np.concatenate, zip(*operands, strict=True)) if operands[1:] else operands[0]
