"""Checks a card's tensor cores against the twins' rule, for `metrale doctor`."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

from .. import runtime
from ..common import arrays
from ..common.arrays import HALVES
from ..reference import Gpu, tensor_core_dot
from ..reference.floats import F32, round_to
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import Pointer, Struct

KINDS = ("wide exponents", "cancellation", "subnormals", "special values")
_TILES = 16  # of each type and kind
_ROWS, _COLUMNS, _DEPTH = 16, 8, 16


class MmaParams(Struct):
    a: Pointer
    b: Pointer
    c: Pointer
    d: Pointer


MMA = Kernel("testing/mma.cu", "testing::mma_tiles", MmaParams)


class Operands(NamedTuple):
    """Of d = a @ b.T + c. Each is [kind, tile, ...]."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray


def seeded_operands() -> list[Operands]:
    """In BF16, and in FP16."""
    random = np.random.default_rng(0)
    by_type = ([_drawn(kind, dtype, random) for kind in KINDS] for dtype in HALVES)
    return [Operands(*map(np.stack, zip(*kinds, strict=True))) for kinds in by_type]


def _drawn(kind: str, dtype: np.dtype, random: np.random.Generator) -> Operands:
    def spread(rows: int, columns: int, lowest: int, highest: int) -> np.ndarray:
        shape = _TILES, rows, columns
        return np.ldexp(random.standard_normal(shape), random.integers(lowest, highest, shape))

    a, b = spread(_ROWS, _DEPTH, -6, 6), spread(_COLUMNS, _DEPTH, -6, 6)
    c, limits = spread(_ROWS, _COLUMNS, -12, 12), finfo(dtype)
    if kind == "cancellation":  # of two large products, within a half of k or across the halves
        for tile in range(_TILES):
            pair = random.choice(_DEPTH, 2, replace=False)
            a[tile][:, pair], b[tile][:, pair] = (2.0**10, -(2.0**10)), 2.0**6
    elif kind == "subnormals":
        least = float(limits.smallest_normal)
        a, b, c = a * least / 16, b / 4096, c * least / 2**20
        c[::2] = 0  # lets `top` fall below float32's exponents
    elif kind == "special values":
        for values, largest in (a, limits.max), (b, limits.max), (c, finfo(F32).max):
            specials = [np.nan, np.inf, -np.inf, 0.0, -0.0, float(largest), -float(largest)]
            is_special = random.random(values.shape) < 0.02
            values[is_special] = random.choice(specials, is_special.sum())
        a[0], b[0], c[0] = -0.0, 1, -0.0
    return Operands(a.astype(dtype), b.astype(dtype), c.astype(F32))


def variant(gpu: Gpu) -> Variant[MmaParams]:
    return MMA.variant(gpu, BF16_TILES=len(KINDS) * _TILES)


def card_sums(operands: list[Operands], device: int) -> np.ndarray:
    """[type, kind, tile, 16, 8], on the host."""
    a, b, c = (
        arrays.moved(np.stack([each.view(np.uint32) for each in part]), device)
        for part in zip(*operands, strict=True)
    )
    d = runtime.empty(c.shape, F32, device)
    launch = Launch(variant(runtime.real_gpu(device)), device, d.size // (_ROWS * _COLUMNS), 32)
    launch(MmaParams(*map(arrays.address, (a, b, c, d))))
    return arrays.moved(d, None)


def twin_sums(operands: list[Operands], gpu: Gpu) -> np.ndarray:
    return np.stack([tensor_core_dot(*each, gpu=gpu) for each in operands])


def differences(sums: np.ndarray, operands: list[Operands], gpu: Gpu) -> dict[str, int]:
    """How many sums are not the twin's, NaN payloads aside, for each kind that has any."""
    actual, expected = (round_to(x, F32).view(np.uint32) for x in (sums, twin_sums(operands, gpu)))
    counts = np.count_nonzero(actual != expected, axis=(0, 2, 3, 4))
    return {kind: int(count) for kind, count in zip(KINDS, counts, strict=True) if count}
