"""An NVFP4 matrix on the GPU, in the layout of kernels/formats/weights/nvfp4.cuh."""

from functools import lru_cache

from .. import runtime
from ..common.arrays import Array, dense
from ..formats.global_scale import GlobalScale
from ..reference.floats import U8
from ..reference.formats.weights import NVFP4
from ..reference.formats.weights.interface import CHUNK, STRIP_ROWS
from ..reference.gpu import ceil_div
from ..reference.nvfp4 import BLOCK
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, I64, Pointer, Struct

_STRIP_CHUNK_THREADS = 64  # a warp for each of its two tiles
_THREADS = 256


class TileRows(Struct):
    tiles: Pointer
    first: I64
    end: I64
    columns: I32


class PackParams(Struct):
    rows: TileRows
    codes: Pointer
    scales: Pointer


class DequantizeParams(Struct):
    rows: TileRows
    values: Pointer
    global_scale: GlobalScale


PACK = Kernel("nvfp4/convert.cu", "nvfp4::pack_tiles", PackParams)
UNPACK = Kernel("nvfp4/convert.cu", "nvfp4::unpack_tiles", PackParams)
DEQUANTIZE = Kernel("nvfp4/convert.cu", "nvfp4::dequantize_tiles", DequantizeParams)
PUBLISH = Kernel("nvfp4/convert.cu", "nvfp4::publish_tiles", TileRows)


class Tiles:
    def __init__(self, rows: int, columns: int, device: int) -> None:
        self.rows, self.columns, self.device = rows, columns, device
        shape = ceil_div(rows, STRIP_ROWS), ceil_div(columns, CHUNK), STRIP_ROWS * NVFP4.chunk_bytes
        self.memory = runtime.empty(shape, U8, device)
        self.pointer: int = self.memory.data.ptr

    def threads(self, first_row: int, end_row: int) -> int:
        """As many as give a warp to each tile of these rows."""
        strips = ceil_div(end_row, STRIP_ROWS) - first_row // STRIP_ROWS
        return strips * self.memory.shape[1] * _STRIP_CHUNK_THREADS

    def publish(self) -> None:
        """Must follow every write, since kernels read tiles before their pdl_wait."""
        conversion(PUBLISH, self.device, 1)(self._span(0, self.rows))

    def pack(self, codes: Array, scales: Array, first_row: int = 0) -> None:
        """Writes whole strips, from the one that starts at `first_row`."""
        if codes.size:
            codes, scales, rows = dense(codes), dense(scales), 2 * codes.size // self.columns
            start = self.pointer + first_row // STRIP_ROWS * self.memory.strides[0]
            launch = conversion(PACK, self.device, self.threads(0, rows))
            launch(
                PackParams(TileRows(start, 0, rows, self.columns), codes.data.ptr, scales.data.ptr)
            )
            self.publish()

    def unpack(self, first_row: int, end_row: int) -> tuple[Array, Array]:
        codes = runtime.empty((end_row - first_row, self.columns // 2), U8, self.device)
        scales = runtime.empty((end_row - first_row, self.columns // BLOCK), U8, self.device)
        if codes.size:
            launch = conversion(UNPACK, self.device, self.threads(first_row, end_row))
            launch(PackParams(self._span(first_row, end_row), codes.data.ptr, scales.data.ptr))
        return codes, scales

    def dequantize(self, first_row: int, end_row: int, scale: GlobalScale, out: Array) -> None:
        if out.size:
            threads = self.threads(first_row, end_row)
            launch = conversion(DEQUANTIZE, self.device, threads, Element=out.dtype)
            launch(DequantizeParams(self._span(first_row, end_row), out.data.ptr, scale))

    def _span(self, first_row: int, end_row: int) -> TileRows:
        return TileRows(self.pointer, first_row, end_row, self.columns)


@lru_cache(maxsize=1024)
def conversion(kernel: Kernel, device: int, threads: int, **traits: object) -> Launch:
    """A kernel that only moves or decodes bytes, and so needs no plan."""
    variant = kernel.variant(runtime.real_gpu(device), **traits)
    return Launch(variant, device, ceil_div(threads, _THREADS), _THREADS)
