"""Descriptors for Hopper's tensor memory accelerator (TMA)."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from . import setup
from .devices import bind_context
from .setup import checked

_DESCRIPTOR_BYTES = 128
_REMEMBERED_ADDRESSES = 256


class TmaLayout(NamedTuple):
    """An array and the tile that a load takes. Each tuple starts with the contiguous axis."""

    itemsize: int
    sizes: tuple[int, ...]
    pitches: tuple[int, ...]
    """In bytes, for each dimension after the first."""
    tile: tuple[int, ...]
    swizzled: bool


@lru_cache(maxsize=1024)
def tma_descriptors_of(layout: TmaLayout) -> Callable[[int], bytes]:
    """A function from an array's address to its TmaDescriptor."""
    driver = setup.driver()
    swizzle = "128B" if layout.swizzled else "NONE"
    item = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.itemsize}")
    description = (
        [driver.cuuint64_t(size) for size in layout.sizes],
        [driver.cuuint64_t(pitch) for pitch in layout.pitches],
        [driver.cuuint32_t(size) for size in layout.tile],
        [driver.cuuint32_t(1)] * len(layout.sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def descriptor(address: int) -> bytes:
        bind_context()
        result = driver.cuTensorMapEncodeTiled(item, len(layout.sizes), address, *description)
        return ctypes.string_at(checked(result).getPtr(), _DESCRIPTOR_BYTES)

    return descriptor
