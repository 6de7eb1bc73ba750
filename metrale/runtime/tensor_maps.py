"""Descriptors for Hopper's copy engine."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from . import setup
from .devices import bind_context
from .setup import checked

_MAP_BYTES = 128
_REMEMBERED_ADDRESSES = 256


class Boxes(NamedTuple):
    """How an array is cut up for copying. Each tuple starts with the contiguous dimension."""

    itemsize: int
    sizes: tuple[int, ...]
    pitches: tuple[int, ...]
    """In bytes, for each dimension after the first."""
    box: tuple[int, ...]
    swizzled: bool


@lru_cache(maxsize=1024)
def tensor_maps_of(boxes: Boxes) -> Callable[[int], bytes]:
    """A function from an array's address to the kernels' TensorMap for it."""
    driver = setup.driver()
    swizzle = "128B" if boxes.swizzled else "NONE"
    item = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.itemsize}")
    description = (
        [driver.cuuint64_t(size) for size in boxes.sizes],
        [driver.cuuint64_t(pitch) for pitch in boxes.pitches],
        [driver.cuuint32_t(size) for size in boxes.box],
        [driver.cuuint32_t(1)] * len(boxes.sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def tensor_map(address: int) -> bytes:
        bind_context()
        result = driver.cuTensorMapEncodeTiled(item, len(boxes.sizes), address, *description)
        return ctypes.string_at(checked(result).getPtr(), _MAP_BYTES)

    return tensor_map
