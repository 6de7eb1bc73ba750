"""The cases that time the FP8 cache."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from .. import fp8kv, reference, runtime
from ..common.arrays import Array
from ..reference.gpu import ceil_div
from .host import eager, host_gaussian, twin
from .kernels import Result, copy_result, gaussian, product_result, require_same
from .timing import graph_microseconds, input_sets

ROW_BYTES = {"": 584, "580": 580}
"""By the suffix of a case's operation."""
_PAGES, _PAGE_SIZE = 32768, 64
_SLOTS, _WINDOW = 4096, 128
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


def eager_attend(kind: str, heads: int, top_k: int) -> Result:
    return eager(_one_query(kind, heads, top_k, "cuda"))


def twin_attend(kind: str, heads: int, top_k: int) -> Result:
    return twin(_one_query(kind, heads, top_k, "cpu"))


def _one_query(kind: str, heads: int, top_k: int, device: str) -> Callable[[], object]:
    place = np.asarray if device == "cpu" else runtime.cupy().asarray
    ring, pool = (_new_pool(ROW_BYTES[kind], 1, size, device) for size in (_WINDOW, top_k))
    held, slot, indices = place(np.full((1, _WINDOW), -1)), place(0), place(np.arange(top_k))
    rows = place(host_gaussian(0, _WINDOW + top_k, 512))
    fp8kv.append_window(*ring, held, rows[:_WINDOW], slot, place(np.arange(_WINDOW)))
    fp8kv.write_entries(*pool, rows[_WINDOW:], None, indices)
    chosen = fp8kv.Window(*ring, held, slot), fp8kv.TopK(*pool, None, indices)
    return partial(fp8kv.attend, place(host_gaussian(1, heads, 512)), *chosen)


@lru_cache(maxsize=2)
def filled_pool(row_bytes: int, pages: int, size: int = _PAGE_SIZE) -> tuple[Array, Array, Array]:
    pool = _new_pool(row_bytes, pages, size, "cuda")
    for first in range(0, pages * size, _SLAB_ROWS):
        positions = runtime.cupy().arange(first, min(first + _SLAB_ROWS, pages * size))
        fp8kv.write_entries(*pool, gaussian(first, len(positions), 512), None, positions)
    return pool


def _new_pool(row_bytes: int, pages: int, size: int, device: str) -> tuple[Array, Array, Array]:
    if row_bytes == 584:
        return fp8kv.split_pages(fp8kv.new_pages(pages, size, device=device))
    return fp8kv.new_pool(pages, size, device=device)


def _on_host(part: Array, blocks: Array) -> np.ndarray:
    return part.view(f"u{part.itemsize}")[blocks].get().view(part.dtype)


def attend(kind: str, heads: int, top_k: int, batch: int) -> Result:
    """A window of 128 and random entries of a pool of 1.2 GB, with sinks."""
    cp, row_bytes = runtime.cupy(), ROW_BYTES[kind]
    pool, ring = filled_pool(row_bytes, _PAGES), filled_pool(row_bytes, _SLOTS, _WINDOW)
    held = cp.tile(cp.arange(_WINDOW, dtype=np.int32), (_SLOTS, 1))
    q, sinks = gaussian(0, batch, heads, 512), gaussian(1, heads).astype(np.float32)
    out, rows = cp.empty_like(q), batch * (_WINDOW + top_k)
    calls = []
    for seed in range(input_sets(rows * row_bytes)):
        random = np.random.default_rng(seed)
        slots = cp.asarray(random.integers(0, _SLOTS, batch, np.int32))
        indices = cp.asarray(random.integers(0, _PAGES * _PAGE_SIZE, (batch, top_k), np.int32))
        chosen = fp8kv.Window(*ring, held, slots), fp8kv.TopK(*pool, None, indices)
        calls.append(partial(fp8kv.attend, q, *chosen, sinks=sinks, out=out))
    calls[-1]()

    # The twin is given the last query's rows alone.
    last = divmod(indices[-1], _PAGE_SIZE)
    codes, rope, scales = (_on_host(part, slots[-1:]) for part in ring)
    entries = (*(_on_host(part, last)[None] for part in pool), None, np.arange(top_k))
    expected, _ = reference.fp8kv.attend(
        q[-1].get(),
        fp8kv.Window(codes, rope, scales, held[:1].get(), np.array(0)),
        fp8kv.TopK(*entries),
        sinks=sinks.get(),
        gpu=runtime.current_gpu(),
    )
    require_same(out[-1].get(), expected)
    moved = rows * row_bytes + 2 * q.nbytes
    return product_result(graph_microseconds(calls), moved, 2 * rows * heads * 512)
