"""A product on a GPU with a decoder's stages in its kernel. The bytes are those of the stages."""

from functools import lru_cache
from typing import NamedTuple

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..nvfp4.input_quantization import NO_SCALE
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.gemm import FewRows, plan
from . import on_gpu
from .few_rows import Operands, can_hold_x
from .product import Fusion

RUN = 16
"""Rows that an ending pairs up are stored in alternating runs of this length."""


class Abilities(NamedTuple):
    ends: bool = False
    """The product is one launch of the few-rows kernel, which can have an ending."""
    norms: bool = False


def abilities(x: Array, w: Array | Tensor) -> Abilities:
    if (device := arrays.device_of(x)) is None:
        return Abilities()
    n, k = w.shape
    return _abilities(x.size // k, n, k, isinstance(w, Tensor), runtime.gpu_of(device))


@lru_cache(maxsize=4096)
def _abilities(m: int, n: int, k: int, is_nvfp4: bool, gpu: Gpu) -> Abilities:
    if k % on_gpu.ROW_ALIGNMENT or not 0 < m <= on_gpu.MOST_TOKENS:
        return Abilities()
    cut = plan(m, n, k, nvfp4=is_nvfp4, gpu=gpu)
    return Abilities(isinstance(cut, FewRows), can_hold_x(m, n, k, cut, gpu))


def linear(
    x: Array, w: Array | Tensor, bias: Array, fusion: Fusion, operands: Operands, out: Array = None
) -> Array:
    """The arguments are checked, `bias` is dense float32, and the `abilities` allow the fusion.

    The ending APPENDED fills only the start of the result, with the queries.
    """
    (n, k), device, x = w.shape, x.data.device_id, arrays.dense(x)
    plain_w, weights, w_scale, weight_dtype = on_gpu.weight_fields(w)
    shape = *x.shape[:-1], n // 2 if fusion.ending == "GATED" else n
    y = arrays.destination(out, shape, x.dtype, device, x, plain_w, operands.residual)
    m, gpu = x.size // k, runtime.gpu_of(device)
    multiply = on_gpu.prepare(m, m, n, k, x.dtype, weight_dtype, device, gpu, fusion)
    output = y.data.ptr, *w_scale, *NO_SCALE, arrays.address(bias), True
    multiply(x.data.ptr, weights, output, operands.fields())
    return arrays.deliver(y, out)
