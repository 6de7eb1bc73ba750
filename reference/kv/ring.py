"""The exact tokens that some formats keep in a request's slot: the twin of kernels/kv/ring.cuh."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .view import Sequence

EXACT_PREFIX, GROUP_TOKENS = 4, 32
SPARE_TOKENS = GROUP_TOKENS
"""A request can go back by so many tokens."""
RING_TOKENS = 2 * GROUP_TOKENS + SPARE_TOKENS
EXACT_ROWS = RING_TOKENS + EXACT_PREFIX


def groups_at(length: Any) -> Any:
    """A group is encoded once the latest 32 tokens all lie beyond it."""
    beyond = length - EXACT_PREFIX - GROUP_TOKENS
    return beyond * (beyond > 0) // GROUP_TOKENS


def ring_start_at(length: Any) -> Any:
    return EXACT_PREFIX + groups_at(length) * GROUP_TOKENS


def exact_positions(length: int) -> np.ndarray:
    return np.r_[: min(length, EXACT_PREFIX), ring_start_at(length) : length]


def exact_rows_of(positions: np.ndarray) -> np.ndarray:
    """The ring comes first, and the prefix after it."""
    in_ring = (positions - EXACT_PREFIX) % RING_TOKENS
    return np.where(positions < EXACT_PREFIX, RING_TOKENS + positions, in_ring)


class ExactRange:
    """The rows of a slot, for queries that end within SPARE_TOKENS of the first."""

    def __init__(self, begins: np.ndarray, ends: np.ndarray) -> None:
        oldest = ring_start_at(ends)
        positions = np.r_[:EXACT_PREFIX, oldest[0] : oldest[0] + RING_TOKENS]
        positions = positions[np.argsort(exact_rows_of(positions))]
        is_exact = (positions < EXACT_PREFIX) | (positions >= oldest[:, None])
        self.is_visible = is_exact & (positions >= begins[:, None]) & (positions < ends[:, None])
        self.positions = positions.clip(max=ends[-1] - 1)


class Slot:
    """What a sequence keeps outside its blocks."""

    def __init__(self, sequence: "Sequence", writes: bool = False) -> None:
        view, self.request, self.sequence = sequence.view, sequence.request, sequence
        own = max(self.request.slot, 0), sequence.heads
        self.rows = view.storage["exact_rows"][own].view(view.dtype).swapaxes(0, 1)
        """[side, heads, EXACT_ROWS, width]"""
        self.gains, self.held = view.storage["gains"][own], view.storage["held"][own]
        self.known = self.request.before if sequence.fresh or writes else self.request.length
        """The tokens that it must hold, since the call does not bring them."""

    def tokens(self, positions: np.ndarray) -> np.ndarray:
        """[side, heads, positions, width]"""
        found, is_new = self.rows[:, :, exact_rows_of(positions)], positions >= self.known
        if is_new.any():
            found[:, :, is_new] = self.sequence.new_rows(positions[is_new])
        return found

    def serves(self, shortest: int) -> bool:
        """Whether it has the exact tokens of every length from `shortest` on."""
        oldest, length = self.held[0].tolist()
        has_all = self.known <= length and oldest <= ring_start_at(shortest)
        return self.request.slot >= 0 and (has_all or not self.known)

    def advance(self) -> None:
        """Moves the new tokens in."""
        before, length = self.request.before, self.request.length
        if self.serves(before):
            in_ring = max(before, EXACT_PREFIX, length - RING_TOKENS)
            kept = np.r_[before : min(length, EXACT_PREFIX), in_ring:length]
            self.rows[:, :, exact_rows_of(kept)] = self.sequence.new_rows(kept)
            self.held[:] = max(self.held[0, 0] if before else 0, length - RING_TOKENS), length
