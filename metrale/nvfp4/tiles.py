"""An NVFP4 matrix on the GPU, in the layout of kernels/nvfp4/tiles.cuh."""

from functools import lru_cache

import numpy as np

from .. import runtime
from ..common.arrays import KERNEL_TYPE, Array, dense
from ..reference.floats import F32, U8
from ..reference.gemm.plans import CHUNK, STRIP_ROWS, TILED_CHUNK_BYTES
from ..reference.gpu import ceil_div
from ..reference.nvfp4 import BLOCK

_STRIP_CHUNK_THREADS = 64  # a warp for each of its two tiles
_THREADS = 256
_PARAMETERS = {
    "pack": "P P P q i",
    "unpack": "P P P q q i",
    "dequantize": "P P Pii q q i",
    "publish_tiles": "",
}


class Tiles:
    def __init__(self, rows: int, columns: int, device: int) -> None:
        self.rows, self.columns, self.device = rows, columns, device
        shape = (
            ceil_div(rows, STRIP_ROWS),
            ceil_div(columns, CHUNK),
            STRIP_ROWS * TILED_CHUNK_BYTES,
        )
        self.memory = runtime.empty(shape, U8, device)
        self.pointer: int = self.memory.data.ptr

    def threads(self, first_row: int, end_row: int) -> int:
        """As many as give a warp to each tile of these rows."""
        strips = ceil_div(end_row, STRIP_ROWS) - first_row // STRIP_ROWS
        return strips * self.memory.shape[1] * _STRIP_CHUNK_THREADS

    def publish(self) -> None:
        """Must follow every write, since kernels read tiles without waiting for earlier ones."""
        _launch("publish_tiles", self.device, 1)()

    def pack(self, codes: Array, scales: Array, first_row: int = 0) -> None:
        """Writes whole strips, from the one that starts at `first_row`."""
        if codes.size:
            codes, scales, rows = dense(codes), dense(scales), 2 * codes.size // self.columns
            start = self.pointer + first_row // STRIP_ROWS * self.memory.strides[0]
            launch = _launch("pack", self.device, self.threads(0, rows))
            launch(start, codes.data.ptr, scales.data.ptr, rows, self.columns)
            self.publish()

    def unpack(self, first_row: int, end_row: int) -> tuple[Array, Array]:
        codes = runtime.empty((end_row - first_row, self.columns // 2), U8, self.device)
        scales = runtime.empty((end_row - first_row, self.columns // BLOCK), U8, self.device)
        if codes.size:
            launch = _launch("unpack", self.device, self.threads(first_row, end_row))
            launch(self.pointer, codes.data.ptr, scales.data.ptr, first_row, end_row, self.columns)
        return codes, scales

    def dequantize(
        self, first_row: int, end_row: int, global_scale: tuple[int, int, int], out: Array
    ) -> None:
        if out.size:
            launch = _launch("dequantize", self.device, self.threads(first_row, end_row), out.dtype)
            launch(self.pointer, out.data.ptr, *global_scale, first_row, end_row, self.columns)


@lru_cache(maxsize=1024)
def _launch(name: str, device: int, threads: int, dtype: np.dtype = F32) -> runtime.Launch:
    element = KERNEL_TYPE[dtype]
    kernel = runtime.kernel("nvfp4/convert.cu", name, _PARAMETERS[name], device, ELEMENT=element)
    return runtime.Launch(kernel, ceil_div(threads, _THREADS), _THREADS)
