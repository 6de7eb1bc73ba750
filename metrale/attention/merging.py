"""The merge of results over separate tokens."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..reference.floats import F32
from ..reference.gpu import ceil_div
from ..runtime import Kernel
from ..runtime.structs import I32, I64, Pointer, Struct
from .output import Output, wanted

MAX_PARTS = 1 << 16
_THREADS, _THREAD_COLUMNS = 128, 4


class MergeParams(Struct):
    outputs: Pointer
    lses: Pointer
    queries: I64
    parts: I32
    output: Output


MERGE = Kernel("attention/merge.cu", "attention::merge_outputs", MergeParams)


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
            blocks = ceil_div(count * ceil_div(columns, _THREAD_COLUMNS), _THREADS)
            grid = device, runtime.gpu_of(device), blocks, _THREADS
            launch = runtime.launch_of(MERGE, *grid, Element=outputs.dtype)
            launch(MergeParams(outputs.data.ptr, lses.data.ptr, count, parts, results))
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
