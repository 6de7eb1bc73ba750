"""From rows of floats into a pool, in place.

Of the rows that are bound for one place, that of the highest position is kept, and among equals
the last. NaN or infinity in a row makes NaN of all the values that share its scale.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import arrays, runtime
from ..arrays import FLOATS, INDEX_TYPES, KERNEL_TYPE, Array
from ..reference import Gpu
from ..reference import fp8kv as twin
from ..reference.fp8kv import places
from ..reference.fp8kv.formats import TINY, default_min_scale
from ..reference.gpu import ceil_div
from .pool import (
    BOOL,
    INDICES_PARAMETER,
    MAX_ROWS,
    POOL_PARAMETER,
    Format,
    Pool,
    index_types,
    indices_argument,
)

SOURCE = "fp8kv/write.cu"

# Up to here each token compares itself with all others, and one kernel does it all. More tokens
# first claim their places in a hash table.
COMPARED_TOKENS = 256

_THREADS = 128
_CLAIM_PARAMETERS = f"{POOL_PARAMETER} {INDICES_PARAMETER * 2}Pq3i Pi"
_WRITE_PARAMETERS = f"{_CLAIM_PARAMETERS} {INDICES_PARAMETER} P P f"


class Variant(NamedTuple):
    row_format: Format
    index_types: tuple[str, ...]
    dtype: np.dtype
    gpu: Gpu

    def defines(self) -> dict[str, object]:
        own = {"ELEMENT": KERNEL_TYPE[self.dtype]}
        return self.row_format.defines(self.index_types, self.gpu) | own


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
) -> None:
    """Writes each of rows [..., D] to index `position % window` of its request's ring.

    held_positions: [slots, window], the position of each row of the pool, or -1. It is updated,
        and a row is not replaced by one of a lower position.
    slots: the ring of each row, or of each request if the requests are the rows' leading axes.
    positions: [...]. A row is skipped if this is negative, or its slot is not in the pool.
    min_scale: the least scale. For UE8M0 it defaults to vLLM's, 1e-4 / 448.
    """
    pool = Pool("fp8kv.append_window", codes, rope, scales)
    rows, positions = _checked_rows(pool, rows, positions)
    held = arrays.array("fp8kv.append_window: held_positions", held_positions, INDEX_TYPES)
    pool.output("held_positions", held, (pool.blocks, pool.entries), held.dtype)
    slots = pool.operand("slots", slots)
    per_request = pool.per_request("slots", slots.shape, positions.shape)
    min_scale = _checked_min_scale(pool, min_scale, is_window=True)
    if pool.device is None:
        twin.append_window(*pool.parts, held, rows, slots, positions, min_scale=min_scale)
        return
    tokens = _Tokens(positions, slots[..., None], None, places.MAX_POSITIONS, per_request, 0)
    dense_held = arrays.dense(held)
    _write(pool, rows, tokens, min_scale, held=dense_held)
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
    mask: bool [...]. A row is skipped if this is false, its position is negative, or its block id
        is not in the pool.
    min_scale: the least scale. For UE8M0 it defaults to vLLM's, 1e-4 / 448.
    overflow: a bool array of shape (). A position beyond the table is an error, for which the host
        waits. Given this flag, or in a graph, its row is dropped instead, and the flag is set.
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

    is_capturing = pool.device is not None and runtime.is_capturing(pool.device)
    if overflow is None and not is_capturing and (last := _last(tokens)) >= capacity:
        raise ValueError(
            f"fp8kv.write_entries: positions has {last}, but there is room for only {capacity}"
        )
    if pool.device is not None:
        _write(pool, rows, tokens, min_scale, overflow=overflow)
        return
    if overflow is not None:
        overflow |= _last(tokens) >= capacity
    options = {"ratio": ratio, "mask": mask, "min_scale": min_scale}
    twin.write_entries(*pool.parts, rows, table, positions, **options)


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


def _last(tokens: _Tokens) -> int:
    """The highest position that is not masked, or a negative number."""
    positions = arrays.moved(tokens.positions, None)
    chosen = positions if tokens.mask is None else positions[arrays.moved(tokens.mask, None)]
    return int(chosen.max(initial=-1))


def _write(
    pool: Pool,
    rows: Array,
    tokens: _Tokens,
    min_scale: float,
    *,
    held: Array = None,
    overflow: Array = None,
) -> None:
    count, device = tokens.positions.size, pool.device
    assert device is not None
    if not count:
        return
    row_format, pool_values = pool.for_kernel()
    types = index_types(tokens.positions, tokens.table, held)
    variant = Variant(row_format, types, rows.dtype, runtime.gpu_of(device))
    bids = (
        *pool_values,
        *indices_argument(tokens.positions),
        *indices_argument(tokens.table),
        arrays.address(tokens.mask),
        tokens.capacity,
        count,
        tokens.per_request,
        tokens.ratio,
    )
    claims, bits = None, (2 * count - 1).bit_length()
    if count > COMPARED_TOKENS:
        claims = runtime.empty((1 << bits, 2), np.dtype(np.uint64), device, workspace="claims")
        arrays.clear(claims)
        _launch("claim", ceil_div(count, _THREADS), variant, device)(*bids, claims.data.ptr, bits)
    _launch("write_rows", ceil_div(32 * count, _THREADS), variant, device)(
        *bids,
        arrays.address(claims),
        bits,
        *indices_argument(held),
        rows.data.ptr,
        arrays.address(overflow),
        min_scale,
    )


@lru_cache(maxsize=4096)
def _launch(name: str, blocks: int, variant: Variant, device: int) -> runtime.Launch:
    writes = name == "write_rows"
    parameters = _WRITE_PARAMETERS if writes else _CLAIM_PARAMETERS
    kernel = runtime.kernel(SOURCE, name, parameters, device, **variant.defines())
    return runtime.Launch(kernel, blocks, _THREADS, dependent=writes)
