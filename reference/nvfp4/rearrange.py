"""Byte layouts that other libraries use. Leading dimensions are a batch."""

import numpy as np

from ..gpu import ceil_div

_ATOM_ROWS, _ATOM_BLOCKS = 128, 4


def _atoms(rows: int, blocks: int) -> tuple[int, int]:
    return ceil_div(rows, _ATOM_ROWS), ceil_div(blocks, _ATOM_BLOCKS)


def swizzled_size(rows: int, blocks: int) -> int:
    """The bytes that scales [rows, blocks] take when swizzled."""
    down, across = _atoms(rows, blocks)
    return down * across * _ATOM_ROWS * _ATOM_BLOCKS


def swizzle_scales(scales: np.ndarray) -> np.ndarray:
    *batch, rows, blocks = scales.shape
    down, across = _atoms(rows, blocks)
    padded = np.zeros((*batch, down * _ATOM_ROWS, across * _ATOM_BLOCKS), np.uint8)
    padded[..., :rows, :blocks] = scales
    atoms = padded.view(np.uint32).reshape(*batch, down, 4, 32, across).swapaxes(-3, -1)
    return atoms.copy().view(np.uint8).reshape(*batch, swizzled_size(rows, blocks))


def unswizzle_scales(swizzled: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    batch, (rows, blocks) = swizzled.shape[:-1], shape
    down, across = _atoms(rows, blocks)
    atoms = np.ascontiguousarray(swizzled).view(np.uint32).reshape(*batch, down, across, 32, 4)
    padded = atoms.swapaxes(-3, -1).copy().reshape(*batch, down * _ATOM_ROWS, across)
    return np.ascontiguousarray(padded.view(np.uint8)[..., :rows, :blocks])


def transpose(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(-1, -2).copy()
