"""One projection of all experts on the GPU, in the row order of kernels/moe/quads.cuh."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..nvfp4.tensor import Tensor, from_parts
from ..nvfp4.tiles import Tiles
from ..reference.floats import F32, U8
from ..reference.gemm.plans import STRIP_ROWS
from ..reference.nvfp4 import BLOCK

Weight = Array | Tensor


class Stack:
    """Holds each expert's `sides`, which are one matrix or a gate and an up, padded with zeros."""

    def __init__(
        self, sides: Sequence[Sequence[Weight]], strips: int, columns: int, device: int
    ) -> None:
        first = sides[0][0]
        self.count, self.side_count, self.side_shape = len(sides[0]), len(sides), first.shape
        self.strips, self.columns, self.device = strips, columns, device
        self.dtype: np.dtype | None = None if isinstance(first, Tensor) else first.dtype
        self.divides = isinstance(first, Tensor) and first.divides
        self.rows = self.count * strips * STRIP_ROWS
        self.storage: Any
        with runtime.cupy().cuda.Device(device):
            if self.dtype is None:
                self._fill_tiles(zip(*sides, strict=True))
            else:
                self._fill_plain(zip(*sides, strict=True))

    def _places(self) -> tuple[Array, Array]:
        """For each side and row: its place among the quads, and its row in storage."""
        rows, sides = np.arange(self.side_shape[0]), np.arange(self.side_count)[:, None]
        in_quads = rows[None] if self.side_count == 1 else rows // 2 * 4 + rows % 2 + 2 * sides
        stored = in_quads // STRIP_ROWS * STRIP_ROWS + in_quads % STRIP_ROWS // 4 + in_quads % 4 * 8
        return arrays.moved(in_quads, self.device), arrays.moved(stored, self.device)

    def _fill_tiles(self, experts: Iterable[tuple[Tensor, ...]]) -> None:
        (in_quads, stored), rows = self._places(), self.strips * STRIP_ROWS
        self.storage = Tiles(self.rows, self.columns, self.device)
        self.scales = runtime.cupy().ones((self.count, rows), F32)
        codes, scales = (
            arrays.zeros((rows, self.columns // n), U8, self.device) for n in (2, BLOCK)
        )
        for index, sides in enumerate(experts):
            for side, tensor in enumerate(sides):
                own_codes, own_scales = (arrays.moved(a, self.device) for a in tensor._parts())
                codes[stored[side]], scales[stored[side]] = own_codes, own_scales
                self.scales[index][in_quads[side]] = arrays.moved(tensor.global_scale, self.device)
            self.storage.pack(codes, scales, index * rows)
        self.pointers = self.storage.pointer, self.scales.data.ptr
        self.nbytes = self.storage.memory.nbytes + self.scales.nbytes

    def _fill_plain(self, experts: Iterable[tuple[Array, ...]]) -> None:
        _, stored = self._places()
        shape = self.count, self.strips * STRIP_ROWS, self.columns
        self.storage = arrays.zeros(shape, np.dtype(np.uint16), self.device)
        for index, sides in enumerate(experts):
            for side, matrix in enumerate(sides):
                bits = arrays.moved(matrix, self.device).view(np.uint16)
                self.storage[index, :, : self.side_shape[1]][stored[side]] = bits
        self.pointers, self.nbytes = (self.storage.data.ptr, 0), self.storage.nbytes

    def side(self, side: int) -> list[Weight]:
        """Copies of the experts' matrices, as they were given."""
        with runtime.cupy().cuda.Device(self.device):
            in_quads, stored = (places[side] for places in self._places())
            if self.dtype is not None:
                return [m[stored, : self.side_shape[1]].view(self.dtype) for m in self.storage]
            rows, tensors = self.strips * STRIP_ROWS, []
            for index in range(self.count):
                codes, scales = self.storage.unpack(index * rows, (index + 1) * rows)
                global_scale = self.scales[index][in_quads]
                if (global_scale == global_scale[0]).all():
                    global_scale = global_scale[0]
                tensors.append(
                    from_parts(codes[stored], scales[stored], global_scale, self.divides)
                )
            return tensors
