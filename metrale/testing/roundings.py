"""What roundings and float32 sums can lose. docs/testing.md has the derivations."""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import finfo
from numpy.typing import DTypeLike

from ..common import arrays
from ..common.arrays import FLOATS
from ..reference.floats import F32
from ..reference.gpu import round_up

STEP = 16  # the products of one tensor-core instruction
UNIT = 2.0**-24  # the relative error of one rounding to float32
TERM_UNIT = 9 / 8 * UNIT  # of a sum's term: Ampere's tensor cores can lose 9 units on 8 products
SPARE = 8 * UNIT  # for decoding, scaling, dividing and the like
EXP_ERROR = 2.0**-21  # of a fast float32 exponential
LEAST_NORMAL = float(finfo(F32).smallest_normal)
ROWS_AT_ONCE = 256
_MOST_ROUNDINGS = 1 << 16


class Rounding(NamedTuple):
    """The most that some roundings change a value v is relative * |v| + absolute."""

    relative: float
    absolute: float

    @classmethod
    def of(cls, name: str, count: int, dtype: np.dtype) -> "Rounding":
        count, limits = arrays.integer(name, count, 0, _MOST_ROUNDINGS), finfo(dtype)
        relative = float(compounded(count, float(limits.eps) / 2))
        return cls(relative, count * float(limits.smallest_subnormal) / 2 * (1 + relative))

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        return self.relative * sizes + self.absolute


def compounded(count: float, unit: Any) -> Any:
    return np.expm1(count * np.log1p(unit))


def term_units(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each sum of left @ right.T: UNIT, or up to TERM_UNIT if most products have one sign.

    Truncations of opposite signs offset each other. So in either direction, a step of Ampere's
    loses at most a unit for each of its 8 products that has that sign, and two more.
    """
    majority = (1 + np.abs(np.sign(left) @ np.sign(right).T) / max(left.shape[-1], 1)) / 2
    return ((majority + 2 / 8) * UNIT).clip(UNIT, TERM_UNIT)


def aligned_sizes(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A tensor core aligns a subnormal as if it were the least normal number."""
    return np.maximum(np.abs(values), float(finfo(dtype).smallest_normal) * (values != 0))


def summing_error(terms: int, exact: np.ndarray, sizes: np.ndarray, unit: Any) -> np.ndarray:
    """`sizes` is the sum of the terms' magnitudes. No partial sum exceeds its larger half."""
    largest_partial = (sizes + np.abs(exact)) / 2
    lost = compounded(round_up(terms, STEP), unit) * largest_partial
    return lost + SPARE * sizes + terms * LEAST_NORMAL * (sizes > 0)


def narrow_type(name: str, chosen: DTypeLike | None, operand: np.dtype) -> np.dtype:
    if chosen is None:
        return operand if operand in FLOATS else F32
    return arrays.checked_dtype(f"{name}: rounded_to", chosen, FLOATS)
