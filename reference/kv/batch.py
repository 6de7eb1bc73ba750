"""The requests of one call: the twin of kernels/kv/batch.cuh."""

import math
from dataclasses import dataclass

import numpy as np

from .formats import Geometry

MAX_LENGTH = 1 << 28


@dataclass(frozen=True)
class Request:
    number: int
    first_token: int
    count: int
    """Of its rows among the packed tokens."""
    length: int
    """With those."""
    slot: int
    """Negative if its length or its slot is out of range: it then finds no block."""
    blocks: np.ndarray
    """Its row of the block table."""

    @property
    def before(self) -> int:
        return self.length - self.count

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + self.count)


def packed(tokens: np.ndarray) -> np.ndarray:
    """As [tokens, heads, head_dim]."""
    return tokens.reshape(math.prod(tokens.shape[:-2]), *tokens.shape[-2:])


def limits_of(geometry: Geometry, columns: int) -> tuple[int, int]:
    """The most tokens of a request whose table has so many columns, and the number of slots."""
    slots = geometry.slots if geometry.format.has_ring else np.iinfo(np.int32).max
    return min(columns * geometry.block_tokens, MAX_LENGTH), slots


def requests_of(
    geometry: Geometry,
    tokens: int,
    query_starts: np.ndarray,
    lengths: np.ndarray,
    block_table: np.ndarray,
    slots: np.ndarray | None = None,
) -> list[Request]:
    """Of a batch's arrays, for so many packed tokens."""
    capacity, slot_count = limits_of(geometry, block_table.shape[1])
    starts, found = query_starts.clip(0, tokens).tolist(), []
    for number, length in enumerate(lengths.tolist()):
        count = max(starts[number + 1] - starts[number], 0)
        slot = number if slots is None else int(slots[number])
        if not (count <= length <= capacity and 0 <= slot < slot_count):
            length, slot = count, -1
        found.append(Request(number, starts[number], count, length, slot, block_table[number]))
    return found
