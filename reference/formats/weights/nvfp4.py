"""NVFP4 weights, which enter the tensor cores as code * scale / 128."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...floats import E4M3_VALUES, F32
from ...nvfp4.tensor import BLOCK, decode_blocks, globally_scaled
from .interface import CHUNK, WeightFormat, by_chunk

_SHRINK = np.float32(128)
_UNITS = E4M3_VALUES / _SHRINK


class Nvfp4(WeightFormat):
    """With its decoding, a step of 16 by 16 weights costs one of an H100 SM's four schedulers 26,
    31, 44 and 66 clocks at 8, 16, 64 and 128 tokens. Memory delivers one every 42 clocks, so
    decoding is hidden up to 16 tokens, and shows at 64.
    """

    name = "nvfp4"
    chunk_bytes = CHUNK // 2 + CHUNK // BLOCK
    is_row_major = False
    small_m_chunk_ns = 98

    def large_m_chunk_ns(self, tokens: int) -> int:
        return 82 + tokens * 3 // 7

    def multipliers(self, w: Any) -> np.ndarray:
        return globally_scaled(np.full(w.shape[0], _SHRINK), w)

    def decoded(self, w: Any, rows: Any, dtype: np.dtype) -> np.ndarray:
        return decode_blocks(w.codes[rows], _UNITS[w.scales[rows]])

    def chunks(self, w: Any, rows: Any, dtype: np.dtype, order: np.ndarray) -> Iterator[np.ndarray]:
        codes = by_chunk(w.codes[rows], CHUNK // 2)
        scales = by_chunk(w.scales[rows], CHUNK // BLOCK)
        for chunks in order.T:
            pairs = np.ascontiguousarray(codes[:, chunks])
            values = _doubled(np.stack([pairs & 15, pairs >> 4], axis=1)).astype(F32)
            values = values.reshape(-1, BLOCK, *pairs.shape[1:])
            values *= _UNITS.take(scales[:, None, chunks]) / 2
            yield np.moveaxis(values.reshape(CHUNK, *pairs.shape[1:]), 0, -1)


NVFP4 = Nvfp4()


def _doubled(codes: np.ndarray) -> np.ndarray:
    """Twice the value of each E2M1 code, as int8. This is several times faster than a table."""
    codes = codes.view(np.int8)
    size, sign = codes & 7, 1 - 2 * (codes >= 8).view("i1")
    return np.maximum(size, np.maximum(2 * size - 4, 4 * size - 16)) * sign
