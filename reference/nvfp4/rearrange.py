"""Byte layouts that other libraries use. Leading dimensions are a batch."""

import numpy as np

from ..gpu import ceil_div

_PATCH_ROWS, _PATCH_BLOCKS = 128, 4


def _patches(rows: int, blocks: int) -> tuple[int, int]:
    return ceil_div(rows, _PATCH_ROWS), ceil_div(blocks, _PATCH_BLOCKS)


def swizzled_size(rows: int, blocks: int) -> int:
    """The bytes that scales [rows, blocks] take when swizzled."""
    down, across = _patches(rows, blocks)
    return down * across * _PATCH_ROWS * _PATCH_BLOCKS


def swizzle_scales(scales: np.ndarray) -> np.ndarray:
    *batch, rows, blocks = scales.shape
    down, across = _patches(rows, blocks)
    padded = np.zeros((*batch, down * _PATCH_ROWS, across * _PATCH_BLOCKS), np.uint8)
    padded[..., :rows, :blocks] = scales
    patches = padded.view(np.uint32).reshape(*batch, down, 4, 32, across).swapaxes(-3, -1)
    return patches.copy().view(np.uint8).reshape(*batch, swizzled_size(rows, blocks))


def unswizzle_scales(swizzled: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    batch, (rows, blocks) = swizzled.shape[:-1], shape
    down, across = _patches(rows, blocks)
    patches = np.ascontiguousarray(swizzled).view(np.uint32).reshape(*batch, down, across, 32, 4)
    padded = patches.swapaxes(-3, -1).copy().reshape(*batch, down * _PATCH_ROWS, across)
    return np.ascontiguousarray(padded.view(np.uint8)[..., :rows, :blocks])


def transpose(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(-1, -2).copy()
