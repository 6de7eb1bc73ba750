"""From a pool to dense BF16 rows. Rows that are not valid are zeros, and are never read."""

import math
from typing import NamedTuple

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import INT32, Array
from ..common.index_array import IndexArray, index_array, index_type
from ..reference import fp8kv as twin
from ..reference.floats import BF16
from ..reference.gpu import ceil_div, round_up
from ..runtime import Kernel
from ..runtime.structs import I32, Pointer, Struct
from .pool import BOOL, Pool, PoolView, Shape


class GatherWindowParams(Struct):
    pool: PoolView
    out: Pointer
    valid: Pointer
    held_positions: IndexArray
    slots: IndexArray
    rows: I32


class GatherTopKParams(Struct):
    pool: PoolView
    out: Pointer
    valid: Pointer
    block_table: IndexArray
    indices: IndexArray
    entry_counts: IndexArray
    rows: I32
    request_rows: I32


class GatherAllParams(Struct):
    pool: PoolView
    out: Pointer
    lengths: Pointer
    block_table: IndexArray
    block_lens: IndexArray
    entry_counts: IndexArray
    request_blocks: I32
    block_rows: I32
    prefetches: I32


GATHER_WINDOW = Kernel("fp8kv/gather.cu", "fp8kv::gather_window", GatherWindowParams)
GATHER_TOP_K = Kernel("fp8kv/gather.cu", "fp8kv::gather_top_k", GatherTopKParams)
GATHER_ALL = Kernel("fp8kv/gather.cu", "fp8kv::gather_all", GatherAllParams)


class Tile(NamedTuple):
    """What a block moves at once: at most 32 rows."""

    warps: int
    rows_per_warp: int

    @property
    def rows(self) -> int:
        return self.warps * self.rows_per_warp


# These settings change no result.
TILE = Tile(8, 4)
SMALL_TILE, SMALL_ROWS = Tile(4, 1), 2048  # a few rows are done sooner by more SMs
PREFETCHED_ROWS = 16384  # beyond this, most blocks start after the kernel ahead has ended
# Each block of `gather_all` reads the table up to its own rows, so a wider table means larger
# shares, and the whole cost stays linear.
COLUMNS_PER_ROW = 256


def gather_window(
    codes: Array,
    rope: Array,
    scales: Array,
    held_positions: Array,
    slots: Array,
    *,
    out: Array | tuple[Array, Array] = None,
) -> tuple[Array, Array]:
    """The rings of `slots` [...]: rows [..., window, D] in ring order, and which are valid.

    A row is valid if its slot is in the pool and its `held_positions` entry is not negative.
    """
    pool = Pool("fp8kv.gather_window", codes, rope, scales)
    held = pool.operand("held_positions", held_positions, (pool.blocks, pool.entries))
    slots = pool.operand("slots", slots)
    shape = (*slots.shape, pool.entries)
    call = _Call(pool, shape, shape, BOOL, out)
    if pool.device is None:
        return call.deliver(*twin.gather_window(*pool.parts, held, slots))
    blocks = ceil_div(call.rows, call.tile.rows)
    return call.launch(GATHER_WINDOW, blocks, {"Held": held, "Slot": slots}, call.rows)


def gather_all(
    codes: Array,
    rope: Array,
    scales: Array,
    block_table: Array,
    block_lens: Array,
    *,
    entry_counts: Array = None,
    out: Array | tuple[Array, Array] = None,
) -> tuple[Array, Array]:
    """Each request's entries [..., columns * entries, D], and their number as int32 [...].

    block_table: [..., columns]. A block id outside the pool is skipped, and later rows move up.
    block_lens: [...], how many of the columns are in use.
    entry_counts: [...], how many entries have been written. Only blocks of one entry need none.
    """
    pool = Pool("fp8kv.gather_all", codes, rope, scales)
    table = pool.table(block_table)
    requests, columns = table.shape[:-1], table.shape[-1]
    lens = pool.operand("block_lens", block_lens, requests)
    pool.require_counts(entry_counts)
    counts = None if entry_counts is None else pool.operand("entry_counts", entry_counts, requests)
    rows = columns * pool.entries
    call = _Call(pool, (*requests, rows), requests, INT32, out)
    if pool.device is None:
        return call.deliver(*twin.gather_all(*pool.parts, table, lens, entry_counts=counts))
    share = round_up(max(1, columns // COLUMNS_PER_ROW), call.tile.rows)
    shares = ceil_div(rows, share)
    prefetches = call.format.is_aligned and call.rows <= PREFETCHED_ROWS
    arguments = {"Block": table, "BlockLen": lens, "Count": counts}, shares, share, prefetches
    is_one_tile = share == call.tile.rows
    return call.launch(GATHER_ALL, lens.size * shares, *arguments, IS_ONE_TILE=is_one_tile)


def gather_top_k(
    codes: Array,
    rope: Array,
    scales: Array,
    block_table: Array,
    indices: Array,
    *,
    entry_counts: Array = None,
    out: Array | tuple[Array, Array] = None,
) -> tuple[Array, Array]:
    """The entries that `indices` [..., k] name: rows [..., k, D], and which are valid.

    block_table: a row for each query, or for each request if the requests are the leading axes of
        the queries. With None, an index counts through the whole pool.
    entry_counts: [...]. For each query, indices from this one on are not valid.
    """
    pool = Pool("fp8kv.gather_top_k", codes, rope, scales)
    table = None if block_table is None else pool.table(block_table)
    indices = pool.operand("indices", indices, min_ndim=1)
    queries, top_k = indices.shape[:-1], indices.shape[-1]
    requests = () if table is None else table.shape[:-1]
    request_rows = pool.per_request("block_table", requests, queries) * top_k
    counts = None if entry_counts is None else pool.operand("entry_counts", entry_counts, queries)
    call = _Call(pool, indices.shape, indices.shape, BOOL, out)
    if pool.device is None:
        return call.deliver(*twin.gather_top_k(*pool.parts, table, indices, entry_counts=counts))
    blocks = ceil_div(call.rows, call.tile.rows)
    inputs = {"Block": table, "Index": indices, "Count": counts}
    return call.launch(GATHER_TOP_K, blocks, inputs, call.rows, request_rows)


class _Call:
    """A gather's two results: the rows, and the report of which are valid."""

    def __init__(
        self, pool: Pool, shape: Shape, report_shape: Shape, report_dtype: np.dtype, out: object
    ) -> None:
        self.pool, self.rows = pool, math.prod(shape)
        pool.require_few("the result", self.rows)
        self.kinds = ((*shape, pool.head_dim), BF16), (report_shape, report_dtype)
        if not isinstance(out, tuple | list):
            self.out = pool.output("out", out, *self.kinds[0]), None
        elif len(out) == 2:
            self.out = (
                pool.output("out[0]", out[0], *self.kinds[0]),
                pool.output("out[1]", out[1], *self.kinds[1]),
            )
        else:
            raise ValueError(f"{pool.operation}: out must be the rows, or a pair of both results")
        if pool.device is not None:
            self.format, self.view = pool.for_kernel()
            self.tile = TILE if self.format.is_aligned and self.rows > SMALL_ROWS else SMALL_TILE

    def deliver(self, rows: Array, report: Array) -> tuple[Array, Array]:
        return arrays.deliver(rows, self.out[0]), arrays.deliver(report, self.out[1])

    def launch(
        self, kernel: Kernel, blocks: int, inputs: dict[str, Array], *sizes: int, **traits: object
    ) -> tuple[Array, Array]:
        """`inputs` are the kernel's index arrays, in order, by the traits that are their types."""
        device = self.pool.device
        assert device is not None
        usable = [None if out is None or self.pool.overlaps(out) else out for out in self.out]
        rows = arrays.destination(usable[0], *self.kinds[0], device, *inputs.values())
        report = arrays.destination(usable[1], *self.kinds[1], device, *inputs.values())
        if blocks:
            traits |= {name: index_type(array) for name, array in inputs.items()}
            traits |= {"WARPS": self.tile.warps, "ROWS": self.tile.rows_per_warp}
            grid = device, runtime.gpu_of(device), blocks, 32 * self.tile.warps
            launch = runtime.launch_of(kernel, *grid, shared_bytes=0, Format=self.format, **traits)
            pointers = rows.data.ptr, report.data.ptr
            launch(kernel.params(self.view, *pointers, *map(index_array, inputs.values()), *sizes))
        elif report.size:  # the lengths of tables with no columns
            arrays.clear(report)
        return self.deliver(rows, report)
