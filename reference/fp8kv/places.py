"""From a request's entries to the pool's. A place is `block * entries + entry`, or negative."""

import numpy as np

MAX_POSITIONS = 1 << 31
NONE, MISSING = -1, -2
"""The places of a negative index or id, and of one past the end, which is an error."""
ROLLED_BACK = -(1 << 31)
"""The held position of a row that was replaced by a token which has since been rolled back."""


def find(pool_shape: tuple[int, ...], table: np.ndarray | None, indices: np.ndarray) -> np.ndarray:
    """The place of each index, through the row of `table` that its leading axes select."""
    blocks, entries = pool_shape[:2]
    columns, entry = np.divmod(indices.astype(np.int64), entries)
    ids = columns
    if table is not None:
        inside = (columns >= 0) & (columns < table.shape[-1])
        requests = np.argwhere(inside)[:, : table.ndim - 1]
        ids = np.where(columns < 0, -1, blocks)
        ids[inside] = table[(*requests.T, columns[inside])]
    places = ids.clip(0, blocks) * entries + entry
    return np.where(ids < 0, NONE, np.where(ids < blocks, places, MISSING))


def of_tokens(
    pool_shape: tuple[int, ...], table: np.ndarray | None, positions: np.ndarray, ratio: int
) -> np.ndarray:
    """Where a writer puts each token. A window has a table of one column, and a ratio of 0."""
    positions = positions.astype(np.int64)
    places = find(pool_shape, table, positions // ratio if ratio else positions % pool_shape[1])
    return np.where(positions < 0, NONE, np.where(positions < MAX_POSITIONS, places, MISSING))


def capacity(columns: int, entries: int, ratio: int) -> int:
    """How many positions a table of so many columns has room for."""
    return min(columns * entries * ratio, MAX_POSITIONS)
