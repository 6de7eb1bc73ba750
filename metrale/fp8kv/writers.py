"""From rows of floats into a pool, in place.

Of the rows that are bound for one place, that of the highest position is kept, and among equals
the last. NaN or infinity in a row makes NaN of all the values that share its scale.
"""

from typing import NamedTuple

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import FLOATS, INDEX_TYPES, Array
from ..common.index_array import IndexArray, index_array, index_type
from ..reference import Gpu
from ..reference import fp8kv as twin
from ..reference.fp8kv import places
from ..reference.fp8kv.formats import TINY, default_min_scale
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, I64, Float, Pointer, Struct
from .pool import BOOL, MAX_ROWS, Pool, PoolView

# Up to here each token compares itself with all others. More are first ranked in a hash table.
COMPARED_TOKENS = 256
_THREADS = 128


class TokensView(Struct):
    positions: IndexArray
    table: IndexArray
    mask: Pointer
    capacity: I64
    count: I32
    per_request: I32
    ratio: I32


class BestRanks(Struct):
    entries: Pointer = 0
    bits: I32 = 0


class WriteParams(Struct):
    pool: PoolView
    tokens: TokensView
    of_rows: BestRanks
    of_slots: BestRanks
    held: IndexArray
    rows: Pointer
    overflow: Pointer
    min_scale: Float


RANK, TRUNCATE, WRITE = (
    Kernel("fp8kv/write.cu", f"fp8kv::{name}", WriteParams)
    for name in ("rank_tokens", "truncate_windows", "write_rows")
)


class _Tokens(NamedTuple):
    """As in the kernel: a window has a table of one column, and a ratio of 0."""

    positions: Array
    table: Array
    mask: Array
    capacity: int
    per_request: int
    ratio: int


def append_window(
    codes: Array,
    rope: Array,
    scales: Array,
    held_positions: Array,
    rows: Array,
    slots: Array,
    positions: Array,
    *,
    min_scale: float | None = None,
    overflow: Array = None,
) -> None:
    """Writes each of rows [..., D] to index `position % entries` of its request's ring.

    The ring first loses its rows from the lowest new position on. It loses all of them unless it
    holds the position before that one, since they are then another request's.

    held_positions: [slots, entries], the position of each row of the pool, or a negative number.
    slots: the ring of each row, or of each request if the requests are the rows' leading axes.
    positions: [...]. A row is padding if this or its slot is negative.
    min_scale, overflow: as for `write_entries`.
    """
    pool = Pool("fp8kv.append_window", codes, rope, scales)
    rows, positions = _checked_rows(pool, rows, positions)
    held = arrays.array("fp8kv.append_window: held_positions", held_positions, INDEX_TYPES)
    pool.output("held_positions", held, (pool.blocks, pool.entries), held.dtype)
    slots = pool.operand("slots", slots)
    per_request = pool.per_request("slots", slots.shape, positions.shape)
    min_scale = _checked_min_scale(pool, min_scale, is_window=True)
    overflow = pool.output("overflow", overflow, (), BOOL)
    tokens = _Tokens(positions, slots[..., None], None, places.MAX_POSITIONS, per_request, 0)
    _check_room(pool, tokens, overflow)
    if pool.device is None:
        twin.append_window(*pool.parts, held, rows, slots, positions, min_scale=min_scale)
        return
    dense_held = arrays.dense(held)
    _write(pool, rows, tokens, min_scale, overflow, dense_held)
    arrays.deliver(dense_held, held)


def write_entries(
    codes: Array,
    rope: Array,
    scales: Array,
    rows: Array,
    block_table: Array,
    positions: Array,
    *,
    ratio: int = 1,
    mask: Array = None,
    min_scale: float | None = None,
    overflow: Array = None,
) -> None:
    """Writes each of rows [..., D] as its request's entry `position // ratio`.

    block_table: a row for each of `rows`, or for each request if the requests are their leading
        axes. With None, entries count through the whole pool.
    mask: bool [...]. A row is padding if this is false, or its position or block id is negative.
    min_scale: the least scale. For UE8M0 it defaults to vLLM's, 1e-4 / 448.
    overflow: a bool array of shape (). A row that has no place in the pool is an error, for which
        the host waits. Given this flag, or in a graph, the row is dropped and the flag is set.
    """
    pool = Pool("fp8kv.write_entries", codes, rope, scales)
    rows, positions = _checked_rows(pool, rows, positions)
    table = None if block_table is None else pool.table(block_table)
    requests, columns = ((), pool.blocks) if table is None else (table.shape[:-1], table.shape[-1])
    per_request = pool.per_request("block_table", requests, positions.shape)
    ratio = arrays.integer("fp8kv.write_entries: ratio", ratio, 1, MAX_ROWS)
    mask = None if mask is None else pool.operand("mask", mask, positions.shape, (BOOL,))
    min_scale = _checked_min_scale(pool, min_scale, is_window=False)
    overflow = pool.output("overflow", overflow, (), BOOL)
    capacity = places.capacity(columns, pool.entries, ratio)
    tokens = _Tokens(positions, table, mask, capacity, per_request, ratio)
    _check_room(pool, tokens, overflow)
    if pool.device is None:
        options = {"ratio": ratio, "mask": mask, "min_scale": min_scale}
        twin.write_entries(*pool.parts, rows, table, positions, **options)
    else:
        _write(pool, rows, tokens, min_scale, overflow)


def _checked_rows(pool: Pool, rows: Array, positions: Array) -> tuple[Array, Array]:
    pool.require_writable()
    rows = pool.operand("rows", rows, dtypes=FLOATS, min_ndim=1)
    arrays.require_shape(f"{pool.operation}: rows", rows.shape, (*rows.shape[:-1], pool.head_dim))
    pool.require_few("rows", rows.size // pool.head_dim)
    return rows, pool.operand("positions", positions, rows.shape[:-1])


def _checked_min_scale(pool: Pool, min_scale: float | None, *, is_window: bool) -> float:
    if min_scale is None:
        return default_min_scale(pool.is_ue8m0, is_window=is_window)
    name = f"{pool.operation}: min_scale"
    if not TINY <= arrays.real(name, min_scale) <= 1:
        raise ValueError(f"{name} is {min_scale}; it must be from {TINY} to 1")
    return float(min_scale)


def _check_room(pool: Pool, tokens: _Tokens, overflow: Array) -> None:
    """Raises if a row has no place, or sets the flag. On a GPU the kernel sets it."""
    if pool.device is not None and (overflow is not None or runtime.is_capturing(pool.device)):
        return
    positions = arrays.moved(tokens.positions, None)
    table = None if tokens.table is None else arrays.moved(tokens.table, None)
    if tokens.mask is not None:
        positions = np.where(arrays.moved(tokens.mask, None), positions, -1)
    found = places.of_tokens(pool.codes.shape, table, positions, tokens.ratio)
    if not (homeless := positions[found == places.MISSING]).size:
        return
    if overflow is not None:
        overflow[...] = True
    elif (last := homeless.max()) >= tokens.capacity:
        raise ValueError(
            f"{pool.operation}: positions has {last}, but there is room for only {tokens.capacity}"
        )
    else:
        name = "block_table" if tokens.ratio else "slots"
        raise ValueError(
            f"{pool.operation}: for position {last}, {name} has an id past the pool's "
            f"{pool.blocks} blocks; padding must be negative"
        )


def _write(
    pool: Pool, rows: Array, tokens: _Tokens, min_scale: float, overflow: Array, held: Array = None
) -> None:
    count, device = tokens.positions.size, pool.device
    assert device is not None
    if not count:
        return
    row_format, pool_view = pool.for_kernel()
    positions, table, mask, capacity, per_request, ratio = tokens
    indices = index_array(positions), index_array(table)
    view = TokensView(*indices, arrays.address(mask), capacity, count, per_request, ratio)
    kernels = [WRITE] if held is None else [TRUNCATE, WRITE]
    of_rows = of_slots = BestRanks()
    if count > COMPARED_TOKENS:
        bits = (2 * count - 1).bit_length()
        shape = len(kernels), 1 << bits, 2  # a hash table for each
        tables = runtime.empty(shape, np.dtype(np.uint64), device, workspace="best ranks")
        arrays.clear(tables)
        of_rows = BestRanks(tables.data.ptr, bits)
        of_slots = BestRanks(tables.data.ptr + (len(kernels) - 1) * tables.strides[0], bits)
        kernels.insert(0, RANK)
    operands = index_array(held), rows.data.ptr, arrays.address(overflow)
    params = WriteParams(pool_view, view, of_rows, of_slots, *operands, min_scale)
    traits = {"Format": row_format, "Element": rows.dtype, "Held": index_type(held)}
    traits |= {"Position": index_type(positions), "Block": index_type(table)}
    gpu = runtime.gpu_of(device)
    # All are compiled before any runs, so that an error changes nothing.
    for launch in [_launch(kernel, count, device, gpu, **traits) for kernel in kernels]:
        launch(params)


def _launch(kernel: Kernel, tokens: int, device: int, gpu: Gpu, **traits: object) -> Launch:
    grid = device, gpu, ceil_div(tokens if kernel is RANK else 32 * tokens, _THREADS), _THREADS
    return runtime.launch_of(kernel, *grid, shared_bytes=0, pdl=kernel is not RANK, **traits)
