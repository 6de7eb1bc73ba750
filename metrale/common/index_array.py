"""An array of ids, positions or counts, as kernels/common/index_array.cuh reads it."""

from ..runtime.structs import I32, Pointer, Struct
from .arrays import Array


class IndexArray(Struct):
    items: Pointer = 0
    columns: I32 = 0


def index_array(indices: Array) -> IndexArray:
    """Of a dense GPU array, or of None."""
    if indices is None:
        return IndexArray()
    return IndexArray(indices.data.ptr, indices.shape[-1] if indices.ndim else 1)


def index_type(indices: Array) -> str:
    """Its type, as a trait."""
    return "Absent" if indices is None else "int" if indices.itemsize == 4 else "i64"
