"""How the TMA sees a GEMM's operands. kernels/formats/weights/layouts.cuh has the coordinates."""

from typing import NamedTuple

from ...reference.formats.weights.interface import CHUNK, STRIP_ROWS
from ...reference.gpu import ceil_div, round_up
from ...runtime import TmaLayout


class RowMajor:
    """The caller's 16-bit matrix. Activations are loaded so too."""

    is_library_owned = False
    """Whether no running kernel can be writing the bytes, so they may be loaded before pdl_wait."""

    def loaded_rows(self, rows: int) -> int:
        """The fewest that one load can take, to get so many."""
        return rows

    def tma_of_chunk(self, rows: int, columns: int, tile_rows: int) -> TmaLayout:
        """For loads of one chunk of some rows."""
        return TmaLayout(2, (columns, rows, 1), (2 * columns,) * 2, (CHUNK, tile_rows, 1), True)

    def tma_of_chunks(self, rows: int, columns: int, tile_rows: int, chunks: int) -> TmaLayout:
        """For loads of several, unless a last, partial chunk would run into the next row."""
        swizzled = tile_rows > 1  # the chunks of a lone row are packed without one
        if columns % CHUNK:
            return self.tma_of_chunk(rows, columns, tile_rows)._replace(swizzled=swizzled)
        sizes, tile = (CHUNK, rows, columns // CHUNK), (CHUNK, tile_rows, chunks)
        return TmaLayout(2, sizes, (2 * columns, 2 * CHUNK), tile, swizzled)


class Packed(NamedTuple):
    """The library's own tiles. To the TMA, a row is a strip and a plane is a chunk."""

    chunk_bytes: int
    """Of one row of the weight."""
    is_library_owned: bool = True

    def loaded_rows(self, rows: int) -> int:
        return round_up(rows, STRIP_ROWS)

    def tma_of_chunk(self, rows: int, columns: int, tile_rows: int) -> TmaLayout:
        return self.tma_of_chunks(rows, columns, tile_rows, 1)

    def tma_of_chunks(self, rows: int, columns: int, tile_rows: int, chunks: int) -> TmaLayout:
        size, row_chunks = STRIP_ROWS * self.chunk_bytes, ceil_div(columns, CHUNK)
        sizes = size // 8, ceil_div(rows, STRIP_ROWS), row_chunks
        tile = size // 8, tile_rows // STRIP_ROWS, chunks
        return TmaLayout(8, sizes, (row_chunks * size, size), tile, False)


Layout = RowMajor | Packed
ROW_MAJOR = RowMajor()
