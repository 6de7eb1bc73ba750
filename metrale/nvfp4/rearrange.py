"""To and from the byte layouts of other libraries. Leading dimensions are a batch."""

import math

from .. import reference
from ..common import arrays
from ..common.arrays import Array
from ..reference.floats import U8
from ..reference.gpu import ceil_div
from ..runtime import Kernel
from ..runtime.structs import I64, Pointer, Struct
from .tiles import conversion

_PIECE_BYTES = 16  # what one thread swizzles
_SQUARE, _SQUARE_THREADS = 64, 256  # the side of what one block transposes, and its threads


class RearrangeParams(Struct):
    source: Pointer
    result: Pointer
    rows: I64
    columns: I64
    swizzled_pieces: I64 = 0


SWIZZLE, UNSWIZZLE, TRANSPOSE = (
    Kernel("nvfp4/rearrange.cu", f"nvfp4::{name}", RearrangeParams)
    for name in ("swizzle_scales", "unswizzle_scales", "transpose_bytes")
)


def swizzle_scales(scales: Array, *, out: Array = None) -> Array:
    """Scales [..., N, K/16] in the flat order of CUTLASS and cuBLAS, padded with zeros."""
    scales = arrays.byte_array("nvfp4.swizzle_scales: scales", scales, 2)
    *batch, rows, blocks = scales.shape
    shape, device = (*batch, reference.nvfp4.swizzled_size(rows, blocks)), arrays.device_of(scales)
    out = arrays.checked_out("nvfp4.swizzle_scales: out", out, shape, U8, device)
    if device is None:
        return arrays.deliver(reference.nvfp4.swizzle_scales(scales), out)
    pieces = math.prod(shape) // _PIECE_BYTES
    return _run(SWIZZLE, scales, shape, out, pieces, rows, blocks, pieces)


def unswizzle_scales(swizzled: Array, shape: tuple[int, int], *, out: Array = None) -> Array:
    """The inverse of `swizzle_scales`; `shape` is (N, K/16)."""
    swizzled = arrays.byte_array("nvfp4.unswizzle_scales: swizzled", swizzled, 1)
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"nvfp4.unswizzle_scales: shape is {shape}; it must be (N, K/16)")
    rows, blocks = (arrays.integer("nvfp4.unswizzle_scales: a size", n, 0, 1 << 62) for n in shape)
    batch, device = swizzled.shape[:-1], arrays.device_of(swizzled)
    needed = (*batch, reference.nvfp4.swizzled_size(rows, blocks))
    arrays.require_shape("nvfp4.unswizzle_scales: swizzled", swizzled.shape, needed)
    plain = (*batch, rows, blocks)
    out = arrays.checked_out("nvfp4.unswizzle_scales: out", out, plain, U8, device)
    if device is None:
        return arrays.deliver(reference.nvfp4.unswizzle_scales(swizzled, (rows, blocks)), out)
    pieces = swizzled.size // _PIECE_BYTES
    return _run(UNSWIZZLE, swizzled, plain, out, pieces, rows, blocks, pieces)


def transpose(array: Array, *, out: Array = None) -> Array:
    """A row-major copy of some bytes with the last two dimensions swapped.

    It turns codes [K/2, N] into [N, K/2], and scales [K/16, N] into [N, K/16], and back.
    The two nibbles of a byte stay together.
    """
    array = arrays.byte_array("nvfp4.transpose: array", array, 2)
    *batch, rows, columns = array.shape
    shape, device = (*batch, columns, rows), arrays.device_of(array)
    out = arrays.checked_out("nvfp4.transpose: out", out, shape, U8, device)
    if device is None:
        return arrays.deliver(reference.nvfp4.transpose(array), out)
    squares = math.prod(batch) * ceil_div(rows, _SQUARE) * ceil_div(columns, _SQUARE)
    return _run(TRANSPOSE, array, shape, out, squares * _SQUARE_THREADS, rows, columns)


def _run(
    kernel: Kernel, source: Array, shape: tuple[int, ...], out: Array, threads: int, *sizes: int
) -> Array:
    source, device = arrays.dense(source), source.data.device_id
    result = arrays.destination(out, shape, U8, device, source)
    if threads:
        conversion(kernel, device, threads)(
            RearrangeParams(source.data.ptr, result.data.ptr, *sizes)
        )
    return arrays.deliver(result, out)
