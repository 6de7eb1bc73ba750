"""The arrays of a cache, on the host and the GPU alike. docs/layouts.md describes their bytes."""

from typing import Any, NamedTuple

import numpy as np

from ..gpu import round_up

PAGE_TOKENS, SINKS, RING_TOKENS = 32, 4, 64
GROUP = 16
"""The dimensions, or the tokens, that one tensor-core step takes."""
LANES = 32
PLAIN, QJL = 16, "qjl"
SIDES = ("keys", "values")
LENGTH, BEFORE, READERS, FAULT = range(4)
"""The columns of `requests`."""

Storage = dict[str, Any]


def pages_at(length: Any) -> Any:
    """A page is encoded once the latest 32 tokens all lie beyond it."""
    beyond = length - SINKS - PAGE_TOKENS
    return beyond * (beyond > 0) // PAGE_TOKENS


def code_words(bits: int, width: int) -> int:
    """That one lane holds of a page's keys."""
    fragments = PAGE_TOKENS // GROUP * width // GROUP
    return fragments - fragments // 4 if bits == 3 else fragments * bits // 4


def width_of(head_dim: int, bits: int | str) -> int:
    """The head size, padded with zeros to what the format can rotate."""
    return 1 << (head_dim - 1).bit_length() if bits == QJL else round_up(head_dim, GROUP)


class Layout(NamedTuple):
    batch: int
    kv_heads: int
    head_dim: int
    capacity: int
    bits: int | str = 4
    seed: int = 0
    layer: int = 0

    @property
    def width(self) -> int:
        return width_of(self.head_dim, self.bits)

    @property
    def has_pages(self) -> bool:
        return self.bits not in (PLAIN, QJL)

    def slots_of(self, positions: np.ndarray) -> np.ndarray:
        """Where exact tokens are kept."""
        if not self.has_pages:
            return positions
        return np.where(positions < SINKS, positions, SINKS + (positions - SINKS) % RING_TOKENS)

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each, by name."""
        heads, width = (self.batch, self.kv_heads), self.width
        found: dict[str, tuple[tuple[int, ...], str]] = {"requests": ((self.batch, 4), "int32")}
        for side in SIDES:
            if self.bits == QJL:  # the spare words let attention read whole steps
                pitch = round_up(self.region_words(side) + PAGE_TOKENS * width // 16, 4)
                found[side] = (self.batch, pitch), "uint32"
            else:
                slots = SINKS + RING_TOKENS if self.has_pages else self.capacity
                found[side] = (*heads, slots, width), "uint16"
        if self.has_pages:
            pages = (*heads, pages_at(self.capacity))
            words = 2 * LANES * code_words(int(self.bits), width) + PAGE_TOKENS
            found["pages"] = (*pages, words), "uint32"
            found["means"] = (*pages, width), "int8"
            found["mean_steps"] = pages, "float32"
        return found

    def _regions(self, side: str) -> dict[str, int]:
        signs = {"signs": self.width // 32} if side == "keys" else {}
        return {"codes": self.width // 16, **signs, "norms": 1}

    def region_words(self, side: str) -> int:
        return self.kv_heads * self.capacity * sum(self._regions(side).values())

    def used_arrays(self, length: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array that a request of this length has written."""
        if self.bits == QJL:
            return {
                f"{side}.{name}": ((self.kv_heads, length, words), "uint32")
                for side in SIDES
                for name, words in self._regions(side).items()
            }
        found = {}
        for name, (shape, kind) in self.arrays().items():
            if name != "requests":
                _, heads, room, *inner = shape
                count = min(room, length) if name in SIDES else pages_at(length)
                found[name] = (heads, count, *inner), kind
        return found

    def used(self, storage: Storage, request: int, length: int) -> Storage:
        """Views of those arrays."""
        whole = {name: array[request] for name, array in storage.items()}
        for side in SIDES if self.bits == QJL else ():
            start = 0
            for name, words in self._regions(side).items():
                end = start + self.kv_heads * self.capacity * words
                region = whole[side][start:end].reshape(self.kv_heads, self.capacity, words)
                whole[f"{side}.{name}"], start = region, end
        return {
            name: whole[name][:, : shape[1]]
            for name, (shape, _) in self.used_arrays(length).items()
        }
