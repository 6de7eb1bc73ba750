"""How far from float64 a correct GEMM can be, in whatever order it sums."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..common import arrays
from ..formats.weights import TENSOR_TYPES, format_of
from ..reference.floats import BF16, E2M1_VALUES, F32
from ..reference.slabs import slabs
from .operands import host_floats, host_tensor, is_nvfp4, require_row_major
from .roundings import (
    ROWS_AT_ONCE,
    UNIT,
    Rounding,
    aligned_sizes,
    narrow_type,
    summing_error,
    term_units,
)
from .within import Bound


@np.errstate(all="ignore")
def gemm_bound(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    weight_roundings: int = 0,
    partial_roundings: int = 0,
    output_roundings: int = 0,
    rounded_to: DTypeLike | None = None,
    accumulator_bits: int = 24,
) -> Bound:
    """For x [..., K] @ w [N, K].T + bias, where x and w are floats or NVFP4 tensors.

    weight_roundings: how often each weight is rounded while it is decoded.
    partial_roundings: how many partial sums of one element are rounded, as by a 16-bit split-K.
    output_roundings: how often the whole sum or its scale is rounded before the last rounding.
    rounded_to: the type of those roundings; x's by default, and BF16 for an NVFP4 x.
    accumulator_bits: 24 covers float32 and both tensor-core rules; 23 truncates each addition.
    """
    name = "testing.gemm_bound"
    left, right = decoded(f"{name}: x", x, 1), decoded(f"{name}: w", w, 2)
    n, k = len(right), left.shape[-1]
    arrays.require_shape(f"{name}: w", right.shape, (n, k))
    offsets = np.zeros(n) if bias is None else host_floats(f"{name}: bias", bias, 1).astype(float)
    arrays.require_shape(f"{name}: bias", offsets.shape, (n,))
    narrow = narrow_type(name, rounded_to, BF16 if is_nvfp4(x) else left.dtype)
    of_weight = Rounding.of(f"{name}: weight_roundings", weight_roundings, narrow)
    of_partial = Rounding.of(f"{name}: partial_roundings", partial_roundings, narrow)
    of_output = Rounding.of(f"{name}: output_roundings", output_roundings, narrow)
    unit = 2.0 ** -arrays.integer(f"{name}: accumulator_bits", accumulator_bits, 8, 53)
    # A code may multiply a scale that was rounded to a subnormal.
    of_weight = of_weight._replace(absolute=of_weight.absolute * float(E2M1_VALUES.max()))

    left = left.astype(float)
    left_sizes = np.abs(left) if is_nvfp4(x) else aligned_sizes(left, narrow)
    exact, error = np.empty((2, *left.shape[:-1], n))
    for rows in slabs(n, most=ROWS_AT_ONCE):
        weights, offset = right[rows].astype(float), offsets[rows]
        product = left @ weights.T
        total = exact[..., rows] = product + offset
        lost = np.abs(left) @ of_weight(np.abs(weights)).T if weight_roundings else 0
        sizes = left_sizes @ aligned_sizes(weights, narrow).T + np.abs(offset) + lost
        units = term_units(left, weights) if unit == UNIT else unit
        lost += summing_error(k + (bias is not None), np.abs(total) + lost, sizes, units)
        lost += of_partial((sizes + np.abs(total)) / 2 + lost)
        error[..., rows] = lost + of_output(np.abs(product) + np.abs(offset) + lost)
    return Bound(exact, error)


def decoded(name: str, value: object, min_ndim: int) -> np.ndarray:
    if isinstance(value, TENSOR_TYPES):
        own = format_of(value)
        return own.dequantize(own.moved(value, None), F32)
    if not is_nvfp4(value):
        return host_floats(name, value, min_ndim)
    tensor = host_tensor(name, value)  # another library's parts, or the twin's tensor
    require_row_major(name, tensor)
    return tensor.dequantize()
