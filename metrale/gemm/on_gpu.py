"""`linear` on GPU arrays whose arguments have been checked."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from .. import arrays, runtime
from ..arrays import Array
from ..nvfp4.quantization import Rule
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.floats import F32
from ..reference.gemm import FewRows, plan
from ..reference.gpu import ceil_div
from . import few_rows, many_rows
from .product import Multiply, Product

ROUNDED_X_BYTES = 1 << 28
"""NVFP4 activations are expanded to 16 bits in slabs of at most this size (or of one token)."""

_MOST_TOKENS = 1 << 20  # in one launch, for the height of the grid
_ROW_ALIGNMENT = 8  # values; rows are copied 16 bytes at a time
_NO_SCALE = (0, 0, 0)
_NO_BIAS = (0, 0)


def linear(
    x: Array | Tensor,
    w: Array | Tensor,
    bias: Array,
    rule: Rule | None,
    out: Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: int,
) -> Array:
    if 0 in shape:
        return runtime.empty(shape, dtype, device)
    n, k = w.shape
    if k == 0:
        x, w = (arrays.zeros((*a.shape[:-1], _ROW_ALIGNMENT), dtype, device) for a in (x, w))
        k, rule = _ROW_ALIGNMENT, None
    elif k % _ROW_ALIGNMENT:
        k = ceil_div(k, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        x, w = arrays.widened(x, k), arrays.widened(w, k)

    plain_x = plain_w = weight_dtype = None
    if not isinstance(x, Tensor):
        x = plain_x = arrays.dense(x)
    if isinstance(w, Tensor):
        weights, w_scale = w._storage.pointer, w._global_scale_argument
    else:
        plain_w = arrays.dense(w)
        weights, w_scale, weight_dtype = plain_w.data.ptr, _NO_SCALE, plain_w.dtype
    bias_fields = _NO_BIAS
    if bias is not None:
        bias = arrays.dense(bias)
        bias_fields = bias.data.ptr, bias.dtype == F32
    y = arrays.destination(out, shape, dtype, device, plain_x, plain_w, bias)

    m, gpu = y.size // n, runtime.gpu_of(device)
    if plain_x is not None and rule is None and m <= _MOST_TOKENS:
        multiply = _prepare(m, m, n, k, dtype, weight_dtype, device, gpu)
        multiply(plain_x.data.ptr, weights, (y.data.ptr, *w_scale, *_NO_SCALE, *bias_fields))
        return y
    for first, slab, x_scale in _slabs(x, rule, m, dtype, device):
        multiply = _prepare(len(slab), m, n, k, dtype, weight_dtype, device, gpu)
        y_address = y.data.ptr + first * n * y.itemsize
        multiply(slab.data.ptr, weights, (y_address, *w_scale, *x_scale, *bias_fields))
    return y


def _slabs(
    x: Array | Tensor, rule: Rule | None, m: int, dtype: np.dtype, device: int
) -> Iterator[tuple[int, Array, tuple[int, int, int]]]:
    """Runs of tokens as 16-bit matrices: the first token's index, the run, and its global scale."""
    k = x.shape[-1]
    if rule is None and not isinstance(x, Tensor):
        for first in range(0, m, _MOST_TOKENS):
            yield first, x.reshape(m, k)[first : first + _MOST_TOKENS], _NO_SCALE
        return

    # Slabs of equal size, so that the last is no small and wasteful product.
    most = min(_MOST_TOKENS, max(1, ROUNDED_X_BYTES // (k * dtype.itemsize)))
    size = ceil_div(m, ceil_div(m, most))
    workspace = runtime.empty((size, k), dtype, device, workspace="rounded x")
    if rule is not None:
        rule, global_scale = rule.settled_for(x), runtime.empty((), F32, device)
    for first in range(0, m, size):
        slab = workspace if first + size <= m else workspace[: m - first]
        if isinstance(x, Tensor):
            x._storage.dequantize(first, first + len(slab), _NO_SCALE, slab)
            yield first, slab, x._global_scale_argument
        elif rule is not None:
            source = x if size == m else x.reshape(m, k)[first : first + size]
            rule.round_values(source, slab, global_scale)
            yield first, slab, (global_scale.data.ptr, 0, rule.divides)


@lru_cache(maxsize=4096)
def _prepare(
    tokens: int,
    m: int,
    n: int,
    k: int,
    dtype: np.dtype,
    weight_dtype: np.dtype | None,
    device: int,
    gpu: Gpu,
) -> Multiply:
    """For some of the m tokens. The plan is that of the whole product, so slabs change no byte."""
    cut = plan(m, n, k, nvfp4=weight_dtype is None, gpu=gpu)
    product = Product(tokens, n, k, dtype, weight_dtype, device, gpu)
    if isinstance(cut, FewRows):
        return few_rows.prepare(product, cut)
    return many_rows.prepare(product, cut)
