"""The KV format of 2, 3 or 4 bits: quantisation groups of 32 rotated tokens, as Lloyd-Max codes.

The array of the groups is stored under the name "pages".
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ..attention.softmax import sum_across
from ..floats import BF16, F32, fma, odd_sum, round_to
from ..gpu import Gpu, round_up
from ..kv.formats import (
    ELEMENTS_AT_ONCE,
    EXACT_PREFIX,
    GROUP_TOKENS,
    RING_TOKENS,
    SIDES,
    SLICE,
    Piece,
    Reader,
    Shapes,
    Storage,
    exact_positions,
    exact_rows,
    groups_at,
    ring_start_at,
    slice_order,
    slots_of,
)
from ..slabs import slabs
from ..sums import tensor_core_dot
from . import rotation

_MAGNITUDES = {2: (76, 255), 3: (29, 90, 159, 255), 4: (12, 36, 61, 88, 117, 151, 193, 255)}
"""The Lloyd-Max levels of a Gaussian, as integers that BF16 holds."""
_OUTERMOST_SIGMAS = {2: 1.5104, 3: 2.1519, 4: 2.7326}
_CELLS = 256
_MEAN_CODES = 126
_TILES, _LANES = GROUP_TOKENS // SLICE, 32


class Codes(rotation.Rotated):
    cuda_type, has_ring = "kv::CodesFormat", True

    def __init__(self, head_dim: int, seed: int, layer: int, bits: int) -> None:
        super().__init__(head_dim, round_up(head_dim, SLICE), seed, layer)
        self.bits, self.magnitudes = bits, _MAGNITUDES[bits]
        self.blocks_per_sm = 4 if self.width <= 128 else 2

    def constants(self) -> dict[str, object]:
        gain = _cell_gain(self.bits, self.width)
        return super().constants() | {"BITS": self.bits, "CELL_GAIN": gain}

    def reader_bytes(self, rows: int, kv_warps: int, workers: int) -> int:
        biases = kv_warps * self.warp_steps * rows * 4
        return super().reader_bytes(rows, kv_warps, workers) + workers * biases

    def arrays(self, heads: int, capacity: int) -> Shapes:
        exact = (heads, EXACT_PREFIX + RING_TOKENS, self.width), "uint16"
        return self.used_arrays(heads, capacity) | dict.fromkeys(SIDES, exact)

    def used_arrays(self, heads: int, length: int) -> Shapes:
        groups, rows = (heads, groups_at(length)), min(length, EXACT_PREFIX + RING_TOKENS)
        words = 2 * _LANES * _code_words(self.bits, self.width) + GROUP_TOKENS
        return {
            **dict.fromkeys(SIDES, ((heads, rows, self.width), "uint16")),
            "pages": ((*groups, words), "uint32"),
            "means": ((*groups, self.width), "int8"),
            "mean_steps": (groups, "float32"),
        }

    def purpose(self, name: str) -> str:
        others = "codes and scales" if name == "pages" else "mean keys"
        return super().purpose(name) if name in SIDES else others

    def append(
        self, stored: Storage, dtype: np.dtype, before: int, *sides: np.ndarray, gpu: Gpu
    ) -> None:
        fresh, length = [self.rows_of(tokens, dtype) for tokens in sides], before + len(sides[0])
        first, end = groups_at(before), groups_at(length)
        if first < end:
            start, count = ring_start_at(before), (end - first) * GROUP_TOKENS
            held = exact_rows(stored, dtype, np.arange(start, before))
            keys, values = (
                np.hstack([old, new[:, max(start - before, 0) :]])[:, :count].reshape(
                    len(old), end - first, GROUP_TOKENS, -1
                )
                for old, new in zip(held, fresh, strict=True)
            )
            for name, array in _encode(keys, values, self.bits, self.flips[0], gpu).items():
                stored[name][:, first:] = array
        kept = np.arange(before, length)
        kept = kept[(kept < EXACT_PREFIX) | (kept >= length - RING_TOKENS)]
        for side, rows in zip(SIDES, fresh, strict=True):
            stored[side][:, slots_of(kept)] = rows[:, kept - before].view(np.uint16)

    def pieces(self, stored: Storage, dtype: np.dtype, length: int) -> Iterator[Piece]:
        heads, count = stored["mean_steps"].shape
        for slab in slabs(count, heads * GROUP_TOKENS * self.width, ELEMENTS_AT_ONCE):
            some = {name: view[:, slab] for name, view in stored.items()}
            rows = [
                s.reshape(heads, -1, self.width) for s in _decode(some, self.bits, self.flips[0])
            ]
            yield EXACT_PREFIX + slab.start * GROUP_TOKENS + np.arange(rows[0].shape[1]), rows
        rest = exact_positions(length)
        yield rest, exact_rows(stored, dtype, rest)

    def reader(self, stored: Storage, dtype: np.dtype) -> Reader:
        return _CodesReader(stored, self.bits, self.flips)


class _CodesReader(Reader):
    def __init__(self, stored: Storage, bits: int, flips: np.ndarray) -> None:
        heads, count, width = stored["means"].shape
        self.dtype, self.flips, self.order = BF16, flips[0], slice_order(width)
        self.means, self.steps = stored["means"][..., self.order], stored["mean_steps"]
        shape = heads, count * GROUP_TOKENS
        (self.keys, self.key_scales), (self.values, self.scales) = (
            (side.levels.reshape(*shape, width), side.scales.reshape(shape))
            for side in _sides_of(stored["pages"], bits, width)
        )

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int, gpu: Gpu) -> np.ndarray:
        q, count = q[..., self.order], tokens // GROUP_TOKENS
        of_means = tensor_core_dot(q, self.means[:, :count], gpu=gpu)
        biases = of_means * self.steps[:, None, :count] * factor
        rotated = rotation.rotated_queries(q, self.flips[self.order], factor)
        products = tensor_core_dot(rotated, self.keys[:, :tokens], gpu=gpu)
        return fma(
            products, self.key_scales[:, None, :tokens], biases.repeat(GROUP_TOKENS, axis=-1)
        )

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return _unflipped(rotation.transform(sums), self.flips)


def _code_words(bits: int, width: int) -> int:
    """That one lane holds of a group's keys."""
    fragments = _TILES * width // SLICE
    return fragments - fragments // 4 if bits == 3 else fragments * bits // 4


class _Side(NamedTuple):
    """The keys or the values of groups, still rotated."""

    levels: np.ndarray
    """[..., groups, 32, width]"""
    scales: np.ndarray
    """[..., groups, 32]"""


@cache
def _levels(bits: int) -> np.ndarray:
    magnitudes = np.array(_MAGNITUDES[bits], F32)
    return np.concatenate([-magnitudes[::-1], magnitudes])


@cache
def _cell_codes(bits: int) -> np.ndarray:
    """The levels' range is cut into equal cells, and each takes the level nearest its middle."""
    middles = 2 * np.arange(_CELLS) - (_CELLS - 1)
    return np.searchsorted((_levels(bits)[1:] + _levels(bits)[:-1]) / 2, middles).astype(np.uint32)


def _cell_gain(bits: int, width: int) -> np.float32:
    """Takes the coordinates of a unit vector to the cells' range, from -1/2 to 1/2."""
    return np.float32(math.sqrt(width) / (2 * _OUTERMOST_SIGMAS[bits]))


@np.errstate(all="ignore")
def _encode(
    keys: np.ndarray, values: np.ndarray, bits: int, flips: np.ndarray, gpu: Gpu
) -> Storage:
    """From 16-bit tokens [..., groups, 32, width]."""
    dtype, order = keys.dtype, slice_order(keys.shape[-1])
    means, steps = _means(keys, gpu)
    halved = (keys.astype(F32) / 2).astype(dtype).astype(F32)
    residuals = odd_sum(means[..., None, :] * (steps / -2)[..., None, None], halved).astype(dtype)
    words, scales = [], []
    for is_keys, tokens in ((True, residuals), (False, values)):
        rotated = rotation.rotate(tokens.astype(F32)[..., order], flips[order], dtype, gpu)
        codes, scale = _quantize(rotated, bits, is_keys)
        words.append(_pack(codes, bits, is_keys))
        scales.append(scale.reshape(*steps.shape, 4, 8).swapaxes(-1, -2))
    scale_words = np.stack(scales, axis=-2).reshape(*steps.shape, -1).view(np.uint32)
    return {"pages": np.concatenate([*words, scale_words], -1), "means": means, "mean_steps": steps}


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

    places = fma(rotated, (_cell_gain(bits, width) / np.sqrt(squares))[..., None], 0.5)
    cells = np.rint(np.fmax(places, 0).clip(max=1).astype(float) * (_CELLS - 1))
    codes = _cell_codes(bits)[cells.astype(np.uint8)]
    level_squares = np.square(_levels(bits))[codes].sum(axis=-1)  # exact
    scales = np.sqrt(squares / level_squares) * (np.float32(1 + is_keys) / width) * powers
    return codes, round_to(scales + 0 * squares, BF16)


@cache
def _lane_order(width: int, is_keys: bool) -> np.ndarray:
    """[lane, fragment, 8]: the element of a group [32, width] that each code belongs to."""
    g, t, tile, piece, i = np.indices((8, 4, _TILES, width // SLICE, 8))
    row, column = g + i // 2 % 2 * 8, 2 * t + i % 2 + i // 4 * 8
    token, k = (row, column) if is_keys else (column, row)
    return ((tile * SLICE + token) * width + piece * SLICE + k).reshape(_LANES, -1, 8)


def _places(bits: int) -> np.ndarray:
    i = np.arange(8, dtype=np.uint32)
    return i // 2 * 8 + i % 2 * 3 if bits == 3 else i * bits


def _turn(words: int) -> int:
    return math.gcd(words, 4)


def _pack(codes: np.ndarray, bits: int, is_keys: bool) -> np.ndarray:
    *groups, _, width = codes.shape
    ordered = codes.reshape(*groups, -1)[..., _lane_order(width, is_keys)]
    words = np.bitwise_or.reduce(ordered << _places(bits), axis=-1)
    if bits == 2:
        words = words[..., ::2] | words[..., 1::2] << 16
    elif bits == 3:  # every fourth fragment hides in the spare bits of the three before it
        whole = words.shape[-1] // 4 * 4
        for i in range(3):
            words[..., i:whole:4] |= words[..., 3::4] << 6 - 2 * i & 0xC0C0C0C0
        words = np.delete(words, np.s_[3::4], axis=-1)
    turns = words.reshape(*groups, _LANES, -1, _turn(words.shape[-1]))
    return turns.swapaxes(-2, -3).reshape(*groups, -1)


def _unpack(stored: np.ndarray, bits: int, width: int, is_keys: bool) -> np.ndarray:
    groups, count = stored.shape[:-1], _code_words(bits, width)
    turns = stored.reshape(*groups, count // _turn(count), _LANES, _turn(count))
    words = np.ascontiguousarray(turns.swapaxes(-2, -3)).reshape(*groups, _LANES, count)
    if bits == 2:
        words = words.view(np.uint16)
    elif bits == 3:
        whole = count // 3 * 3
        hidden = sum((words[..., i:whole:3] & 0xC0C0C0C0) >> 6 - 2 * i for i in range(3))
        words = np.insert(words, np.arange(3, whole + 1, 3), hidden, axis=-1)
    codes = (words[..., None] >> _places(bits)).astype(np.uint8) & (1 << bits) - 1
    places = np.argsort(_lane_order(width, is_keys), axis=None).reshape(GROUP_TOKENS, width)
    return codes.reshape(*groups, GROUP_TOKENS * width).take(places, axis=-1)


def _sides_of(groups: np.ndarray, bits: int, width: int) -> tuple[_Side, _Side]:
    size, shape = _LANES * _code_words(bits, width), groups.shape[:-1]
    scales = groups[..., 2 * size :].view(BF16).astype(F32).reshape(*shape, 8, 2, 4)
    keys, values = (
        _Side(
            _levels(bits)[_unpack(groups[..., i * size : (i + 1) * size], bits, width, i == 0)],
            scales[..., i, :].swapaxes(-1, -2).reshape(*shape, GROUP_TOKENS),
        )
        for i in range(2)
    )
    return keys, values


def _unflipped(transformed: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """The end of the inverse rotation, after its transform."""
    return transformed[..., np.argsort(slice_order(len(flips)))] * flips


@np.errstate(all="ignore")
def _decode(stored: Storage, bits: int, flips: np.ndarray) -> list[np.ndarray]:
    """The keys and the values, [..., groups, 32, width]."""
    means = (stored["means"] * stored["mean_steps"][..., None])[..., None, :]
    return [
        fma(_unflipped(rotation.transform_levels(side.levels), flips), side.scales[..., None], mean)
        for side, mean in zip(_sides_of(stored["pages"], bits, len(flips)), (means, 0), strict=True)
    ]
