"""The cache on the host."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from ..floats import BF16, F16, F32, padded, round_to
from ..slabs import slabs
from . import pages, qjl
from .layout import (
    BEFORE,
    LENGTH,
    PAGE_TOKENS,
    QJL,
    RING_TOKENS,
    SIDES,
    SINKS,
    Layout,
    Storage,
    pages_at,
)
from .rotation import signs

_ELEMENTS_AT_ONCE = 1 << 18  # a page takes many small steps, so its slabs are larger than usual


class Cache:
    """`dtype` is that of the exact tokens. `storage` holds the arrays that the layout names."""

    def __init__(
        self, layout: Layout, dtype: DTypeLike = BF16, storage: Storage | None = None
    ) -> None:
        self.layout, self.dtype = layout, np.dtype(dtype)
        self.storage = storage or {name: np.zeros(*kind) for name, kind in layout.arrays().items()}
        self.flips = signs(layout.width, seed=layout.seed, layer=layout.layer)

    @property
    def lengths(self) -> np.ndarray:
        return self.storage["requests"][:, LENGTH]

    def used(self, request: int) -> Storage:
        return self.layout.used(self.storage, request, int(self.lengths[request]))

    def exact(self, request: int, positions: np.ndarray) -> list[np.ndarray]:
        """The keys and values [kv_heads, positions, width] of tokens that are still exact."""
        slots = self.layout.slots_of(positions)
        return [self.storage[side][request][:, slots].view(self.dtype) for side in SIDES]

    def rows_of(self, tokens: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
        """[tokens, heads, head_dim] as [heads, tokens, width], in the cache's dtype by default."""
        dtype = self.dtype if dtype is None else dtype
        typed = tokens if tokens.dtype == dtype else round_to(tokens.astype(F32), dtype)
        return padded(typed, self.layout.width).swapaxes(0, 1)

    def append(self, k: np.ndarray, v: np.ndarray, *, counts: np.ndarray | None = None) -> None:
        """k and v are [batch, tokens, kv_heads, head_dim]. A request takes its first `counts`."""
        width = self.layout.kv_heads * self.layout.width
        for request, before in enumerate(self.lengths.tolist()):
            count = k.shape[1] if counts is None else int(counts[request])
            for taken in slabs(count, width, _ELEMENTS_AT_ONCE):
                self._append(request, k[request, taken], v[request, taken])
            self.storage["requests"][request, BEFORE] = before

    def _append(self, request: int, *sides: np.ndarray) -> None:
        layout, before = self.layout, int(self.lengths[request])
        self.lengths[request] = length = before + len(sides[0])
        stored = self.used(request)
        if layout.bits == QJL:
            for side, tokens in zip(SIDES, sides, strict=True):
                for name, words in qjl.encode(self.rows_of(tokens, F32), side, self.flips).items():
                    stored[name][:, before:] = words
            return

        fresh = [self.rows_of(tokens) for tokens in sides]
        positions = np.arange(before, length)
        if layout.has_pages:
            self._encode_pages(request, before, fresh)
            positions = positions[(positions < SINKS) | (positions >= length - RING_TOKENS)]
        for side, rows in zip(SIDES, fresh, strict=True):
            stored[side][:, layout.slots_of(positions)] = rows[:, positions - before].view(
                np.uint16
            )

    def _encode_pages(self, request: int, before: int, fresh: list[np.ndarray]) -> None:
        first, end = pages_at(before), pages_at(int(self.lengths[request]))
        if first == end:
            return
        start, stop = SINKS + first * PAGE_TOKENS, SINKS + end * PAGE_TOKENS
        held = self.exact(request, np.arange(start, before))
        keys, values = (
            np.concatenate([old, new[:, max(start - before, 0) :]], axis=1)[
                :, : stop - start
            ].reshape(self.layout.kv_heads, end - first, PAGE_TOKENS, -1)
            for old, new in zip(held, fresh, strict=True)
        )
        for name, array in pages.encode(keys, values, int(self.layout.bits), self.flips[0]).items():
            self.storage[name][request, :, first:end] = array

    def decode(self) -> tuple[np.ndarray, np.ndarray]:
        """float32 keys and values [batch, longest, kv_heads, head_dim]; zeros past a length."""
        layout = self.layout
        shape = layout.batch, int(self.lengths.max()), layout.kv_heads, layout.head_dim
        decoded = np.zeros(shape, F32), np.zeros(shape, F32)
        for request in range(layout.batch):
            for positions, sides in self._pieces(request, slice(None)):
                for whole, rows in zip(decoded, sides, strict=True):
                    tokens = rows[..., : layout.head_dim].astype(F32).swapaxes(0, 1)
                    whole[request, positions] = round_to(tokens, F32)
        return decoded

    def narrow(self, request: int, heads: slice) -> list[np.ndarray]:
        """The keys and values [heads, tokens, width], decoded and rounded to the cache's dtype."""
        shape = heads.stop - heads.start, int(self.lengths[request]), self.layout.width
        decoded = [np.empty(shape, self.dtype) for _ in SIDES]
        largest = np.finfo(F16).max if self.dtype == F16 else np.inf
        for positions, sides in self._pieces(request, heads):
            for whole, rows in zip(decoded, sides, strict=True):
                is_exact = rows.dtype == self.dtype
                whole[:, positions] = (
                    rows if is_exact else round_to(rows.clip(-largest, largest), self.dtype)
                )
        return decoded

    def _pieces(self, request: int, heads: slice) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Positions, and their keys and values [heads, positions, width]."""
        layout, length = self.layout, int(self.lengths[request])
        stored = {name: view[heads] for name, view in self.used(request).items()}
        count = pages_at(length) if layout.has_pages else 0
        width = layout.kv_heads * layout.width
        for slab in slabs(count, width * PAGE_TOKENS, _ELEMENTS_AT_ONCE):
            some = {name: view[:, slab] for name, view in stored.items()}
            sides = pages.decode(some, int(layout.bits), self.flips[0])
            rows = [side.reshape(len(side), -1, layout.width) for side in sides]
            yield SINKS + slab.start * PAGE_TOKENS + np.arange(rows[0].shape[1]), rows

        rest = np.r_[: min(length, SINKS), SINKS + count * PAGE_TOKENS : length]
        for slab in slabs(len(rest), width, _ELEMENTS_AT_ONCE):
            positions = rest[slab]
            if layout.bits == QJL:
                some = {
                    name: view[:, positions[0] : positions[-1] + 1] for name, view in stored.items()
                }
                yield positions, [qjl.decode(some, side, self.flips) for side in SIDES]
            else:
                yield positions, [rows[heads] for rows in self.exact(request, positions)]


class History:
    """The tokens that a chunk's queries see exactly, some of which its append will push out."""

    def __init__(self, cache: Cache, request: int) -> None:
        length = int(cache.lengths[request])
        self.skipped = pages_at(length) * PAGE_TOKENS
        self.rows = cache.exact(request, np.r_[: min(length, SINKS), SINKS + self.skipped : length])

    def extend(self, *fresh: np.ndarray) -> None:
        self.rows = [np.concatenate(pair, axis=1) for pair in zip(self.rows, fresh, strict=True)]

    def at(self, heads: slice, positions: np.ndarray) -> list[np.ndarray]:
        places = np.where(positions < SINKS, positions, positions - self.skipped)
        return [rows[heads].take(places, axis=1, mode="clip") for rows in self.rows]
