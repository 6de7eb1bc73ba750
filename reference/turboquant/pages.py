"""The formats of 2, 3 and 4 bits: pages of 32 rotated tokens with Lloyd-Max levels."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ..attention import sum_across
from ..floats import BF16, F32, fma, odd_sum, round_to
from ..sums import tensor_core_dot
from . import rotation
from .layout import GROUP, LANES, PAGE_TOKENS, Storage, code_words

MAGNITUDES = {2: (76, 255), 3: (29, 90, 159, 255), 4: (12, 36, 61, 88, 117, 151, 193, 255)}
"""The Lloyd-Max levels of a Gaussian, as integers that BF16 holds."""
_OUTERMOST_SIGMAS = {2: 1.5104, 3: 2.1519, 4: 2.7326}
_CELLS = 256
_MEAN_CODES = 126
_TILES = PAGE_TOKENS // GROUP


class Side(NamedTuple):
    """The keys or the values of pages, still rotated."""

    levels: np.ndarray
    """[..., pages, 32, width]"""
    scales: np.ndarray
    """[..., pages, 32]"""


@cache
def _levels(bits: int) -> np.ndarray:
    magnitudes = np.array(MAGNITUDES[bits], F32)
    return np.concatenate([-magnitudes[::-1], magnitudes])


@cache
def _cell_codes(bits: int) -> np.ndarray:
    """The levels' range is cut into equal cells, and each takes the level nearest its middle."""
    middles = 2 * np.arange(_CELLS) - (_CELLS - 1)
    return np.searchsorted((_levels(bits)[1:] + _levels(bits)[:-1]) / 2, middles).astype(np.uint32)


def cell_gain(bits: int, width: int) -> np.float32:
    """Takes the coordinates of a unit vector to the cells' range, from -1/2 to 1/2."""
    return np.float32(math.sqrt(width) / (2 * _OUTERMOST_SIGMAS[bits]))


@np.errstate(all="ignore")
def encode(keys: np.ndarray, values: np.ndarray, bits: int, flips: np.ndarray) -> Storage:
    """From 16-bit tokens [..., pages, 32, width]."""
    dtype, order = keys.dtype, rotation.step_order(keys.shape[-1])
    means, steps = _means(keys)
    halved = (keys.astype(F32) / 2).astype(dtype).astype(F32)
    residuals = odd_sum(means[..., None, :] * (steps / -2)[..., None, None], halved).astype(dtype)
    words, scales = [], []
    for is_keys, tokens in ((True, residuals), (False, values)):
        rotated = rotation.rotate(tokens.astype(F32)[..., order], flips[order], dtype)
        codes, scale = _quantize(rotated, bits, is_keys)
        words.append(_pack(codes, bits, is_keys))
        scales.append(scale.reshape(*steps.shape, 4, 8).swapaxes(-1, -2))
    scale_words = np.stack(scales, axis=-2).reshape(*steps.shape, -1).view(np.uint32)
    return {"pages": np.concatenate([*words, scale_words], -1), "means": means, "mean_steps": steps}


def _means(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Any mean will do, so a lane's four tokens are averaged in 16 bits.
    own = np.zeros_like(keys[..., :8, :])
    for quarters in np.split(keys.astype(F32) / 4, 4, axis=-2):
        own = odd_sum(quarters, own.astype(F32)).astype(keys.dtype)
    columns = np.concatenate([own, np.zeros_like(own)], axis=-2).swapaxes(-1, -2)
    means = tensor_core_dot(np.full((1, GROUP), 1 / 8, keys.dtype), columns)[..., 0, :]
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
    level_squares = np.square(_levels(bits))[codes].sum(axis=-1)  # exact
    scales = np.sqrt(squares / level_squares) * (np.float32(1 + is_keys) / width) * powers
    return codes, round_to(scales + 0 * squares, BF16)


@cache
def _lane_order(width: int, is_keys: bool) -> np.ndarray:
    """[lane, fragment, 8]: the element of a page [32, width] that each code belongs to."""
    g, t, tile, group, i = np.indices((8, 4, _TILES, width // GROUP, 8))
    row, column = g + i // 2 % 2 * 8, 2 * t + i % 2 + i // 4 * 8
    token, k = (row, column) if is_keys else (column, row)
    return ((tile * GROUP + token) * width + group * GROUP + k).reshape(LANES, -1, 8)


def _places(bits: int) -> np.ndarray:
    i = np.arange(8, dtype=np.uint32)
    return i // 2 * 8 + i % 2 * 3 if bits == 3 else i * bits


def _turn(words: int) -> int:
    return math.gcd(words, 4)


def _pack(codes: np.ndarray, bits: int, is_keys: bool) -> np.ndarray:
    *pages, _, width = codes.shape
    ordered = codes.reshape(*pages, -1)[..., _lane_order(width, is_keys)]
    words = np.bitwise_or.reduce(ordered << _places(bits), axis=-1)
    if bits == 2:
        words = words[..., ::2] | words[..., 1::2] << 16
    elif bits == 3:  # every fourth fragment hides in the spare bits of the three before it
        whole = words.shape[-1] // 4 * 4
        for i in range(3):
            words[..., i:whole:4] |= words[..., 3::4] << 6 - 2 * i & 0xC0C0C0C0
        words = np.delete(words, np.s_[3::4], axis=-1)
    turns = words.reshape(*pages, LANES, -1, _turn(words.shape[-1]))
    return turns.swapaxes(-2, -3).reshape(*pages, -1)


def _unpack(stored: np.ndarray, bits: int, width: int, is_keys: bool) -> np.ndarray:
    pages, count = stored.shape[:-1], code_words(bits, width)
    turns = stored.reshape(*pages, count // _turn(count), LANES, _turn(count))
    words = np.ascontiguousarray(turns.swapaxes(-2, -3)).reshape(*pages, LANES, count)
    if bits == 2:
        words = words.view(np.uint16)
    elif bits == 3:
        whole = count // 3 * 3
        hidden = sum((words[..., i:whole:3] & 0xC0C0C0C0) >> 6 - 2 * i for i in range(3))
        words = np.insert(words, np.arange(3, whole + 1, 3), hidden, axis=-1)
    codes = (words[..., None] >> _places(bits)).astype(np.uint8) & (1 << bits) - 1
    places = np.argsort(_lane_order(width, is_keys), axis=None).reshape(PAGE_TOKENS, width)
    return codes.reshape(*pages, PAGE_TOKENS * width).take(places, axis=-1)


def sides_of(pages: np.ndarray, bits: int, width: int) -> tuple[Side, Side]:
    size, shape = LANES * code_words(bits, width), pages.shape[:-1]
    scales = pages[..., 2 * size :].view(BF16).astype(F32).reshape(*shape, 8, 2, 4)
    keys, values = (
        Side(
            _levels(bits)[_unpack(pages[..., i * size : (i + 1) * size], bits, width, i == 0)],
            scales[..., i, :].swapaxes(-1, -2).reshape(*shape, PAGE_TOKENS),
        )
        for i in range(2)
    )
    return keys, values


def unflipped(transformed: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """The end of the inverse rotation, after its transform."""
    return transformed[..., np.argsort(rotation.step_order(len(flips)))] * flips


@np.errstate(all="ignore")
def decode(stored: Storage, bits: int, flips: np.ndarray) -> list[np.ndarray]:
    """The keys and the values, [..., pages, 32, width]."""
    means = (stored["means"] * stored["mean_steps"][..., None])[..., None, :]
    return [
        fma(unflipped(rotation.transform_levels(side.levels), flips), side.scales[..., None], mean)
        for side, mean in zip(sides_of(stored["pages"], bits, len(flips)), (means, 0), strict=True)
    ]
