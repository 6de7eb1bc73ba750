"""New pools, and the pages of FlashMLA and vLLM."""

from ..common import arrays
from ..common.arrays import Array
from ..reference.floats import BF16, F32, U8
from ..reference.fp8kv.formats import scale_groups
from ..reference.gpu import round_up
from .pool import MAX_HEAD_DIM, MAX_ROWS, PoolArrays

SCALE_FORMATS = ("float32", "ue8m0")

# A page holds each row's codes and RoPE values, and after them all each row's scales.
_CODE_BYTES, _DATA_BYTES, _SCALE_BYTES = 448, 576, 8
_ROW_BYTES = _DATA_BYTES + _SCALE_BYTES


def new_pool(
    blocks: int,
    entries: int,
    *,
    scales: str = "float32",
    head_dim: int = 512,
    rope_dim: int = 64,
    device: str = "cpu",
) -> PoolArrays:
    """Zeroed codes, rope and scales, as three dense arrays. `scales` is "float32" or "ue8m0"."""
    entries = arrays.integer("fp8kv.new_pool: entries", entries, 1, MAX_ROWS)
    blocks = arrays.integer("fp8kv.new_pool: blocks", blocks, 0, MAX_ROWS // entries)
    head_dim = arrays.integer("fp8kv.new_pool: head_dim", head_dim, 1, MAX_HEAD_DIM)
    rope_dim = arrays.integer("fp8kv.new_pool: rope_dim", rope_dim, 0, head_dim - 1)
    if scales not in SCALE_FORMATS:
        raise ValueError(f"fp8kv.new_pool: scales is {scales!r}; it must be one of {SCALE_FORMATS}")
    site = arrays.parse_device("fp8kv.new_pool: device", device)
    rows, code_dims = (blocks, entries), head_dim - rope_dim
    groups = round_up(scale_groups(code_dims), _SCALE_BYTES)
    return PoolArrays(
        arrays.zeros((*rows, code_dims), U8, site),
        arrays.zeros((*rows, rope_dim), BF16, site),
        arrays.zeros(rows, F32, site)
        if scales == "float32"
        else arrays.zeros((*rows, groups), U8, site),
    )


def new_pages(pages: int, page_size: int, *, device: str = "cpu") -> Array:
    """A zeroed cache as FlashMLA takes it: uint8 [pages, page_size, 1, 584], with padded pages."""
    page_size = arrays.integer("fp8kv.new_pages: page_size", page_size, 1, MAX_ROWS)
    pages = arrays.integer("fp8kv.new_pages: pages", pages, 0, MAX_ROWS // page_size)
    site = arrays.parse_device("fp8kv.new_pages: device", device)
    page_bytes = page_size * _ROW_BYTES
    padded = arrays.zeros((pages, round_up(page_bytes, _DATA_BYTES)), U8, site)
    return padded[:, :page_bytes].reshape(pages, page_size, 1, _ROW_BYTES)


def split_pages(pages: Array, *, page_size: int | None = None) -> PoolArrays:
    """The codes, rope and scales of a FlashMLA or vLLM cache, as views of its memory.

    `pages` is bytes [pages, P, 584] or [pages, P, 1, 584], or [pages, bytes] with `page_size`.
    """
    name = "fp8kv.split_pages: pages"
    pages = arrays.byte_array(name, pages, 2)
    count, *page = pages.shape
    if len(page) > 1 and page[1:] not in ([_ROW_BYTES], [1, _ROW_BYTES]):
        raise ValueError(
            f"{name} has shape {pages.shape}; "
            "it must be [pages, P, 584], [pages, P, 1, 584] or [pages, bytes]"
        )
    if page_size is None and len(page) == 1:
        raise ValueError(f"{name} has shape {pages.shape}, which needs page_size")
    least, most = (1, page[0] // _ROW_BYTES) if len(page) == 1 else (page[0], page[0])
    size = arrays.integer(
        "fp8kv.split_pages: page_size", page[0] if page_size is None else page_size, least, most
    )
    if count and not pages[0].flags.c_contiguous:
        raise ValueError(f"{name} has strides {pages.strides}; each page must be contiguous")

    flat = pages if len(page) == 1 else pages.reshape(count, size * _ROW_BYTES)
    data = flat[:, : size * _DATA_BYTES].reshape(count, size, _DATA_BYTES)
    scales = flat[:, size * _DATA_BYTES : size * _ROW_BYTES].reshape(count, size, _SCALE_BYTES)
    return PoolArrays(data[..., :_CODE_BYTES], data[..., _CODE_BYTES:].view(BF16), scales)
