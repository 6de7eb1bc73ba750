"""What the plans' estimates share. "Rows" are the weight's N rows, and "tokens" the M rows of x.

A plan's time is estimated as the slowest of arithmetic, loads into the SM and reads from memory,
plus a fixed latency. The constants were fitted on an H100, to about 1,500 plans on 30 weight shapes
at 1 to 4,096 tokens. They are integers, so that every machine makes the same choice.
"""

from typing import NamedTuple

from ..formats.weights import WeightFormat
from ..formats.weights.interface import CHUNK
from ..gpu import ceil_div

X_CHUNK_BYTES = CHUNK * 2
"""Of one token."""

_MEMORY_BYTES_PER_NS = 3100


class Shape(NamedTuple):
    tokens: int
    rows: int
    columns: int
    weights: WeightFormat

    @property
    def read_ns(self) -> int:
        chunks = ceil_div(self.columns, CHUNK)
        return self.rows * chunks * self.weights.chunk_bytes // _MEMORY_BYTES_PER_NS


def overlapped(*times: int) -> int:
    """Work that overlaps takes as long as its slowest part, and more if another comes close."""
    *_, second, slowest = sorted(times)
    return slowest + second**4 // (10 * slowest**3)
