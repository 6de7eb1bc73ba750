"""Calls of `metrale.fp8kv`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ... import fp8kv
from ...common.arrays import FLOATS
from ...fp8kv.storage import SCALE_FORMATS
from ...reference.floats import BF16, F32, U8
from .draw import Call, Draw, Shape

Pool = tuple[np.ndarray, np.ndarray, np.ndarray]

_MOST_VALUES = 1 << 19


def padded_indices(draw: Draw, shape: Shape, count: int) -> np.ndarray:
    """Whose strays are all negative, since one past the end would be refused."""
    found = draw.indices(shape, count)
    found[found >= count] = -1
    return found


def _format(draw: Draw) -> dict[str, Any]:
    head_dim, rope_dim = draw.option("dims", (512, 64), (512, 64), (192, 64), (78, 6), (64, 0))
    return {
        "head_dim": head_dim,
        "rope_dim": rope_dim,
        "scales": draw.pick("scales", *SCALE_FORMATS),
    }


def _any_bytes(draw: Draw) -> Pool:
    """So NaN codes, every UE8M0 scale, and floats of any size."""
    pool = fp8kv.new_pool(draw.size("blocks", 9), draw.size("entries", 70), **_format(draw))
    for part in pool:
        part.view(U8)[...] = draw.bytes(part.view(U8).shape)
    return pool


def _filled(draw: Draw, blocks: int, entries: int, row_format: dict[str, Any]) -> Pool:
    codes, rope, scales = fp8kv.new_pool(blocks, entries, **row_format)
    rows = draw.floats((blocks, entries, row_format["head_dim"]), BF16)
    places = np.arange(blocks * entries).reshape(blocks, entries)
    fp8kv.write_entries(codes, rope, scales, rows, None, places)
    return codes, rope, scales


def _rows(draw: Draw, pool: Pool) -> np.ndarray:
    shape = draw.size("requests", 3), draw.size("tokens", 300, may_be_empty=True)
    return draw.floats((*shape, pool[0].shape[2] + pool[1].shape[2]), draw.pick("dtype", *FLOATS))


def _held(draw: Draw, pool: Pool) -> np.ndarray:
    blocks, entries = pool[0].shape[:2]
    return draw.indices((blocks, entries), 2 * entries + 1, may_stray=False) - entries // 2 - 1


def _counts(draw: Draw, name: str, shape: Shape, most: int) -> np.ndarray | None:
    return draw.indices(shape, most + 1) if draw.option(name, False, True) else None


def _writing(draw: Draw) -> tuple[dict[str, Any], Callable[[Shape, int], np.ndarray]]:
    """A writer's options, and a source of the indices that they allow."""
    has_flag = draw.option("overflow", False, True)
    options = {
        "min_scale": draw.option("min_scale", None, 1e-4),
        "overflow": np.zeros((), bool) if has_flag else None,
    }
    return options, draw.indices if has_flag else partial(padded_indices, draw)


def append_window(draw: Draw) -> Call:
    pool = _any_bytes(draw)
    (blocks, entries), rows = pool[0].shape[:2], _rows(draw, pool)
    options, indices = _writing(draw)
    slots = indices(rows.shape[: draw.option("slot_axes", 1, 2)], blocks)
    # Each ring holds its latest positions, which the new ones may continue, repeat or leave behind.
    lasts = draw.indices((blocks, 1), 2 * entries, may_stray=False)
    held = (lasts - (lasts - np.arange(entries, dtype=lasts.dtype)) % entries).clip(-1)
    positions = indices(rows.shape[:-1], 2 * entries)
    positions[(positions >= 0) & (positions < entries)] += draw.one_of(0, entries)
    return Call(
        fp8kv.append_window, (*pool, held, rows, slots, positions), options, None, written=4
    )


def write_entries(draw: Draw) -> Call:
    pool = _any_bytes(draw)
    (blocks, entries), rows = pool[0].shape[:2], _rows(draw, pool)
    columns, ratio = draw.size("columns", 5), draw.option("ratio", None, 4, 128)
    options, indices = _writing(draw)
    table = indices((*rows.shape[: draw.option("table_axes", 1, 0, 2)], columns), blocks)
    positions = indices(rows.shape[:-1], columns * entries * (ratio or 1))
    mask = draw.random.random_sample(positions.shape) < 0.8
    options |= {"ratio": ratio, "mask": mask if draw.option("mask", False, True) else None}
    return Call(fp8kv.write_entries, (*pool, rows, table, positions), options, None, written=3)


def _requests(draw: Draw, rows_each: int) -> Shape:
    most = min(40, _MOST_VALUES // 128 // max(rows_each, 1))
    return draw.leading(draw.size("requests", most, may_be_empty=True))


def gather_window(draw: Draw) -> Call:
    pool = _any_bytes(draw)
    slots = draw.indices(_requests(draw, pool[0].shape[1]), len(pool[0]))
    return Call(fp8kv.gather_window, (*pool, _held(draw, pool).clip(-1), slots), {}, "all")


def gather_all(draw: Draw) -> Call:
    pool = _any_bytes(draw)
    blocks, entries = pool[0].shape[:2]
    columns = draw.size("columns", 1200 // entries, may_be_empty=True)
    requests = _requests(draw, columns * entries)
    table, lens = draw.indices((*requests, columns), blocks), draw.indices(requests, columns + 1)
    options = {"entry_counts": draw.indices(requests, columns * entries + 1)}
    return Call(fp8kv.gather_all, (*pool, table, lens), options, "all")


def _table(draw: Draw, pool: Pool, requests: Shape) -> tuple[np.ndarray | None, int]:
    """A table or none, and the entries that it reaches."""
    (blocks, entries), columns = pool[0].shape[:2], draw.size("columns", 12)
    if draw.option("block_table", True, True, False):
        return padded_indices(draw, (*requests, columns), blocks), columns * entries
    return None, blocks * entries


def gather_top_k(draw: Draw) -> Call:
    pool, top_k = _any_bytes(draw), draw.size("top_k", 600, may_be_empty=True)
    queries = _requests(draw, top_k)
    table, reach = _table(draw, pool, queries[:1])
    options = {"entry_counts": _counts(draw, "entry_counts", queries, reach)}
    indices = draw.indices((*queries, top_k), reach)
    return Call(fp8kv.gather_top_k, (*pool, table, indices), options, "all")


def _window(draw: Draw, queries: Shape, row_format: dict[str, Any]) -> fp8kv.Window:
    """Two rings with holes, whose spare rows let a query lie that far behind the last position."""
    size, spare = draw.pick("window", 40, 128), draw.option("spare_rows", 0, 7)
    ring, entries = _filled(draw, 2, size + spare, row_format), size + spare
    last = draw.size("last_position", 3 * entries)
    held = last - (last - np.arange(entries)) % entries
    held = np.where(draw.random.random_sample((2, entries)) < 0.8, held.clip(-1), -1)
    ring[1][held < 0] = np.nan  # what an unused row holds must not matter
    slots = padded_indices(draw, queries, 2)
    if not draw.option("window_positions", False, True) and not spare:
        return fp8kv.Window(*ring, held.astype(slots.dtype), slots)
    positions = last - spare + draw.indices(queries, spare + 9, may_stray=False)
    return fp8kv.Window(*ring, held.astype(slots.dtype), slots, positions, size)


def attend(draw: Draw) -> Call:
    row_format, heads = _format(draw), draw.size("heads", 70)
    queries = (draw.size("queries", min(4, 64 // heads), may_be_empty=True),)
    kinds = draw.pick("selections", "window", "top_k", "all", "window top_k", "window all")
    top_k, has_counts = draw.size("top_k", 200), draw.option("entry_counts", False, True)
    pool = _filled(draw, draw.size("blocks", 9), 16, row_format)
    table, reach = _table(draw, pool, queries)
    indices, counts = (
        padded_indices(draw, (*queries, top_k), reach),
        draw.indices(queries, reach + 1),
    )
    all_blocks = padded_indices(draw, (*queries, 12), len(pool[0]))
    selections = {
        "window": _window(draw, queries, row_format),
        "top_k": fp8kv.TopK(*pool, table, indices, counts if has_counts else None),
        "all": fp8kv.All(*pool, all_blocks, padded_indices(draw, queries, 13), counts),
    }
    q = draw.floats((*queries, heads, row_format["head_dim"]), draw.option("dtype", BF16, F32))
    angles = draw.gaussian((2, 9, row_format["rope_dim"] // 2))
    turns_back = draw.option("inverse_rope", False, False, True)
    options = {
        "sinks": draw.floats((heads,), F32, sigma=3) if draw.option("sinks", False, True) else None,
        "scale": draw.option("scale", None, None, 0.5),
        "inverse_rope": (*angles, draw.indices(queries, 9)) if turns_back else None,
        "return_lse": draw.option("return_lse", None, True),
    }
    return Call(fp8kv.attend, (q, *map(selections.get, kinds.split())), options)


_ALL = append_window, write_entries, gather_window, gather_all, gather_top_k, attend
MAKERS = {f"fp8kv.{make.__name__}": make for make in _ALL}
