"""The x of a product: 16-bit values, values to quantise in the call (W4A4), or an NVFP4 tensor."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from .. import runtime
from ..common import arrays
from ..common.arrays import HALVES, Array, Device
from ..formats.global_scale import NO_SCALE, GlobalScale
from ..reference.floats import BF16, F32
from .quantization import Rule, checked_rule
from .tensor import Tensor, require_blocks


def checked(
    operation: str,
    x: object,
    dtype: DTypeLike | None,
    recipe: str | None,
    amax: object,
    global_scale: object,
) -> tuple[Array, np.dtype, Device, Rule | None]:
    """x, the dtype of the result, the device, and how to quantise x, if at all."""
    name = f"{operation}: x"
    if isinstance(x, Tensor):
        if x.global_scale.ndim:
            raise ValueError(f"{name} has a global scale for each row; it must have one")
        if recipe is not None or amax is not None or global_scale is not None:
            raise TypeError(f"{name} is NVFP4 already; give no recipe and no scale for it")
        chosen = BF16 if dtype is None else dtype
        return x, arrays.checked_dtype(f"{operation}: dtype", chosen, HALVES), x.device_index, None
    found = arrays.array(name, x, HALVES, 1)
    if dtype is not None:
        arrays.checked_dtype(f"{operation}: dtype", dtype, (found.dtype,))
    device = arrays.device_of(found)
    rule = rule_for(name, found.shape, recipe, amax, global_scale, device)
    return found, found.dtype, device, rule


def rule_for(
    name: str,
    shape: tuple[int, ...],
    recipe: str | None,
    amax: object,
    global_scale: object,
    device: Device,
) -> Rule | None:
    """How to quantise the operand called `name`, if at all."""
    if recipe is None and amax is None and global_scale is None:
        return None
    if recipe is None:
        raise ValueError(f"{name}_recipe is missing, so the scale given for it has no use")
    require_blocks(name, shape)
    return checked_rule(f"{name}_", recipe, amax, global_scale, device)


def dense(x: Array | Tensor, columns: int) -> tuple[Array | Tensor, Array]:
    """x with rows of this length, as kernels read it; and the same again, unless it is NVFP4."""
    if isinstance(x, Tensor):
        return x, None
    x = arrays.widened(x, columns)
    return x, x


def slabs(
    x: Array | Tensor, rule: Rule | None, m: int, size: int, dtype: np.dtype, device: int
) -> Iterator[tuple[int, Array, GlobalScale]]:
    """The m tokens of a dense x in runs of `size`, as the tensor cores need them.

    Yields the first token's index, a 16-bit matrix, and its global scale.
    """
    k = x.shape[-1]
    if rule is None and not isinstance(x, Tensor):
        matrix = x if x.ndim == 2 else x.reshape(m, k)
        for first in range(0, m, size):
            yield first, matrix if size >= m else matrix[first : first + size], NO_SCALE
        return

    workspace = runtime.empty((size, k), dtype, device, workspace="rounded x")
    if rule is not None:
        rule, global_scale = rule.settled_for(x), runtime.empty((), F32, device)
    for first in range(0, m, size):
        slab = workspace if first + size <= m else workspace[: m - first]
        if isinstance(x, Tensor):
            x.storage.dequantize(first, first + len(slab), NO_SCALE, slab)
            yield first, slab, x.scale_argument
        elif rule is not None:
            source = x if size == m else x.reshape(m, k)[first : first + size]
            yield first, slab, rule.quantize_input(source, slab, global_scale)
