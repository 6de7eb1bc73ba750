"""A KV cache's arrays on the host: the twin of kernels/kv."""

import numpy as np
from numpy.typing import DTypeLike

from ..floats import F16, F32, round_to
from ..gpu import H100, Gpu
from ..slabs import slabs
from .formats import (
    ELEMENTS_AT_ONCE,
    EXACT_PREFIX,
    SIDES,
    Geometry,
    Storage,
    exact_positions,
    exact_rows,
    ring_start_at,
)

REQUEST_WORDS = 4
LENGTH, BEFORE, READERS, FAULT = range(REQUEST_WORDS)
"""The columns of the array `requests`, whose rows are kernels/kv/lengths.cuh's Request."""


def used(layout: Geometry, storage: Storage, request: int, length: int) -> Storage:
    """Views of what a request of this length has written, on any device."""
    whole = {name: array[request] for name, array in storage.items()}
    return layout.format.used(whole, layout.kv_heads, layout.capacity, length)


class View:
    """`storage` has `requests` and the format's arrays. `dtype` is that of the exact tokens."""

    def __init__(self, layout: Geometry, dtype: DTypeLike, storage: Storage) -> None:
        self.layout, self.dtype, self.storage = layout, np.dtype(dtype), storage

    @property
    def lengths(self) -> np.ndarray:
        return self.storage["requests"][:, LENGTH]

    def used(self, request: int, heads: slice = slice(None)) -> Storage:
        found = used(self.layout, self.storage, request, int(self.lengths[request]))
        return {name: view[heads] for name, view in found.items()}

    def append(
        self, k: np.ndarray, v: np.ndarray, *, counts: np.ndarray | None = None, gpu: Gpu = H100
    ) -> None:
        """k and v are [batch, tokens, kv_heads, head_dim]. A request takes its first `counts`."""
        form = self.layout.format
        for request, before in enumerate(self.lengths.tolist()):
            count = k.shape[1] if counts is None else int(counts[request])
            for taken in slabs(count, self.layout.kv_heads * form.width, ELEMENTS_AT_ONCE):
                self.lengths[request] = before + taken.stop
                sides = k[request, taken], v[request, taken]
                form.append(self.used(request), self.dtype, before + taken.start, *sides, gpu=gpu)
            self.storage["requests"][request, BEFORE] = before

    def decode(self) -> tuple[np.ndarray, np.ndarray]:
        """float32 keys and values [batch, longest, kv_heads, head_dim]; zeros past a length."""
        layout, form = self.layout, self.layout.format
        shape = layout.batch, int(self.lengths.max()), layout.kv_heads, form.head_dim
        decoded = np.zeros(shape, F32), np.zeros(shape, F32)
        for request, length in enumerate(self.lengths.tolist()):
            for positions, sides in form.pieces(self.used(request), self.dtype, length):
                for whole, rows in zip(decoded, sides, strict=True):
                    tokens = rows[..., : form.head_dim].astype(F32).swapaxes(0, 1)
                    whole[request, positions] = round_to(tokens, F32)
        return decoded

    def dense_rows(self, request: int, heads: slice) -> list[np.ndarray]:
        """The keys and values [heads, tokens, width], dequantised and rounded to the dtype."""
        form, length = self.layout.format, int(self.lengths[request])
        dense = [
            np.empty((heads.stop - heads.start, length, form.width), self.dtype) for _ in SIDES
        ]
        largest = np.finfo(F16).max if self.dtype == F16 else np.inf
        for positions, sides in form.pieces(self.used(request, heads), self.dtype, length):
            for whole, rows in zip(dense, sides, strict=True):
                is_exact = rows.dtype == self.dtype
                whole[:, positions] = (
                    rows if is_exact else round_to(rows.clip(-largest, largest), self.dtype)
                )
        return dense


class ExactTokens:
    """A request's prefix and ring, and then new tokens, whose append may push some of those out."""

    def __init__(self, view: View, request: int) -> None:
        length = int(view.lengths[request])
        self.skipped = ring_start_at(length) - EXACT_PREFIX
        self.rows = exact_rows(view.used(request), view.dtype, exact_positions(length))

    def extend(self, *fresh: np.ndarray) -> None:
        self.rows = [np.concatenate(pair, axis=1) for pair in zip(self.rows, fresh, strict=True)]

    def at(self, heads: slice, positions: np.ndarray) -> list[np.ndarray]:
        places = np.where(positions < EXACT_PREFIX, positions, positions - self.skipped)
        return [rows[heads].take(places, axis=1, mode="clip") for rows in self.rows]
