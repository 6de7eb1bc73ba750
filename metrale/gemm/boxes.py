"""How the copy engine sees the operands of a product."""

from ..reference.gemm.plans import CHUNK, STRIP_ROWS, TILED_CHUNK_BYTES
from ..reference.gpu import ceil_div
from ..runtime import TmaLayout

_STRIP_CHUNK_BYTES = STRIP_ROWS * TILED_CHUNK_BYTES


def of_rows(rows: int, columns: int, box_rows: int, swizzled: bool = True) -> TmaLayout:
    """A 16-bit matrix, one chunk at a time."""
    pitch = 2 * columns
    return TmaLayout(2, (columns, rows, 1), (pitch, pitch), (CHUNK, box_rows, 1), swizzled)


def of_chunks(rows: int, columns: int, box_rows: int, box_chunks: int) -> TmaLayout:
    """The same, several chunks at a time. A last, partial chunk would run into the next row."""
    swizzled = box_rows > 1  # the chunks of a lone row are packed without one
    if columns % CHUNK:
        return of_rows(rows, columns, box_rows, swizzled)
    sizes, box = (CHUNK, rows, columns // CHUNK), (CHUNK, box_rows, box_chunks)
    return TmaLayout(2, sizes, (2 * columns, 2 * CHUNK), box, swizzled)


def of_tiles(rows: int, columns: int, box_rows: int, box_chunks: int = 1) -> TmaLayout:
    """NVFP4 tiles: a row is a strip, and a plane is a chunk."""
    width, chunks = _STRIP_CHUNK_BYTES // 8, ceil_div(columns, CHUNK)
    sizes = width, ceil_div(rows, STRIP_ROWS), chunks
    pitches = chunks * _STRIP_CHUNK_BYTES, _STRIP_CHUNK_BYTES
    return TmaLayout(8, sizes, pitches, (width, box_rows // STRIP_ROWS, box_chunks), False)
