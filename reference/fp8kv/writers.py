"""From rows of floats into a pool, in place."""

import numpy as np

from ..floats import U8
from ..slabs import in_slabs
from .formats import default_min_scale, encode
from .places import ROLLED_BACK, of_tokens


def append_window(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    held_positions: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    *,
    min_scale: float | None = None,
) -> None:
    places = of_tokens(codes.shape, slots[..., None], positions, 0)
    tokens, is_kept = _winners(places, positions), places >= 0
    if min_scale is None:
        min_scale = default_min_scale(scales.dtype == U8, is_window=True)
    _write(codes, rope, scales, rows, places, tokens, min_scale)
    _truncate(held_positions, places[is_kept] // codes.shape[1], positions[is_kept])
    held_positions.flat[places.flat[tokens]] = positions.flat[tokens]


def _truncate(held: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> None:
    """Empties each slot from its first new position, or whole if that does not continue it."""
    order, entries = np.argsort(positions), held.shape[1]
    slots, leaders = np.unique(slots[order], return_index=True)
    firsts, rings = positions[order[leaders]], held[slots]
    continues = (firsts > 0) & (held[slots, (firsts - 1) % entries] == firsts - 1)
    emptied = np.where(rings >= entries, ROLLED_BACK, -1)
    held[slots] = np.where(
        continues[:, None], np.where(rings < firsts[:, None], rings, emptied), -1
    )


def write_entries(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    rows: np.ndarray,
    block_table: np.ndarray | None,
    positions: np.ndarray,
    *,
    ratio: int = 1,
    mask: np.ndarray | None = None,
    min_scale: float | None = None,
) -> None:
    if mask is not None:
        positions = np.where(mask, positions, -1)
    places = of_tokens(codes.shape, block_table, positions, ratio)
    if min_scale is None:
        min_scale = default_min_scale(scales.dtype == U8, is_window=False)
    _write(codes, rope, scales, rows, places, _winners(places, positions), min_scale)


def _winners(places: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each place, the last of its tokens of the highest position, as flat indices."""
    tokens = np.flatnonzero(places >= 0)
    best_first = tokens[np.argsort(positions.flat[tokens], kind="stable")][::-1]
    return best_first[np.unique(places.flat[best_first], return_index=True)[1]]


def _write(
    codes: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    tokens: np.ndarray,
    min_scale: float,
) -> None:
    is_ue8m0, flat = scales.dtype == U8, rows.reshape(-1, rows.shape[-1])

    def encoded(some: np.ndarray) -> tuple[np.ndarray, ...]:
        return encode(flat[some], rope.shape[-1], is_ue8m0=is_ue8m0, min_scale=min_scale)

    at = np.divmod(places.flat[tokens], codes.shape[1])
    codes.view(U8)[at], rope[at], new_scales = in_slabs(
        encoded, tokens.shape, flat.shape[1], tokens
    )
    unpadded = scales[..., : new_scales.shape[-1]] if is_ue8m0 else scales
    unpadded[at] = new_scales
