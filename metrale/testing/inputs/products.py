"""Calls of `metrale.nvfp4` and `metrale.gemm`."""

from typing import Any

import numpy as np

from ... import gemm, nvfp4, reference
from ...common.arrays import FLOATS, HALVES
from ...reference.floats import BF16, F32
from ...reference.nvfp4 import BLOCK
from .draw import Call, Draw, Shape

_MOST_PRODUCTS = 1 << 23  # keeps the twin to tens of milliseconds


def _matrix_shape(draw: Draw) -> Shape:
    rows = draw.size("n", 300, may_be_empty=True)
    return (*draw.leading(rows), draw.size("k", 1100, step=BLOCK))


def _bytes_shape(draw: Draw) -> Shape:
    batch = draw.option("batch", (), (), (1,), (3,))
    return (*batch, draw.size("rows", 600, may_be_empty=True), draw.size("columns", 200))


def quantize(draw: Draw) -> Call:
    x = draw.floats(_matrix_shape(draw), draw.pick("dtype", *FLOATS))
    return Call(nvfp4.quantize, (x,), draw.quantizing("", draw.pick("recipe", *nvfp4.RECIPES)))


def dequantize(draw: Draw) -> Call:
    w = draw.tensor(_matrix_shape(draw), **_global_scale(draw))
    return Call(nvfp4.Tensor.dequantize, (w,), {"dtype": draw.option("dtype", None, *HALVES)})


def swizzle_scales(draw: Draw) -> Call:
    return Call(nvfp4.swizzle_scales, (draw.bytes(_bytes_shape(draw)),))


def unswizzle_scales(draw: Draw) -> Call:
    *batch, rows, blocks = _bytes_shape(draw)
    swizzled = draw.bytes((*batch, reference.nvfp4.swizzled_size(rows, blocks)))
    return Call(nvfp4.unswizzle_scales, (swizzled, (rows, blocks)))


def transpose(draw: Draw) -> Call:
    return Call(nvfp4.transpose, (draw.bytes(_bytes_shape(draw)),))


def linear(draw: Draw) -> Call:
    dtype, stored = draw.pick("dtype", *HALVES), draw.option("weights", "nvfp4", "nvfp4", "plain")
    recipe = draw.option("x_recipe", None, *[None] * 8, *nvfp4.RECIPES)
    x_is_nvfp4 = draw.option("x_is_nvfp4", False, *[False] * 6, True) and not recipe
    has_blocks = stored == "nvfp4" or recipe or x_is_nvfp4
    m = draw.size("m", 300, may_be_empty=True)
    k = draw.size("k", 6000, step=BLOCK if has_blocks else draw.one_of(1, 8))
    n = draw.size("n", min(2200, _MOST_PRODUCTS // (max(m, 4) * max(k, 64))), may_be_empty=True)
    x_shape, plain_type = (*draw.leading(m), k), draw.one_of(dtype, dtype, BF16)
    x: Any = draw.tensor(x_shape) if x_is_nvfp4 else draw.floats(x_shape, dtype)
    global_scale = _global_scale(draw)
    if stored == "nvfp4":
        w: Any = draw.tensor((n, k), **global_scale)
    else:  # BF16 weights for FP16 activations must lie in FP16's range
        w = (draw.floats if plain_type == dtype else draw.gaussian)((n, k), plain_type, sigma=0.1)
    if draw.option("cancels", False, True) and not x_is_nvfp4:
        _cancel(x, w)
    bias_type = draw.option("bias", None, None, dtype, F32)
    options = {
        "bias": None if bias_type is None else draw.floats((n,), bias_type),
        "dtype": dtype if x_is_nvfp4 else None,
    }
    return Call(gemm.linear, (x, w), options | draw.quantizing("x_", recipe))


def _global_scale(draw: Draw) -> dict[str, bool]:
    return {name: draw.option(name, False, True) for name in ("per_row", "divides")}


def _cancel(x: np.ndarray, w: Any) -> None:
    """Makes K's second half undo its first. Rounding to 16 bits then hides no change of order."""
    half = x.shape[-1] // (2 * BLOCK) * BLOCK
    x[..., half : 2 * half] = -x[..., :half]
    is_nvfp4 = isinstance(w, nvfp4.Tensor)
    for part, width in (
        [(w.codes, half // 2), (w.scales, half // BLOCK)] if is_nvfp4 else [(w, half)]
    ):
        part[:, width : 2 * width] = part[:, :width]


MAKERS = {
    "nvfp4.quantize": quantize,
    "nvfp4.dequantize": dequantize,
    "nvfp4.swizzle_scales": swizzle_scales,
    "nvfp4.unswizzle_scales": unswizzle_scales,
    "nvfp4.transpose": transpose,
    "gemm.linear": linear,
}
