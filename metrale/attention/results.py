"""What the attention operations share: their results, and the merge of partial ones."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, KERNEL_TYPE, Array, Device
from ..reference import Gpu
from ..reference.floats import F32
from ..reference.gpu import ceil_div

PARTS, RESULTS = "2Pi", "2P2i"
"""The fields of the kernels' Parts and Results."""
MAX_PARTS, MAX_SCALE = 1 << 16, 1e38
_JOIN_WARPS, _QUAD, _TALLY_FLOATS = 4, 4, 2


class Wanted(NamedTuple):
    """The output that a caller has asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    out: Array

    def on_gpu(self, device: int, has_lse: bool, *inputs: Array) -> tuple[Array, Array, tuple]:
        """Arrays for the output and the log-sum-exp, and the kernels' Results for them."""
        output = arrays.destination(self.out, self.shape, self.dtype, device, *inputs)
        lse = runtime.empty(self.shape[:-1], F32, device) if has_lse else None
        pointers = output.data.ptr, arrays.address(lse)
        return output, lse, (*pointers, self.shape[-1], FLOATS.index(self.dtype))


def wanted(
    operation: str,
    shape: tuple[int, ...],
    default: np.dtype,
    dtype: DTypeLike | None,
    out: object,
    device: Device,
) -> Wanted:
    chosen = (
        default if dtype is None else arrays.checked_dtype(f"{operation}: dtype", dtype, FLOATS)
    )
    return Wanted(
        shape, chosen, arrays.checked_out(f"{operation}: out", out, shape, chosen, device)
    )


def checked_scale(operation: str, scale: object, head_dim: int) -> float:
    found = head_dim**-0.5 if scale is None else arrays.real(f"{operation}: scale", scale)
    if abs(found) > MAX_SCALE:
        raise ValueError(f"{operation}: scale is {scale}; the limit is {MAX_SCALE}")
    return found


def room_for_parts(queries: int, most: int, width: int, device: int) -> tuple[Array, tuple]:
    """A workspace, and the kernels' Parts for it."""
    floats = queries * most * (width + _TALLY_FLOATS)
    workspace = runtime.empty((floats,), F32, device, workspace="parts")
    sums = workspace.data.ptr
    return workspace, (sums + F32.itemsize * queries * most * width, sums, most)


def join_launch(
    kernel: runtime.Kernel,
    queries: int,
    columns: int,
    lanes: int,
    gpu: Gpu,
    shared_percent: int = 100,
) -> runtime.Launch:
    """Of a kernel in which so many lanes join the parts of each four columns."""
    blocks = ceil_div(queries * ceil_div(columns * lanes, _QUAD * 32), _JOIN_WARPS)
    # Idle SMs would take all the blocks. Unused shared memory holds each to its share.
    ballast = (gpu.shared_bytes(ceil_div(blocks, gpu.sms) + 1) + 1024) * shared_percent // 100
    return runtime.Launch(
        kernel,
        blocks,
        32 * _JOIN_WARPS,
        shared_bytes=ballast,
        dependent=True,
        shared_percent=shared_percent,
    )


def merge(
    outputs: Array | Sequence[Array],
    lses: Array | Sequence[Array],
    *,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """The output and log-sum-exp of attention over all tokens, from those over separate sets.

    outputs: [parts, ..., head_dim], or a list of the parts.
    lses: float32 [parts, ...], or a list. A part whose log-sum-exp is minus infinity is ignored.
    """
    outputs, lses = (
        _stacked("merge: outputs", outputs, FLOATS, 1),
        _stacked("merge: lses", lses, (F32,), 0),
    )
    device = arrays.device_of(outputs)
    arrays.require_device("merge: lses", arrays.device_of(lses), device)
    arrays.require_shape("merge: lses", lses.shape, outputs.shape[:-1])
    parts, *queries, columns = outputs.shape
    if parts > MAX_PARTS or not columns:
        raise ValueError(
            f"merge: outputs has shape {outputs.shape}; "
            f"it needs at most {MAX_PARTS} parts and at least one column"
        )
    result = wanted("merge", outputs.shape[1:], outputs.dtype, dtype, out, device)
    if device is None:
        output, lse = reference.attention.merge(outputs, lses, dtype=result.dtype)
    else:
        outputs, lses, count = arrays.dense(outputs), arrays.dense(lses), math.prod(queries)
        output, lse, results = result.on_gpu(device, True, outputs, lses)
        if count:
            launch = _launch(count, columns, outputs.dtype, device, runtime.gpu_of(device))
            launch(outputs.data.ptr, lses.data.ptr, count, parts, *results)
    return arrays.deliver(output, result.out), lse


def _stacked(name: str, value: object, dtypes: tuple[np.dtype, ...], part_ndim: int) -> Array:
    if not isinstance(value, list | tuple):
        return arrays.array(name, value, dtypes, 1 + part_ndim)
    if not value:
        raise ValueError(f"{name} is empty; it needs at least one part")
    first = arrays.array(f"{name}[0]", value[0], dtypes, part_ndim)
    device = arrays.device_of(first)
    stack = arrays.empty((len(value), *first.shape), first.dtype, device)
    for index, item in enumerate(value):
        part = arrays.checked(f"{name}[{index}]", item, (first.dtype,), first.shape, device)
        arrays.copy_into(stack[index, ...], part)
    return stack


@lru_cache(maxsize=1024)
def _launch(queries: int, columns: int, dtype: np.dtype, device: int, gpu: Gpu) -> runtime.Launch:
    defines = {"ELEMENT": KERNEL_TYPE[dtype], "HOPPER": int(gpu.is_hopper)}
    kernel = runtime.kernel("attention/merge.cu", "merge", f"P P q i {RESULTS}", device, **defines)
    return join_launch(kernel, queries, columns, 1, gpu)
