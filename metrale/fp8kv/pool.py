"""A pool's three arrays and the indices into it: checked, and as `kernels/fp8kv/pool.cuh` has them.

The kernels follow a pool's strides, so it is never copied.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..common import arrays
from ..common.arrays import INDEX_TYPES, Array
from ..common.display import Summarized, Summary
from ..reference.floats import BF16, F32, U8
from ..reference.fp8kv.formats import scale_groups
from ..runtime.structs import I32, I64, Pointer, Struct

MAX_HEAD_DIM = 1 << 16
MAX_ROWS = 1 << 30  # of a pool, of a row of a table, and of a call
BOOL = np.dtype(bool)

Shape = tuple[int, ...]


class StridedArray(Struct):
    base: Pointer
    block_stride: I64
    entry_stride: I64
    value_stride: I64


class PoolView(Struct):
    """The kernels' Pool."""

    codes: StridedArray
    rope: StridedArray
    scales: StridedArray
    blocks: I32
    entries: I32


class Format(NamedTuple):
    """The kernels' RowFormat. As text it is that type's name."""

    code_dims: int
    rope_dims: int
    is_ue8m0: bool
    is_aligned: bool

    def __str__(self) -> str:
        return f"fp8kv::RowFormat<{', '.join(str(int(field)) for field in self)}>"


class _Three(NamedTuple):
    codes: Array
    rope: Array
    scales: Array


class PoolArrays(Summarized, _Three):
    """The tuple (codes, rope, scales), with a repr that describes the pool."""

    def _summary(self) -> Summary:
        pool = Pool("fp8kv.PoolArrays", *self)
        fields = {
            "blocks": pool.blocks,
            "entries": pool.entries,
            "head_dim": pool.head_dim,
            "rope_dim": pool.head_dim - pool.code_dims,
            "scales": "ue8m0" if pool.is_ue8m0 else "float32",
            "device": arrays.device_name(pool.device),
        }
        rows = pool.blocks * pool.entries
        scale_bytes = rows * scale_groups(pool.code_dims) if pool.is_ue8m0 else pool.scales.nbytes
        memory = {
            "codes": pool.codes.nbytes,
            "exact RoPE values": pool.rope.nbytes,
            "scales": scale_bytes,
            "padding of scales": pool.scales.nbytes - scale_bytes,
        }
        return Summary("fp8kv.PoolArrays", fields, rows * pool.head_dim, memory)


class Pool:
    """The checked arrays of one call. `operation` names that call in errors."""

    def __init__(self, operation: str, codes: Array, rope: Array, scales: Array) -> None:
        self.operation = operation
        self.codes = arrays.byte_array(f"{operation}: codes", codes, 0)
        self.rope = arrays.array(f"{operation}: rope", rope, (BF16,))
        self.scales = arrays.array(f"{operation}: scales", scales, (F32, U8))
        self.parts = self.codes, self.rope, self.scales
        self.device = arrays.device_of(self.codes)
        arrays.require_device(f"{operation}: rope", arrays.device_of(self.rope), self.device)
        arrays.require_device(f"{operation}: scales", arrays.device_of(self.scales), self.device)
        self.is_ue8m0 = self.scales.dtype == U8
        shapes = self.codes.shape, self.rope.shape, self.scales.shape
        _check_shapes(operation, *shapes, self.is_ue8m0)
        self.blocks, self.entries, self.code_dims = self.codes.shape
        self.head_dim = self.code_dims + self.rope.shape[-1]

    def require_writable(self) -> None:
        for name, part in zip(("codes", "rope", "scales"), self.parts, strict=True):
            self.output(name, part, part.shape, part.dtype)

    def output(self, name: str, value: Array, shape: Shape, dtype: np.dtype) -> Array:
        """An array that the call writes, or None."""
        return arrays.checked_out(f"{self.operation}: {name}", value, shape, dtype, self.device)

    def operand(
        self,
        name: str,
        value: Array,
        shape: Shape | None = None,
        dtypes: tuple[np.dtype, ...] = INDEX_TYPES,
        min_ndim: int = 0,
    ) -> Array:
        """An array that the call reads; on a GPU it is made dense."""
        name = f"{self.operation}: {name}"
        found = arrays.array(name, value, dtypes, min_ndim)
        arrays.require_device(name, arrays.device_of(found), self.device)
        if shape is not None:
            arrays.require_shape(name, found.shape, shape)
        return found if self.device is None else arrays.dense(found)

    def table(self, value: Array) -> Array:
        table = self.operand("block_table", value, min_ndim=1)
        self.require_few("a row of block_table", table.shape[-1] * self.entries)
        return table

    def require_counts(self, entry_counts: Array) -> None:
        if entry_counts is None and self.entries > 1:
            raise TypeError(
                f"{self.operation}: entry_counts is missing. Without it, the tail of a request's "
                "last block would show the rows of the request that had that block before"
            )

    def per_request(self, name: str, requests: Shape, shape: Shape) -> int:
        """How many of `shape`'s items each request has, if its leading axes are the requests."""
        if shape[: len(requests)] != requests:
            raise ValueError(
                f"{self.operation}: {name} is for requests of shape {requests}; "
                f"those must be the leading axes of {shape}"
            )
        return math.prod(shape[len(requests) :])

    def require_few(self, name: str, rows: int) -> None:
        if rows > MAX_ROWS:
            raise ValueError(f"{self.operation}: {name} has {rows} rows; the limit is 2^30")

    def for_kernel(self) -> tuple[Format, PoolView]:
        parts = tuple((part.data.ptr, part.shape, part.strides) for part in self.parts)
        return _for_kernel(parts, self.is_ue8m0)

    def overlaps(self, dense: Array) -> bool:
        """Whether a dense GPU array reaches into the span of memory of one of the three."""
        start, end = dense.data.ptr, dense.data.ptr + dense.nbytes
        for part in self.parts:
            below, above = _reach(part.shape, part.strides)
            if start < part.data.ptr + above + part.itemsize and part.data.ptr + below < end:
                return True
        return False


def _check_shapes(operation: str, codes: Shape, rope: Shape, scales: Shape, is_ue8m0: bool) -> None:
    def refuse(name: str, shape: Shape, needed: str) -> ValueError:
        return ValueError(f"{operation}: {name} has shape {shape}; it must be {needed}")

    if len(codes) != 3 or 0 in codes[1:]:
        raise refuse("codes", codes, "[blocks, entries, dims], with at least one entry and dim")
    blocks, entries, code_dims = codes
    if len(rope) != 3 or rope[:2] != (blocks, entries):
        raise refuse("rope", rope, f"[{blocks}, {entries}, dims]")
    if max(blocks, 1) * entries > MAX_ROWS or code_dims + rope[2] > MAX_HEAD_DIM:
        raise refuse("codes", codes, "at most 2^30 rows, of at most 2^16 dims with rope's")
    if not is_ue8m0:
        if scales != (blocks, entries):
            raise refuse("scales", scales, f"[{blocks}, {entries}] if it is float32")
    elif len(scales) != 3 or scales[:2] != (blocks, entries) or scales[2] < scale_groups(code_dims):
        needed = f"[{blocks}, {entries}, {scale_groups(code_dims)} or more] if it is uint8"
        raise refuse("scales", scales, needed)


@lru_cache(maxsize=1024)
def _for_kernel(
    parts: tuple[tuple[int, Shape, Shape], ...], is_ue8m0: bool
) -> tuple[Format, PoolView]:
    (blocks, entries, code_dims), rope_dims = parts[0][1], parts[1][1][2]
    is_aligned, views = code_dims % 16 == 0 and rope_dims % 8 == 0, []
    needs = (16, 1), (16, 2), (1, 1) if is_ue8m0 else (4, 4)  # alignment, and a value's bytes
    for (pointer, shape, strides), (alignment, value_bytes) in zip(parts, needs, strict=True):
        # The stride of an axis of one item may be anything.
        steps = [step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
        value_step = steps[2] if len(shape) == 3 and shape[2] > 1 else value_bytes
        if math.prod(shape):
            is_aligned &= math.gcd(pointer, *steps[:2]) % alignment == 0
            is_aligned &= value_step == value_bytes
        views.append(StridedArray(pointer, steps[0], steps[1], value_step))
    view = PoolView(views[0], views[1], views[2], blocks, entries)
    return Format(code_dims, rope_dims, is_ue8m0, is_aligned), view


@lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The offsets of an array's lowest and highest items from its first."""
    ends = [max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
