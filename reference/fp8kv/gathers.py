"""From a pool to dense BF16 rows."""

import numpy as np

from ..floats import BF16
from ..slabs import in_slabs
from .formats import decode
from .places import find


def gather_window(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    held_positions: np.ndarray,
    slots: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    ring = np.broadcast_to(np.arange(codes.shape[1]), (*slots.shape, codes.shape[1]))
    places = find(codes.shape, slots[..., None], ring)
    valid = places >= 0
    valid[valid] = held_positions.flat[places[valid]] >= 0
    return read_rows(codes, rope, scales, places, valid), valid


def gather_all(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    block_table: np.ndarray,
    block_lens: np.ndarray,
    *,
    entry_counts: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    entries = codes.shape[1]
    rows = block_table.shape[-1] * entries
    indices = np.broadcast_to(np.arange(rows), (*block_lens.shape, rows))
    places = find(codes.shape, block_table, indices)
    valid = _is_valid(places, indices, entry_counts) & (indices // entries < block_lens[..., None])
    order = np.argsort(~valid, axis=-1, kind="stable")
    places, valid = (np.take_along_axis(part, order, axis=-1) for part in (places, valid))
    return read_rows(codes, rope, scales, places, valid), np.asarray(valid.sum(axis=-1), np.int32)


def gather_top_k(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    block_table: np.ndarray | None,
    indices: np.ndarray,
    *,
    entry_counts: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    places = find(codes.shape, block_table, indices)
    valid = _is_valid(places, indices, entry_counts)
    return read_rows(codes, rope, scales, places, valid), valid


def _is_valid(places: np.ndarray, indices: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    return (places >= 0) & (True if counts is None else indices < counts[..., None])


def read_rows(
    codes: np.ndarray, rope: np.ndarray, scales: np.ndarray, places: np.ndarray, valid: np.ndarray
) -> np.ndarray:
    width = codes.shape[-1] + rope.shape[-1]

    def of(some: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
        rows = np.zeros((*some.shape, width), BF16)
        at = np.divmod(some[is_valid], codes.shape[1])
        rows[is_valid] = decode(codes[at], rope[at], scales[at])
        return rows

    return in_slabs(of, places.shape, width, places, valid)
