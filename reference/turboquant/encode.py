"""Quantises groups of 32 tokens: the twin of kernels/turboquant/encode.cuh."""

import math
from functools import cache

import numpy as np

from ..attention.softmax import sum_across
from ..floats import BF16, F32, fma, odd_sum, round_to
from ..gpu import Gpu
from ..kv.formats import SLICE, slice_order
from ..sums import tensor_core_dot
from . import rotation
from .groups import SCALE_ORDER, half_group, pack

MAGNITUDES = {2: (76, 255), 3: (29, 90, 159, 255), 4: (12, 36, 61, 88, 117, 151, 193, 255)}
"""The Lloyd-Max levels of a Gaussian, as integers that BF16 holds."""
_OUTERMOST_SIGMAS = {2: 1.5104, 3: 2.1519, 4: 2.7326}
_CELLS = 256
_MEAN_CODES = 126


@cache
def levels_of(bits: int) -> np.ndarray:
    magnitudes = np.array(MAGNITUDES[bits], F32)
    return np.concatenate([-magnitudes[::-1], magnitudes])


@cache
def _cell_codes(bits: int) -> np.ndarray:
    """The levels' range is cut into equal cells, and each takes the level nearest its middle."""
    middles = 2 * np.arange(_CELLS) - (_CELLS - 1)
    return np.searchsorted((levels_of(bits)[1:] + levels_of(bits)[:-1]) / 2, middles).astype(
        np.uint32
    )


def cell_gain(bits: int, width: int) -> np.float32:
    """Takes the coordinates of a unit vector to the cells' range, from -1/2 to 1/2."""
    return np.float32(math.sqrt(width) / (2 * _OUTERMOST_SIGMAS[bits]))


@np.errstate(all="ignore")
def encode(
    keys: np.ndarray, values: np.ndarray, bits: int, flips: np.ndarray, gains: np.ndarray, gpu: Gpu
) -> np.ndarray:
    """Half groups [heads, groups, side], of 16-bit tokens [heads, groups, 32, width]."""
    dtype, width, order = keys.dtype, len(flips), slice_order(len(flips))
    means, steps = _means(keys, gpu)
    halved = (keys.astype(F32) / 2).astype(dtype).astype(F32)
    residuals = odd_sum(means[..., None, :] * (steps / -2)[..., None, None], halved).astype(dtype)
    halves = np.zeros((*steps.shape, 2), half_group(bits, width))
    halves["mean"], halves["mean_step"] = means.reshape(halves["mean"].shape), steps[..., None]
    for side, (tokens, factors) in enumerate([(residuals, flips / gains), (values, flips[None])]):
        rows = tokens.astype(F32)[..., order].reshape(len(tokens), -1, width)
        rotated = rotation.rotate(rows, factors[:, order], dtype, gpu).reshape(tokens.shape)
        codes, scales = _quantize(rotated, bits, is_keys=side == 0)
        halves["codes"][..., side, :] = pack(codes, bits, is_keys=side == 0)
        halves["scales"][..., side, :] = scales.view(np.uint16)[..., SCALE_ORDER]
    return halves


def _means(keys: np.ndarray, gpu: Gpu) -> tuple[np.ndarray, np.ndarray]:
    # Any mean will do, so a lane's four tokens are averaged in 16 bits.
    own = np.zeros_like(keys[..., :8, :])
    for quarters in np.split(keys.astype(F32) / 4, 4, axis=-2):
        own = odd_sum(quarters, own.astype(F32)).astype(keys.dtype)
    columns = np.concatenate([own, np.zeros_like(own)], axis=-2).swapaxes(-1, -2)
    means = tensor_core_dot(np.full((1, SLICE), 1 / 8, keys.dtype), columns, gpu=gpu)[..., 0, :]
    means[~np.isfinite(means)] = 0
    half_steps = np.abs(means).max(axis=-1) * (np.float32(0.5) / _MEAN_CODES)
    least = 2.0**-100 if keys.dtype == BF16 else 2.0**-14
    steps = 2 * np.maximum(half_steps, least).astype(keys.dtype).astype(F32)
    return np.rint(means.astype(float) * (1 / steps)[..., None]).astype(np.int8), steps


def _squares(rotated: np.ndarray, is_keys: bool) -> np.ndarray:
    """A lane has pairs of a key's dimensions, or every eighth of a value's."""
    *tokens, width = rotated.shape
    by_lane = rotated.reshape(*tokens, width // 8, *((4, 2) if is_keys else (8, 1)))
    partial = np.zeros((*tokens, by_lane.shape[-2]), F32)
    for eight, own in np.ndindex(width // 8, by_lane.shape[-1]):
        partial = fma(by_lane[..., eight, :, own], by_lane[..., eight, :, own], partial)
    return sum_across(partial)


def _quantize(rotated: np.ndarray, bits: int, is_keys: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes, and for each token the scale that gives its levels its own norm."""
    width, squares = rotated.shape[-1], _squares(rotated, is_keys)
    powers = np.select([squares < 2.0**-100, squares > 2.0**100], [2.0**-72, 2.0**72], 1).astype(
        F32
    )
    if (powers != 1).any():
        rotated = rotated / powers[..., None]
        squares = _squares(rotated, is_keys)

    places = fma(rotated, (cell_gain(bits, width) / np.sqrt(squares))[..., None], 0.5)
    cells = np.rint(np.fmax(places, 0).clip(max=1).astype(float) * (_CELLS - 1))
    codes = _cell_codes(bits)[cells.astype(np.uint8)]
    level_squares = np.square(levels_of(bits))[codes].sum(axis=-1)  # exact
    scales = np.sqrt(squares / level_squares) * (np.float32(1 + is_keys) / width) * powers
    return codes, round_to(scales + 0 * squares, BF16)
