"""`linear` on GPU arrays whose arguments have been checked."""

from functools import lru_cache

import numpy as np

from .. import activations, arrays, runtime
from ..activations import NO_SCALE
from ..arrays import Array
from ..nvfp4.quantization import Rule
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.floats import F32
from ..reference.gemm import FewRows, plan
from ..reference.gpu import even_part, round_up
from . import few_rows, many_rows
from .product import NO_ENDING, Ending, Multiply, Product

ROUNDED_X_BYTES = 1 << 28
"""NVFP4 activations are expanded to 16 bits in slabs of at most this size (or of one token)."""

_MOST_TOKENS = 1 << 20  # in one launch, for the height of the grid
_ROW_ALIGNMENT = 8  # values; rows are copied 16 bytes at a time
_NO_BIAS = (0, 0)


def takes_endings(x: Array, w: Array | Tensor) -> bool:
    """Whether the product is one launch of the few-rows kernel."""
    (n, k), device = w.shape, arrays.device_of(x)
    if device is None or k % _ROW_ALIGNMENT or not 0 < (m := x.size // k) <= _MOST_TOKENS:
        return False
    cut = plan(m, n, k, nvfp4=isinstance(w, Tensor), gpu=runtime.gpu_of(device))
    return isinstance(cut, FewRows)


def linear(
    x: Array | Tensor,
    w: Array | Tensor,
    bias: Array,
    rule: Rule | None,
    out: Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: int,
    ending: Ending = NO_ENDING,
) -> Array:
    if 0 in shape:
        return runtime.empty(shape, dtype, device)
    n, k = w.shape
    if k == 0:
        x, w = (arrays.zeros((*a.shape[:-1], _ROW_ALIGNMENT), dtype, device) for a in (x, w))
        k, rule = _ROW_ALIGNMENT, None
    elif k % _ROW_ALIGNMENT:
        k = round_up(k, _ROW_ALIGNMENT)
        x, w = arrays.widened(x, k), arrays.widened(w, k)

    plain_x = plain_w = weight_dtype = None
    if not isinstance(x, Tensor):
        x = plain_x = arrays.dense(x)
    if isinstance(w, Tensor):
        weights, w_scale = w._storage.pointer, w._global_scale_argument
    else:
        plain_w = arrays.dense(w)
        weights, w_scale, weight_dtype = plain_w.data.ptr, NO_SCALE, plain_w.dtype
    bias_fields = _NO_BIAS
    if bias is not None:
        bias = arrays.dense(bias)
        bias_fields = bias.data.ptr, bias.dtype == F32
    y = arrays.destination(out, shape, dtype, device, plain_x, plain_w, bias, ending.residual)

    m, gpu = y.size // shape[-1], runtime.gpu_of(device)
    if plain_x is not None and rule is None and m <= _MOST_TOKENS:
        fields: tuple[float, ...] = (y.data.ptr, *w_scale, *NO_SCALE, *bias_fields)
        if ending.name != NO_ENDING.name:
            fields += (0 if ending.residual is None else ending.residual.data.ptr, ending.factor)
        multiply = _prepare(m, m, n, k, dtype, weight_dtype, device, gpu, *ending[:2])
        multiply(plain_x.data.ptr, weights, fields)
        return y
    size = even_part(m, min(_MOST_TOKENS, max(1, ROUNDED_X_BYTES // (k * dtype.itemsize))))
    for first, slab, x_scale in activations.slabs(x, rule, m, size, dtype, device):
        multiply = _prepare(len(slab), m, n, k, dtype, weight_dtype, device, gpu)
        y_address = y.data.ptr + first * n * y.itemsize
        multiply(slab.data.ptr, weights, (y_address, *w_scale, *x_scale, *bias_fields))
    return y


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
    ending: str = NO_ENDING.name,
    extra_bytes: int = 0,
) -> Multiply:
    """For some of the m tokens. The plan is that of the whole product, so slabs change no byte."""
    cut = plan(m, n, k, nvfp4=weight_dtype is None, gpu=gpu)
    product = Product(tokens, n, k, dtype, weight_dtype, device, gpu, ending, extra_bytes)
    if isinstance(cut, FewRows):
        return few_rows.prepare(product, cut)
    return many_rows.prepare(product, cut)
