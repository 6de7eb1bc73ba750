"""The bytes of a quantisation group's keys or values: the twin of kernels/turboquant/codes.cuh.

A fragment is a lane's eight codes of one tensor-core operand.
"""

from functools import cache

import numpy as np

from ..gpu import round_up
from ..kv.formats import SLICE
from ..kv.ring import GROUP_TOKENS

HALF_GROUP_TOKENS = GROUP_TOKENS // 2
STEPS, LANES = GROUP_TOKENS // SLICE, 32


def lane_words(bits: int, width: int) -> int:
    fragments = STEPS * width // SLICE
    return fragments - fragments // 4 if bits == 3 else fragments * bits // 4


@cache
def half_group(bits: int, width: int) -> np.dtype:
    """The kernels' HalfGroup."""
    fields = {
        "codes": (np.uint32, LANES * lane_words(bits, width)),
        "scales": (np.uint16, GROUP_TOKENS),
        "mean": (np.int8, width // 2),
        "mean_step": np.float32,
    }
    size = round_up(np.dtype(list(fields.items())).itemsize, 16)
    return np.dtype({"names": list(fields), "formats": list(fields.values()), "itemsize": size})


SCALE_ORDER = np.arange(GROUP_TOKENS).reshape(STEPS, 2, 4, 2).swapaxes(1, 2).ravel()
"""The token of each stored scale."""


def turn_of(bits: int, width: int) -> int:
    """The words that the lanes take turns at."""
    return 1 if bits == 3 or width // SLICE % 2 else bits


@cache
def _lane_order(width: int, is_keys: bool) -> np.ndarray:
    """[lane, fragment, 8]: the element of a group [32, width] that each code belongs to."""
    g, t, piece, step, i = np.indices((8, 4, width // SLICE, STEPS, 8))
    row, column = g + i // 2 % 2 * 8, 2 * t + i % 2 + i // 4 * 8
    token, k = (row, column) if is_keys else (column, row)
    return ((step * SLICE + token) * width + piece * SLICE + k).reshape(LANES, -1, 8)


def _places(bits: int) -> np.ndarray:
    i = np.arange(8, dtype=np.uint32)
    return i // 2 * 8 + i % 2 * 3 if bits == 3 else i * bits


def words_of(fragments: np.ndarray, bits: int, turn: int) -> np.ndarray:
    """From [..., lane, fragment]."""
    words: np.ndarray = fragments.astype(np.uint32)
    if bits == 2:
        words = words[..., ::2] | words[..., 1::2] << 16
    elif bits == 3:  # every fourth fragment hides in the spare bits of the three before it
        whole = words.shape[-1] // 4 * 4
        for i in range(3):
            words[..., i:whole:4] |= words[..., 3::4] << 6 - 2 * i & 0xC0C0C0C0
        words = np.delete(words, np.s_[3::4], axis=-1)
    *groups, _, count = words.shape
    turns = words.reshape(*groups, LANES, count // turn, turn)
    return turns.swapaxes(-2, -3).reshape(*groups, LANES * count)


def fragments_of(stored: np.ndarray, bits: int, turn: int) -> np.ndarray:
    groups, count = stored.shape[:-1], stored.shape[-1] // LANES
    turns = stored.reshape(*groups, count // turn, LANES, turn)
    words = np.ascontiguousarray(turns.swapaxes(-2, -3)).reshape(*groups, LANES, count)
    if bits != 3:
        return words.view(np.uint16) if bits == 2 else words
    whole = count // 3 * 3
    hidden = sum((words[..., i:whole:3] & 0xC0C0C0C0) >> 6 - 2 * i for i in range(3))
    return np.insert(words & 0x3F3F3F3F, np.arange(3, whole + 1, 3), hidden, axis=-1)


def pack(codes: np.ndarray, bits: int, is_keys: bool) -> np.ndarray:
    """From [..., 32, width]."""
    *groups, _, width = codes.shape
    ordered = codes.reshape(*groups, -1)[..., _lane_order(width, is_keys)]
    fragments = np.bitwise_or.reduce(ordered << _places(bits), axis=-1)
    return words_of(fragments, bits, turn_of(bits, width))


def unpack(stored: np.ndarray, bits: int, width: int, is_keys: bool) -> np.ndarray:
    fragments = fragments_of(stored, bits, turn_of(bits, width))
    codes = (fragments[..., None] >> _places(bits)).astype(np.uint8) & (1 << bits) - 1
    places = np.argsort(_lane_order(width, is_keys), axis=None).reshape(GROUP_TOKENS, width)
    return codes.reshape(*stored.shape[:-1], GROUP_TOKENS * width).take(places, axis=-1)
