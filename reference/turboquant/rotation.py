"""The random rotation: signs, then Hadamard transforms. None of these functions normalises."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import DTypeLike

from ..floats import F32, fma
from ..seeds import GOLDEN, WORD, splitmix64
from ..sums import tensor_core_dot
from .layout import GROUP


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
def hartley(groups: int) -> np.ndarray:
    """Entry (i, j) of Hartley's matrix is element i * j % groups of this."""
    angles = 2 * np.pi * np.arange(groups) / groups
    return (np.round(np.cos(angles) + np.sin(angles), 12) + 0).astype(F32)


def _mix_groups(x: np.ndarray) -> np.ndarray:
    """Along the last axis but one."""
    groups = x.shape[-2]
    if groups.bit_count() == 1:
        return hadamard(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    mixed = np.zeros_like(x)
    for source in range(groups):
        column = hartley(groups)[np.arange(groups) * source % groups, None]
        mixed = fma(column, x[..., source, None, :], mixed)
    return mixed


@cache
def step_order(width: int, *, in_quarters: bool = False) -> np.ndarray:
    """The dimensions in the order of the tensor core's steps; see kernels/turboquant/rows.cuh."""
    run = width // 4 if in_quarters else 4 if width // GROUP % 2 else 8
    group, k = np.divmod(np.arange(width), GROUP)
    own = 4 * group + k // 8 * 2 + k % 2
    return own // run * 4 * run + k % 8 // 2 * run + own % run


def rotate(x: np.ndarray, flips: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Of values that `dtype` holds. x, its signs and the result are all in a step order."""
    within = tensor_core_dot(
        (x * flips).reshape(-1, GROUP), hadamard(np.eye(GROUP, dtype=F32)), dtype=dtype
    )
    return _mix_groups(within.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)).reshape(x.shape)


def transform_levels(x: np.ndarray) -> np.ndarray:
    """`rotate` without signs, for small integers, whose sums are exact in any order."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
    return _mix_groups(hadamard(groups)).reshape(x.shape)


def transform(x: np.ndarray) -> np.ndarray:
    """The rotation without its signs, in float32. It is its own transpose."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
    return hadamard(_mix_groups(groups)).reshape(x.shape)
