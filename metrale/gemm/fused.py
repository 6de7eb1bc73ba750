"""A decoder's projection on a GPU, with the steps around it in its kernel, and the same bytes."""

from functools import lru_cache
from typing import NamedTuple

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..formats.global_scale import NO_SCALE
from ..formats.weights import Weight, WeightFormat, format_of
from ..reference import Gpu
from ..reference.gemm import SmallM, plan_for
from ..runtime.structs import Struct
from . import on_gpu
from .fusion import NO_PARAMS, NO_PROLOGUE, Epilogue, NormParams, norm_prologue
from .problem import Output
from .small_m import allows_prologue

RUN = 16
"""Rows that an epilogue pairs up are stored in alternating runs of this length."""


class Norm(NamedTuple):
    gains: Array
    """Float32, and no kernel may write them."""
    eps: float


class Abilities(NamedTuple):
    has_epilogue: bool = False
    """The product is one launch of the small-M kernel."""
    norms: bool = False


def abilities(x: Array, w: Weight) -> Abilities:
    if (device := arrays.device_of(x)) is None:
        return Abilities()
    n, k = w.shape
    return _abilities(x.size // k, n, k, format_of(w), runtime.gpu_of(device))


@lru_cache(maxsize=4096)
def _abilities(m: int, n: int, k: int, weights: WeightFormat, gpu: Gpu) -> Abilities:
    if k % on_gpu.ROW_ALIGNMENT or not 0 < m <= on_gpu.MOST_TOKENS:
        return Abilities()
    chosen = plan_for(weights.twin, m, n, k, gpu)
    return Abilities(isinstance(chosen, SmallM), allows_prologue(m, n, k, chosen, gpu))


def linear(
    x: Array,
    w: Weight,
    bias: Array,
    norm: Norm | None,
    epilogue: Epilogue,
    params: Struct = NO_PARAMS,
    source: Array = None,
    out: Array = None,
) -> Array:
    """The arguments are checked, `bias` is dense float32, and the `abilities` allow the fusion.

    `params` are the epilogue's, and `source` is any array that it reads.
    """
    (n, k), device, x, weights = w.shape, x.data.device_id, arrays.dense(x), format_of(w)
    dense_w, address, w_scale = weights.operand(w)
    shape = *x.shape[:-1], n // epilogue.rows_per_result
    y = arrays.destination(out, shape, x.dtype, device, x, dense_w, source)
    m, gpu = x.size // k, runtime.gpu_of(device)
    prologue = norm_prologue(k) if norm else NO_PROLOGUE
    multiply = on_gpu.prepare(m, n, k, x.dtype, weights, device, gpu, prologue, epilogue)
    output = Output(y.data.ptr, w_scale, NO_SCALE, arrays.address(bias), True)
    norm_params = NormParams(norm.gains.data.ptr, norm.eps) if norm else NO_PARAMS
    multiply(x.data.ptr, address, output, norm_params, params)
    return arrays.deliver(y, out)
