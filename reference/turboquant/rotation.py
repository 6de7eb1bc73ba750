"""The random rotation: signs, then Hadamard transforms. None of these functions normalises."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import DTypeLike

from ..floats import BF16, F32, fma
from ..gpu import Gpu
from ..kv.formats import SLICE, Format
from ..seeds import GOLDEN, WORD, splitmix64
from ..sums import tensor_core_dot


def _xoshiro256(seed: int) -> Iterator[int]:
    def turned(word: int, bits: int) -> int:
        return (word << bits | word >> 64 - bits) & WORD

    a, b, c, d = islice(splitmix64(seed), 4)
    while True:
        yield turned(b * 5 & WORD, 7) * 9 & WORD
        a, b, c, d = a ^ b ^ d, a ^ b ^ c, (a ^ c ^ b << 17) & WORD, turned(b ^ d, 45)


@lru_cache(maxsize=1024)
def signs(head_dim: int, *, seed: int = 0, layer: int = 0) -> np.ndarray:
    """[2, head_dim] of plus or minus one: for the rotation, and for QJL's second one."""
    seeds = seed ^ layer, ((seed ^ layer) * GOLDEN + 1) & WORD
    found = np.array(
        [[d % 2 * 2 - 1 for d in islice(_xoshiro256(s), head_dim)] for s in seeds], F32
    )
    found.flags.writeable = False
    return found


@np.errstate(over="ignore", invalid="ignore")
def hadamard(x: np.ndarray) -> np.ndarray:
    """Along the last axis, with strides 1, 2, 4 and so on."""
    shape = x.shape
    for _ in range(shape[-1].bit_length() - 1):  # each pass also turns the index's bits by one
        even, odd = x[..., ::2], x[..., 1::2]
        x = np.concatenate([even + odd, even - odd], axis=-1)
    return x


@cache
def hartley(slices: int) -> np.ndarray:
    """Entry (i, j) of Hartley's matrix is element i * j % slices of this."""
    angles = 2 * np.pi * np.arange(slices) / slices
    return (np.round(np.cos(angles) + np.sin(angles), 12) + 0).astype(F32)


def _mix_slices(x: np.ndarray) -> np.ndarray:
    """Along the last axis but one."""
    slices = x.shape[-2]
    if slices.bit_count() == 1:
        return hadamard(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    mixed = np.zeros_like(x)
    for source in range(slices):
        column = hartley(slices)[np.arange(slices) * source % slices, None]
        mixed = fma(column, x[..., source, None, :], mixed)
    return mixed


def rotate(x: np.ndarray, factors: np.ndarray, dtype: DTypeLike, gpu: Gpu) -> np.ndarray:
    """Of rows [heads, tokens, width] that `dtype` holds, with factors [heads, width] for signs.

    They and the result are all in a slice order.
    """
    slices = x.reshape(*x.shape[:-1], -1, SLICE).swapaxes(1, 2)
    matrices = hadamard(np.eye(SLICE, dtype=F32)) * factors.reshape(len(factors), -1, 1, SLICE)
    within = tensor_core_dot(slices, matrices, dtype=dtype, gpu=gpu)
    return _mix_slices(within.swapaxes(1, 2)).reshape(x.shape)


def transform_levels(x: np.ndarray) -> np.ndarray:
    """`rotate` without signs, for small integers, whose sums are exact in any order."""
    slices = x.reshape(*x.shape[:-1], x.shape[-1] // SLICE, SLICE)
    return _mix_slices(hadamard(slices)).reshape(x.shape)


def transform(x: np.ndarray) -> np.ndarray:
    """The rotation without its signs, in float32. It is its own transpose."""
    slices = x.reshape(*x.shape[:-1], x.shape[-1] // SLICE, SLICE)
    return hadamard(_mix_slices(slices)).reshape(x.shape)


def rotated_queries(q: np.ndarray, flips: np.ndarray, factor: np.float32) -> np.ndarray:
    return (transform(q.astype(F32) * flips) * factor).astype(BF16)


class Rotated(Format):
    """What TurboQuant's KV formats share."""

    tile_stages, query_copies, table_bytes = 1, 2, 256 * 128
    magnitudes: tuple[int, ...]
    """The positive levels, as integers that BF16 holds."""

    def __init__(self, head_dim: int, width: int, seed: int, layer: int) -> None:
        negated = signs(256, seed=seed, layer=layer) < 0
        self.head_dim, self.columns, self.width = head_dim, head_dim, width
        self.flips = signs(width, seed=seed, layer=layer)
        self.sign_bits = np.packbits(negated, bitorder="little").tobytes()

    def constants(self) -> dict[str, object]:
        return {
            "HARTLEY": tuple(hartley(self.width // SLICE)),
            "MAGNITUDES": f"{int.from_bytes(self.magnitudes, 'little')}ull",
        }
