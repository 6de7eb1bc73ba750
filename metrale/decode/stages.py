"""The stages that work along each token's row."""

from functools import lru_cache

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, HALVES, INDEX_TYPES, Array
from ..reference.gpu import Gpu, ceil_div
from . import checks, kernels

MAX_NORM_WIDTH = 1 << 15
_THREADS = 256


def rms_norm(x: Array, weight: Array, *, eps: float = 1e-6, out: Array = None) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis, rounded once to x's dtype."""
    name = "decode.rms_norm"
    x, device = checks.rows(f"{name}: x", x)
    width = arrays.integer(f"{name}: the width of x", x.shape[-1], 1, MAX_NORM_WIDTH)
    weight = checks.operand(f"{name}: weight", weight, FLOATS, (width,), device)
    eps = checks.epsilon(name, eps)
    out = arrays.checked_out(f"{name}: out", out, x.shape, x.dtype, device)
    if device is None:
        return arrays.deliver(reference.decode.rms_norm(x, weight, eps=eps), out)
    x = arrays.dense(x)
    y = arrays.destination(out, x.shape, x.dtype, device, x, weight)
    if y.size:
        rows, gpu = y.size // width, runtime.gpu_of(device)
        launch = _norm_launch(rows, width, x.dtype, weight.dtype, device, gpu)
        launch(kernels.NormParams(y.data.ptr, x.data.ptr, weight.data.ptr, eps))
    return arrays.deliver(y, out)


@lru_cache(maxsize=4096)
def _norm_launch(
    rows: int, width: int, dtype: np.dtype, weight_type: np.dtype, device: int, gpu: Gpu
) -> runtime.Launch:
    warps = reference.decode.norm_warps(width)
    traits = {"Element": dtype, "Weight": weight_type, "COLUMNS": width, "WARPS": warps}
    return runtime.launch_of(kernels.NORM, device, gpu, rows, 32 * warps, **traits)


def add(x: Array, residual: Array, *, factor: float = 1.0, out: Array = None) -> Array:
    """x * factor + residual, in float32."""
    name = "decode.add"
    x, device = checks.rows(f"{name}: x", x)
    residual = checks.operand(f"{name}: residual", residual, (x.dtype,), x.shape, device)
    factor = arrays.real(f"{name}: factor", factor)
    out = arrays.checked_out(f"{name}: out", out, x.shape, x.dtype, device)
    if device is None:
        return arrays.deliver(reference.decode.add(x, residual, factor=factor), out)
    return _elementwise(
        kernels.ADD, x.shape, _vector(x.size), out, [arrays.dense(x), residual], factor
    )


def gate(x: Array, *, run: int | None = None, out: Array = None) -> Array:
    """silu(gates) * ups, [..., I], from x [..., 2 I].

    run: a row of x has so many gates, then their ups, and so on. By default all gates come first.
    """
    name = "decode.gate"
    x, device = checks.rows(f"{name}: x", x)
    width = x.shape[-1] // 2
    run = max(width, 1) if run is None else arrays.integer(f"{name}: run", run, 1, 1 << 30)
    if x.shape[-1] % (2 * run):
        raise ValueError(f"{name}: x has shape {x.shape}; its rows must be whole runs of 2 x {run}")
    shape = (*x.shape[:-1], width)
    out = arrays.checked_out(f"{name}: out", out, shape, x.dtype, device)
    if device is None:
        return arrays.deliver(reference.decode.gate(x, run=run), out)
    return _elementwise(
        kernels.GATE, shape, _vector(run), out, [arrays.dense(x)], run // _vector(run)
    )


def embed(ids: Array, table: Array, *, factor: float = 1.0, out: Array = None) -> Array:
    """table[ids] * factor. A negative id is padding, and gives zeros.

    An id past the table is refused on the host, and gives NaN on a GPU.
    """
    name = "decode.embed"
    table = arrays.array(f"{name}: table", table, HALVES, 2)
    arrays.require_shape(f"{name}: table", table.shape, table.shape[-2:])
    ids, device = arrays.array(f"{name}: ids", ids, INDEX_TYPES), arrays.device_of(table)
    arrays.require_device(f"{name}: ids", arrays.device_of(ids), device)
    checks.require_few(f"{name}: the result", ids.size * table.shape[1])
    factor, shape = arrays.real(f"{name}: factor", factor), (*ids.shape, table.shape[1])
    out = arrays.checked_out(f"{name}: out", out, shape, table.dtype, device)
    if device is None:
        if (last := ids.max(initial=-1)) >= len(table):
            raise ValueError(f"{name}: ids has {last}, but the table has {len(table)} rows")
        return arrays.deliver(reference.decode.embed(ids, table, factor=factor), out)
    inputs = [arrays.dense(table), arrays.saturated_int32s(ids)]
    vector, vocabulary = _vector(table.shape[1]), min(len(table), (1 << 31) - 1)
    return _elementwise(
        kernels.EMBED, shape, vector, out, inputs, table.shape[1] // vector, vocabulary, factor
    )


def _vector(run: int) -> int:
    """The values that a thread takes, if neighbours come in runs of this length."""
    return 1 if run % 8 else 8


def _elementwise(
    kernel: runtime.Kernel,
    shape: tuple[int, ...],
    vector: int,
    out: Array,
    inputs: list[Array],
    *numbers: float,
) -> Array:
    """The kernel's parameters are its output, the inputs and the numbers."""
    dtype, device = inputs[0].dtype, inputs[0].data.device_id
    y = arrays.destination(out, shape, dtype, device, *inputs)
    if vectors := y.size // vector:
        grid = device, runtime.gpu_of(device), ceil_div(vectors, _THREADS), _THREADS
        launch = runtime.launch_of(kernel, *grid, Element=dtype, VECTOR=vector)
        output = kernels.ElementwiseOutput(y.data.ptr, vectors)
        launch(kernel.params(output, *(array.data.ptr for array in inputs), *numbers))
    return arrays.deliver(y, out)
