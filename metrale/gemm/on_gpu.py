"""`linear` on GPU arrays whose arguments have been checked."""

from functools import lru_cache

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..nvfp4 import input_quantization
from ..nvfp4.input_quantization import NO_SCALE
from ..nvfp4.quantization import Rule
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.floats import F32
from ..reference.gemm import FewRows, plan
from ..reference.gpu import even_part, round_up
from . import few_rows, many_rows
from .product import Fusion, Multiply, Product

ROUNDED_X_BYTES = 1 << 28
"""NVFP4 activations are expanded to 16 bits in slabs of at most this size (or of one token)."""

MOST_TOKENS = 1 << 20  # in one launch, for the height of the grid
ROW_ALIGNMENT = 8  # values; rows are copied 16 bytes at a time
_ALONE = Fusion()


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
        x, w = (arrays.zeros((*a.shape[:-1], ROW_ALIGNMENT), dtype, device) for a in (x, w))
        k, rule = ROW_ALIGNMENT, None
    elif k % ROW_ALIGNMENT:
        k = round_up(k, ROW_ALIGNMENT)
        x, w = arrays.widened(x, k), arrays.widened(w, k)

    plain_x = None
    if not isinstance(x, Tensor):
        x = plain_x = arrays.dense(x)
    plain_w, weights, w_scale, weight_dtype = weight_fields(w)
    bias = None if bias is None else arrays.dense(bias)
    bias_fields = arrays.address(bias), bias is not None and bias.dtype == F32
    inputs = plain_x, plain_w, bias, rule and rule.on_device
    y = arrays.destination(out, shape, dtype, device, *inputs)

    m, gpu = y.size // n, runtime.gpu_of(device)
    if plain_x is not None and rule is None and m <= MOST_TOKENS:
        multiply = prepare(m, m, n, k, dtype, weight_dtype, device, gpu)
        multiply(plain_x.data.ptr, weights, (y.data.ptr, *w_scale, *NO_SCALE, *bias_fields))
        return y
    if rule and few_rows.can_hold_x(m, n, k, plan(m, n, k, nvfp4=plain_w is None, gpu=gpu), gpu):
        rule, fusion = rule.settled_for(x), Fusion(recipe=rule.kernel_name)
        multiply = prepare(m, m, n, k, dtype, weight_dtype, device, gpu, fusion)
        output = y.data.ptr, *w_scale, 0, 0, rule.divides, *bias_fields
        operands = few_rows.Operands(x_scale=rule.scale_source())
        multiply(arrays.address(x), weights, output, operands.fields())
        return y
    size = even_part(m, min(MOST_TOKENS, max(1, ROUNDED_X_BYTES // (k * dtype.itemsize))))
    for first, slab, x_scale in input_quantization.slabs(x, rule, m, size, dtype, device):
        multiply = prepare(len(slab), m, n, k, dtype, weight_dtype, device, gpu)
        y_address = y.data.ptr + first * n * y.itemsize
        multiply(slab.data.ptr, weights, (y_address, *w_scale, *x_scale, *bias_fields))
    return y


def weight_fields(w: Array | Tensor) -> tuple[Array, int, tuple[int, ...], np.dtype | None]:
    """A dense w unless it is NVFP4, its address, the fields of its global scale, and its dtype."""
    if isinstance(w, Tensor):
        return None, w._storage.pointer, w._global_scale_argument, None
    w = arrays.dense(w)
    return w, w.data.ptr, NO_SCALE, w.dtype


@lru_cache(maxsize=4096)
def prepare(
    tokens: int,
    m: int,
    n: int,
    k: int,
    dtype: np.dtype,
    weight_dtype: np.dtype | None,
    device: int,
    gpu: Gpu,
    fusion: Fusion = _ALONE,
) -> Multiply:
    """For some of the m tokens. The plan is that of the whole product, so slabs change no byte."""
    cut = plan(m, n, k, nvfp4=weight_dtype is None, gpu=gpu)
    product = Product(tokens, n, k, dtype, weight_dtype, device, gpu, fusion)
    if isinstance(cut, FewRows):
        return few_rows.prepare(product, cut)
    return many_rows.prepare(product, cut)
