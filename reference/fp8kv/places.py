"""From a request's entries to the pool's. A place is `block * entries + entry`, or -1 for none."""

import numpy as np

MAX_POSITIONS = 1 << 31


def find(pool_shape: tuple[int, ...], table: np.ndarray | None, indices: np.ndarray) -> np.ndarray:
    """The place of each index, through the row of `table` that its leading axes select."""
    blocks, entries = pool_shape[:2]
    columns, entry = np.divmod(indices.astype(np.int64), entries)
    ids = columns
    if table is not None:
        inside = (columns >= 0) & (columns < table.shape[-1])
        requests = np.argwhere(inside)[:, : table.ndim - 1]
        ids = np.full(columns.shape, -1)
        ids[inside] = table[(*requests.T, columns[inside])]
    exists = (ids >= 0) & (ids < blocks)
    return np.where(exists, np.where(exists, ids, 0) * entries + entry, -1)


def capacity(columns: int, entries: int, ratio: int) -> int:
    """How many positions a table of so many columns has room for."""
    return min(columns * entries * ratio, MAX_POSITIONS)
