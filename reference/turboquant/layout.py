"""What describes a `turboquant.Cache`. Saved files and pickles hold these fields."""

from functools import lru_cache
from typing import NamedTuple

from ..kv.formats import Format, Plain, Shapes
from ..kv.view import REQUEST_WORDS
from .codes import Codes
from .qjl import Qjl

PLAIN, QJL = 16, "qjl"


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
        return _format(self.bits, self.head_dim, self.seed, self.layer)

    def arrays(self) -> Shapes:
        """On the host and the GPU alike."""
        own = self.format.arrays(self.kv_heads, self.capacity)
        each = {"requests": ((REQUEST_WORDS,), "int32"), **own}
        return {name: ((self.batch, *shape), kind) for name, (shape, kind) in each.items()}

    def used_arrays(self, length: int) -> Shapes:
        return self.format.used_arrays(self.kv_heads, length)


@lru_cache(maxsize=4096)
def _format(bits: int | str, head_dim: int, seed: int, layer: int) -> Format:
    if bits == PLAIN:
        return Plain(head_dim)
    return Qjl(head_dim, seed, layer) if bits == QJL else Codes(head_dim, seed, layer, int(bits))
