"""16-bit weights, which are rounded to the activations' type."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...floats import F32
from .interface import CHUNK, WeightFormat, by_chunk


class Unquantized(WeightFormat):
    name = "unquantized"
    chunk_bytes = 2 * CHUNK
    is_row_major = True
    small_m_chunk_ns = 36

    def large_m_chunk_ns(self, tokens: int) -> int:
        return 0

    def multipliers(self, w: Any) -> np.ndarray:
        return np.ones(len(w), F32)

    def decoded(self, w: Any, rows: Any, dtype: np.dtype) -> np.ndarray:
        return _rounded(w[rows], dtype).astype(F32)

    def chunks(self, w: Any, rows: Any, dtype: np.dtype, order: np.ndarray) -> Iterator[np.ndarray]:
        values = by_chunk(_rounded(w[rows], dtype), CHUNK)
        for chunks in order.T:
            yield np.moveaxis(np.ascontiguousarray(values[:, chunks]), 0, -1)


UNQUANTIZED = Unquantized()


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values if values.dtype == dtype else values.astype(F32).astype(dtype)
