"""The cases that time the FP8 cache."""

from functools import lru_cache, partial

import numpy as np

from .. import fp8kv, runtime
from ..arrays import Array
from ..reference.gpu import ceil_div
from .kernels import Result, copy_result, gaussian, require_same
from .timing import graph_microseconds, input_sets

ROW_BYTES = {"gather": 584, "gather580": 580}
_PAGES, _PAGE_SIZE = 32768, 64
_SLAB_ROWS = 1 << 17


def gather(kind: str, batch: int, rows: int) -> Result:
    """Each request's rows are in random pages of a pool of 1.2 GB or more."""
    cp, columns = runtime.cupy(), ceil_div(rows, _PAGE_SIZE)
    pages = max(_PAGES, batch * columns)
    pool = filled_pool(ROW_BYTES[kind], pages)
    moved = batch * rows * (ROW_BYTES[kind] + 2 * 512)
    lens, counts = (cp.full(batch, size, np.int32) for size in (columns, rows))
    calls = []
    for seed in range(input_sets(moved)):
        ids = np.random.default_rng(seed).choice(pages, (batch, columns), replace=False)
        table = cp.asarray(ids.astype(np.int32))
        call = partial(fp8kv.gather_all, *pool, table, lens, entry_counts=counts)
        out = call()
        calls.append(partial(call, out=out))

    # The twin is given only the last request's pages.
    codes, rope, scales = (_on_host(part, table[-1]) for part in pool)
    request = np.arange(columns), np.array(columns)
    twin = fp8kv.gather_all(codes, rope, scales, *request, entry_counts=np.array(rows))
    for actual, expected in zip(out, twin, strict=True):
        require_same(actual[-1].get(), expected)
    return copy_result(graph_microseconds(calls), moved)


@lru_cache(maxsize=1)
def filled_pool(row_bytes: int, pages: int) -> tuple[Array, Array, Array]:
    if row_bytes == 584:
        pool = fp8kv.split_pages(fp8kv.new_pages(pages, _PAGE_SIZE, device="cuda"))
    else:
        pool = fp8kv.new_pool(pages, _PAGE_SIZE, device="cuda")
    for first in range(0, pages * _PAGE_SIZE, _SLAB_ROWS):
        positions = runtime.cupy().arange(first, min(first + _SLAB_ROWS, pages * _PAGE_SIZE))
        fp8kv.write_entries(*pool, gaussian(first, len(positions), 512), None, positions)
    return pool


def _on_host(part: Array, blocks: Array) -> np.ndarray:
    return part.view(f"u{part.itemsize}")[blocks].get().view(part.dtype)
