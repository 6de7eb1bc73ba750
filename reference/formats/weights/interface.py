"""What the twins and the plans know of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...gpu import ceil_div

CHUNK = 64
"""K moves through the kernels in chunks of this many columns."""
STRIP_ROWS = 32


class WeightFormat(ABC):
    """A module has one instance, under its `name` in capitals.

    A weight `w` has a `shape` [N, K] and, if it is quantised, that name as its `format`.
    """

    name: str
    chunk_bytes: int
    """Of one row, on the GPU."""
    is_row_major: bool
    """If so, memory is read best in long runs of few rows."""
    small_m_chunk_ns: int
    """What a warp of the small-M mainloop takes over a strip's chunk, apart from its tokens.

    This and `large_m_chunk_ns` only choose plans. Start from the nearest format's.
    """

    @abstractmethod
    def large_m_chunk_ns(self, tokens: int) -> int:
        """What a warpgroup takes over a chunk of 64 rows, if decoding limits it."""

    @abstractmethod
    def multipliers(self, w: Any) -> np.ndarray:
        """Float32 [N]: what the epilogue multiplies each row's sum by."""

    @abstractmethod
    def decoded(self, w: Any, rows: Any, dtype: np.dtype) -> np.ndarray:
        """Some rows in float32, as the tensor cores get them beside activations of `dtype`."""

    @abstractmethod
    def chunks(self, w: Any, rows: Any, dtype: np.dtype, order: np.ndarray) -> Iterator[np.ndarray]:
        """The same values as [chain, rows, CHUNK], for each turn of an order [chain, turn].

        Chunk -1 is zeros. k is slowest in memory, as `tensor_core_dot` wants.
        """

    def __repr__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> str:
        return self.name.upper()


def by_chunk(matrix: np.ndarray, width: int) -> np.ndarray:
    """[rows, columns] as [column in chunk, chunk, rows], with a last chunk of zeros."""
    chunks = ceil_div(matrix.shape[1], width) + 1
    padded = np.zeros((len(matrix), chunks * width), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded.reshape(len(matrix), chunks, width).T
