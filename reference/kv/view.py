"""A pool's arrays on the host: the twin of kernels/kv/view.cuh, append.cu and dequantize.cu."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..floats import F32, round_to
from ..gpu import H100, Gpu
from .batch import Request
from .formats import Geometry, Storage
from .ring import Slot


class View:
    """`storage` has the format's arrays. `dtype` is that of the exact tokens and of the queries."""

    def __init__(self, geometry: Geometry, dtype: DTypeLike, storage: Storage) -> None:
        self.geometry, self.dtype, self.storage = geometry, np.dtype(dtype), storage

    def sequences(
        self, requests: Iterable[Request], k: np.ndarray | None, v: np.ndarray | None
    ) -> list["Sequence"]:
        """Of the requests that have tokens in this call."""
        return [
            Sequence(self, each, () if k is None or v is None else (k[each.tokens], v[each.tokens]))
            for each in requests
            if each.count
        ]

    def write(
        self, requests: Iterable[Request], k: np.ndarray, v: np.ndarray, *, gpu: Gpu = H100
    ) -> None:
        """k and v are packed, [tokens, kv_heads, head_dim]."""
        for sequence in self.sequences(requests, k, v):
            self.geometry.format.append(sequence, gpu)
            if self.geometry.format.has_ring:
                Slot(sequence).advance()

    def read(self, requests: list[Request]) -> tuple[np.ndarray, np.ndarray]:
        """float32 keys and values [requests, longest, kv_heads, head_dim]; zeros past a length."""
        form, longest = self.geometry.format, max((each.length for each in requests), default=0)
        shape = len(requests), longest, self.geometry.kv_heads, form.head_dim
        decoded = np.zeros(shape, F32), np.zeros(shape, F32)
        for request in requests:
            for positions, sides in form.pieces(Sequence(self, request)):
                for whole, rows in zip(decoded, sides, strict=True):
                    tokens = rows[..., : form.head_dim].astype(F32).swapaxes(0, 1)
                    whole[request.number, positions] = round_to(tokens, F32)
        return decoded


class Sequence(NamedTuple):
    """Some KV heads of one request."""

    view: View
    request: Request
    fresh: tuple[np.ndarray, ...] = ()
    """Its new keys and values [count, kv_heads, head_dim], if the call has any."""
    heads: slice = slice(None)

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's block, or -1 if its id is outside the pool, and its place in the block."""
        columns, offsets = np.divmod(positions, self.view.geometry.block_tokens)
        if self.request.slot < 0:
            return np.full(len(positions), -1), offsets
        ids = self.request.blocks[columns]
        return np.where((ids >= 0) & (ids < self.view.geometry.blocks), ids, -1), offsets

    def gather(self, name: str, positions: np.ndarray, tokens: int = 1) -> np.ndarray:
        """[heads, positions, ...] of an array with an item for so many tokens of each block.

        What is missing has all its bits set, which is NaN in every float type.
        """
        blocks, offsets = self.find(positions)
        found = self.view.storage[name][blocks, self.heads, offsets // tokens]
        found[blocks < 0] = np.iinfo(found.dtype).max
        return found.swapaxes(0, 1)

    def scatter(self, name: str, positions: np.ndarray, items: np.ndarray, tokens: int = 1) -> None:
        """The reverse. What is missing is dropped."""
        (blocks, offsets), array = self.find(positions), self.view.storage[name]
        kept = np.flatnonzero(blocks >= 0)
        array[blocks[kept], :, offsets[kept] // tokens] = items.swapaxes(0, 1)[kept]

    def new_rows(self, positions: np.ndarray, dtype: np.dtype | None = None) -> list[np.ndarray]:
        """The new keys and values [heads, positions, width], by default in the view's dtype."""
        own = (side[positions - self.request.before, self.heads] for side in self.fresh)
        return [self.view.geometry.format.rows_of(side, dtype or self.view.dtype) for side in own]
