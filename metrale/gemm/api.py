"""The checks and the dispatch of `linear`."""

import math

from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import Array
from ..formats.weights import Weight, checked_weight, format_of
from ..nvfp4 import input_quantization
from ..nvfp4.tensor import MAX_EXTENT, Tensor
from ..reference.floats import F32
from . import on_gpu


def linear(
    x: Array | Tensor,
    w: Weight,
    *,
    bias: Array = None,
    x_recipe: str | None = None,
    x_amax: Array = None,
    x_global_scale: Array = None,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Array:
    """x @ w.T + bias, summed in float32 and rounded once to x's dtype.

    x: BF16 or FP16 [..., K], or an `nvfp4.Tensor` with one global scale.
    w: [N, K]: an `nvfp4.Tensor`, or BF16, or of x's dtype.
    bias: [N], of x's dtype or float32.
    x_recipe: quantise x to NVFP4 first (W4A4), as `nvfp4.quantize` does with this recipe.
        `x_amax` or `x_global_scale` make its global scale static.
    dtype: of the result when x is an `nvfp4.Tensor`: BF16 (the default) or FP16.
    """
    x, dtype, device, rule = input_quantization.checked(
        "gemm.linear", x, dtype, x_recipe, x_amax, x_global_scale
    )
    w = checked_weight("gemm.linear: w", w)
    weights = format_of(w)
    if not weights.accepts(dtype):
        raise TypeError(f"gemm.linear: w has dtype {weights.name}, which cannot multiply {dtype}")
    arrays.require_device("gemm.linear: w", weights.device_of(w), device)
    shape = _result_shape(x.shape, w.shape)
    if bias is not None:
        bias = arrays.checked("gemm.linear: bias", bias, (dtype, F32), shape[-1:], device)
    out = arrays.checked_out("gemm.linear: out", out, shape, dtype, device)

    if device is None:
        x = x if rule is None else rule.twin(x)
        y = reference.gemm.linear(x, w, bias=bias, dtype=dtype, gpu=runtime.current_gpu())
    else:
        y = on_gpu.linear(x, w, weights, bias, rule, out, shape, dtype, device)
    return arrays.deliver(y, out)


def _result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if len(w) != 2 or w[1] != x[-1]:
        raise ValueError(
            f"gemm.linear: w has shape {w}; for x of shape {x} it must be (N, {x[-1]})"
        )
    tokens = x[:-1]
    if w[0] > MAX_EXTENT or w[1] > MAX_EXTENT or math.prod(tokens) > MAX_EXTENT:
        raise ValueError(f"gemm.linear: shapes are {x} and {w}; the limit on M, N and K is 2^28")
    return (*tokens, w[0])
