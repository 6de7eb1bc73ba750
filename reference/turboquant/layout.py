"""What describes a `turboquant.Cache`. Saved files and pickles hold these fields."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..gpu import round_up
from ..kv.formats import Format, Geometry, Plain, Shapes, Storage
from .codes import Codes
from .qjl import Qjl

PLAIN, QJL = 16, "qjl"
COUNTER_WORDS = 4
LENGTH, BEFORE, READERS, FAULT = range(COUNTER_WORDS)
"""The columns of the array "counters", whose rows are kernels/kv/counter.cuh's Counter."""


class Layout(NamedTuple):
    batch: int
    kv_heads: int
    head_dim: int
    capacity: int
    bits: int | str = 4
    seed: int = 0
    layer: int = 0

    @property
    def format(self) -> Format:
        return format_of(self.bits, self.head_dim, self.seed, self.layer)

    @property
    def geometry(self) -> Geometry:
        """Of the pool, in which request r has block r and slot r."""
        tokens = round_up(max(self.capacity, 1), self.format.box_tokens)
        return Geometry(self.format, self.batch, tokens, self.kv_heads, self.batch)

    def arrays(self) -> Shapes:
        """On the host and the GPU alike."""
        return {"counters": ((self.batch, COUNTER_WORDS), "int32"), **self.geometry.arrays()}

    def used(self, storage: Storage, request: int, length: int) -> Storage:
        """Views of what a request of this length has written, on any device."""
        return self.format.used(storage, self.geometry, request, length)

    def used_arrays(self, length: int) -> Shapes:
        """The shapes of those."""
        blank = {n: np.broadcast_to(np.zeros((), k), s) for n, (s, k) in self.arrays().items()}
        return {n: (view.shape, view.dtype.name) for n, view in self.used(blank, 0, length).items()}


@lru_cache(maxsize=4096)
def format_of(bits: int | str, head_dim: int, seed: int, layer: int) -> Format:
    if bits == PLAIN:
        return Plain(head_dim)
    return Qjl(head_dim, seed, layer) if bits == QJL else Codes(head_dim, seed, layer, int(bits))
