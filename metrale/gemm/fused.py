"""A product on a GPU with a decoder's stages in its kernel. The bytes are those of the stages."""

from functools import lru_cache
from typing import NamedTuple

from .. import arrays, runtime
from ..activations import NO_SCALE
from ..arrays import Array
from ..nvfp4.tensor import Tensor
from ..reference import Gpu
from ..reference.gemm import FewRows, plan
from . import on_gpu
from .few_rows import NOT_APPENDING
from .product import Fusion

RUN = 16
"""Rows that an ending pairs up are stored in alternating runs of this length."""

_MOST_NORMED_COLUMNS = 8192  # more would not fit in registers


class Abilities(NamedTuple):
    ends: bool = False
    """The product is one launch of the few-rows kernel, which can have an ending."""
    norms: bool = False


class Operands(NamedTuple):
    gains: Array = None
    """Float32, and no kernel may write them."""
    residual: Array = None
    eps: float = 0.0
    factor: float = 1.0
    appending: tuple[int, ...] = NOT_APPENDING
    """The fields of the kernel's Appending."""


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
    if not isinstance(cut, FewRows):
        return Abilities()
    is_one_round = cut.blocks(n) <= gpu.sms  # each further round would pay for the norm again
    return Abilities(True, m == 1 and gpu.is_hopper and is_one_round and k <= _MOST_NORMED_COLUMNS)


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
    addresses = map(arrays.address, (operands.gains, operands.residual))
    multiply(
        x.data.ptr,
        weights,
        output,
        (*addresses, operands.eps, operands.factor, *operands.appending),
    )
    return arrays.deliver(y, out)
