"""Memory in which a value that is left unwritten, or a read or write out of bounds, shows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..reference.floats import U8

LAYOUTS = ("dense", "misaligned", "padded", "every other", "reversed", "transposed")
BROADCAST = "broadcast"

_MARGIN_BYTES = 4096
_NAN_BYTE = 0xFF  # NaN in every float format that has one
_FAR_BYTE = 0x7F  # for indices, among which -1 is a common result


class Poisoned:
    """An array of NaN, or of huge integers, in the middle of a larger buffer of the same.

    values: to hold instead, as an input does.
    layout: one of "dense", "misaligned", "padded", "every other", "reversed" and "transposed";
        or, for an input, "broadcast", which repeats the first of the values along the first axis.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        values: np.ndarray | None = None,
        layout: str = "dense",
        device: str = "cpu",
    ) -> None:
        if layout not in (known := (*LAYOUTS, BROADCAST)):
            raise ValueError(f"testing.Poisoned: layout is {layout!r}; it must be in {known}")
        site = arrays.parse_device("testing.Poisoned: device", device)
        self._shape, self._dtype = tuple(shape), np.dtype(dtype)
        self.layout = layout if self._shape and 0 not in self._shape else "dense"
        self._poison = _FAR_BYTE if self._dtype.kind == "i" else _NAN_BYTE
        size = (math.prod(self._outer_shape) + 1) * self._dtype.itemsize
        memory = np.full(size + 2 * _MARGIN_BYTES, self._poison, U8)
        if values is not None:
            self._view(memory)[...] = values[:1] if self.layout == BROADCAST else values
        self._memory = arrays.moved(memory, site)
        self.array: Array = self._view(self._memory)
        if self.layout == BROADCAST:
            library = np if site is None else runtime.cupy()
            self.array = library.broadcast_to(self.array, self._shape)

    def read(self, name: str = "the array") -> np.ndarray:
        """A copy on the host. Raises AssertionError if anything around the array was written."""
        __tracebackhide__ = True
        memory = arrays.moved(self._memory, None).copy()
        # As bits, since a copy need not keep a bool that is neither 0 nor 1.
        inside = self._view(memory).view(f"u{self._dtype.itemsize}")
        values = np.broadcast_to(inside, self._shape).copy().view(self._dtype)
        inside[...] = int.from_bytes(bytes([self._poison]) * inside.itemsize)
        if len(written := np.flatnonzero(memory != self._poison)):
            first = written[0] - (
                inside.ctypes.data - memory.ctypes.data if inside.size else _MARGIN_BYTES
            )
            raise AssertionError(
                f"{len(written):,} bytes outside {name} were written, the first at {first:+,} "
                f"from its start; it is {self.layout}, {self._dtype} {self._shape}"
            )
        return values

    @property
    def _outer_shape(self) -> tuple[int, ...]:
        if self.layout == BROADCAST:
            return (1, *self._shape[1:])
        if self.layout == "padded":  # rows stay aligned if they were
            return (*self._shape[:-1], self._shape[-1] + 16)
        if self.layout == "every other":
            return (*self._shape[:-1], self._shape[-1] * 2)
        return self._shape[::-1] if self.layout == "transposed" else self._shape

    def _view(self, memory: Array) -> Array:
        start = _MARGIN_BYTES // self._dtype.itemsize + (self.layout == "misaligned")
        flat = memory.view(self._dtype)[start : start + math.prod(self._outer_shape)]
        outer = flat.reshape(self._outer_shape)
        if self.layout == "padded":
            return outer[..., : self._shape[-1]]
        if self.layout == "every other":
            return outer[..., ::2]
        if self.layout == "reversed":
            return outer[::-1]
        return outer.T if self.layout == "transposed" else outer


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Every array and workspace that CuPy allocates in this thread starts as NaN.

    So does a margin on each side of it.
    """
    cuda = runtime.cupy().cuda
    allocate = cuda.get_allocator()

    def allocate_poisoned(size: int) -> Any:
        if not size:
            return allocate(size)
        pointer = allocate(size + 2 * _MARGIN_BYTES)
        pointer.memset_async(_NAN_BYTE, size + 2 * _MARGIN_BYTES)
        return pointer + _MARGIN_BYTES

    with cuda.using_allocator(allocate_poisoned):
        yield
