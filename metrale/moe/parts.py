"""Experts' tensors from the stacked arrays that other libraries keep."""

from .. import nvfp4, runtime
from ..common import arrays
from ..common.arrays import Array
from ..reference.floats import U8
from ..reference.nvfp4 import BLOCK, swizzled_size

_LAYOUTS = ("plain", "swizzled", "transposed-scales", "input-major")


def tensors_from_parts(
    codes: Array,
    scales: Array,
    global_scales: Array,
    *,
    layout: str = "plain",
    divides: bool = False,
) -> list[nvfp4.Tensor]:
    """One projection [N, K] of each of E experts, with every code and scale kept.

    layout               codes          scales
    "plain"              [E, N, K/2]    [E, N, K/16]
    "swizzled"           [E, N, K/2]    [E, bytes], as `nvfp4.swizzle_scales` makes them
    "transposed-scales"  [E, N, K/2]    [E, K/16, N]
    "input-major"        [E, K, N/2]    [E, K/16, N]; a byte holds an even output, then an odd one

    global_scales: [E], or one number for all.
    """
    name = "moe.tensors_from_parts"
    if layout not in _LAYOUTS:
        raise ValueError(f"{name}: layout is {layout!r}; it must be one of {_LAYOUTS}")
    codes = arrays.array(f"{name}: codes", codes, (U8,))
    if codes.ndim != 3 or (layout == "input-major" and codes.shape[1] % BLOCK):
        raise ValueError(f"{name}: codes has shape {codes.shape}, which does not suit {layout!r}")
    scales = arrays.byte_array(f"{name}: scales", scales, 2 if layout == "swizzled" else 3)
    count, rows, half_columns = codes.shape
    n, k = (2 * half_columns, rows) if layout == "input-major" else (rows, 2 * half_columns)
    shapes = {"plain": (n, k // BLOCK), "swizzled": (swizzled_size(n, k // BLOCK),)}
    needed = count, *shapes.get(layout, (k // BLOCK, n))
    arrays.require_shape(f"{name}: for the layout {layout!r}, scales", scales.shape, needed)
    numbers = arrays.float32s(f"{name}: global_scales", global_scales, arrays.device_of(codes))
    if numbers.size != 1:
        arrays.require_shape(f"{name}: global_scales", numbers.shape, (len(codes),))

    tensors = []
    for index, (own_codes, own_scales) in enumerate(zip(codes, scales, strict=True)):
        if layout == "input-major":
            own_codes = _output_major(own_codes)
        if layout == "swizzled":
            own_scales = nvfp4.unswizzle_scales(own_scales, (n, k // BLOCK))
        elif layout != "plain":
            own_scales = nvfp4.transpose(own_scales)
        number = numbers if numbers.size == 1 else numbers[index]
        tensors.append(nvfp4.Tensor(own_codes, own_scales, number, divides=divides))
    return tensors


def _output_major(codes: Array) -> Array:
    """[K, N/2] to [N, K/2]: a transpose of nibbles."""
    device = arrays.device_of(codes)
    turned = nvfp4.transpose(codes)
    even_k, odd_k = turned[:, 0::2], turned[:, 1::2]
    result = arrays.empty((2 * len(turned), turned.shape[1] // 2), U8, device)
    with runtime.on_device(device):
        result[0::2] = even_k & 0x0F | odd_k << 4
        result[1::2] = even_k >> 4 | odd_k & 0xF0
    return result
