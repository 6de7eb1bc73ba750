"""`linear` on GPU arrays whose arguments have been checked."""

from functools import lru_cache

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..formats.global_scale import NO_SCALE, GlobalScale
from ..formats.weights import Weight, WeightFormat, format_of
from ..nvfp4 import input_quantization
from ..nvfp4.quantization import Rule
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.floats import F32
from ..reference.gemm import SmallM, plan_for
from ..reference.gpu import even_part, round_up
from . import large_m, small_m
from .fusion import NO_PROLOGUE, STORE, Epilogue, Prologue, quantize_prologue
from .problem import Multiply, Output, Problem

ROUNDED_X_BYTES = 1 << 28
"""NVFP4 activations are expanded to 16 bits in slabs of at most this size (or of one token)."""

MOST_TOKENS = 1 << 20  # in one launch, for the height of the grid
ROW_ALIGNMENT = 8  # values; rows are copied 16 bytes at a time


def linear(
    x: Array | Tensor,
    w: Weight,
    weights: WeightFormat,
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
        k, rule, weights = ROW_ALIGNMENT, None, format_of(w)
    elif k % ROW_ALIGNMENT:  # no quantised format has such rows
        k = round_up(k, ROW_ALIGNMENT)
        w = arrays.widened(w, k)

    x, plain_x = input_quantization.dense(x, k)
    dense_w, w_address, w_scale = weights.operand(w)
    bias = None if bias is None else arrays.dense(bias)
    bias_fields = arrays.address(bias), bias is not None and bias.dtype == F32
    inputs = plain_x, dense_w, bias, rule and rule.on_device
    y = arrays.destination(out, shape, dtype, device, *inputs)

    m, gpu = y.size // n, runtime.gpu_of(device)
    if plain_x is not None and rule is None and m <= MOST_TOKENS:
        multiply = prepare(m, n, k, dtype, weights, device, gpu)
        multiply(plain_x.data.ptr, w_address, Output(y.data.ptr, w_scale, NO_SCALE, *bias_fields))
        return y
    if rule and small_m.allows_prologue(m, n, k, plan_for(weights.twin, m, n, k, gpu), gpu):
        rule, prologue = rule.settled_for(x), quantize_prologue(k, rule.recipe)
        multiply = prepare(m, n, k, dtype, weights, device, gpu, prologue)
        output = Output(y.data.ptr, w_scale, GlobalScale(divides=rule.divides), *bias_fields)
        multiply(plain_x.data.ptr, w_address, output, rule.scale_source())
        return y
    size = even_part(m, min(MOST_TOKENS, max(1, ROUNDED_X_BYTES // (k * dtype.itemsize))))
    for first, slab, x_scale in input_quantization.slabs(x, rule, m, size, dtype, device):
        multiply = prepare(len(slab), n, k, dtype, weights, device, gpu)
        y_address = y.data.ptr + first * n * y.itemsize
        multiply(slab.data.ptr, w_address, Output(y_address, w_scale, x_scale, *bias_fields))
    return y


@lru_cache(maxsize=4096)
def prepare(
    m: int,
    n: int,
    k: int,
    dtype: np.dtype,
    weights: WeightFormat,
    device: int,
    gpu: Gpu,
    prologue: Prologue = NO_PROLOGUE,
    epilogue: Epilogue = STORE,
) -> Multiply:
    chosen = plan_for(weights.twin, m, n, k, gpu)
    problem = Problem(m, n, k, dtype, weights, device, gpu, prologue, epilogue)
    if isinstance(chosen, SmallM):
        return small_m.prepare(problem, chosen)
    return large_m.prepare(problem, chosen)
