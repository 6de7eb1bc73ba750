"""The error of a large matrix, with only a few of its rows in float64 at a time."""

import math
from collections.abc import Iterator

import numpy as np

from ..reference.slabs import slabs

_VALUES_AT_ONCE = 1 << 21


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    return slabs(shape[0] if all(shape) else 0, math.prod(shape[1:]), _VALUES_AT_ONCE)


class RelativeError:
    """A relative L2 error, gathered piece by piece."""

    def __init__(self) -> None:
        self.count, self.wrong, self.whole = 0, 0.0, 0.0

    @np.errstate(all="ignore")
    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        actual, expected = actual.astype(float).ravel(), expected.astype(float).ravel()
        difference = actual - expected
        if not (is_finite := np.isfinite(expected)).all():  # what both sides have is no error
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            difference[is_same] = expected[~is_finite] = 0
        self.count += 1
        self.wrong += float(difference @ difference)
        self.whole += float(expected @ expected)

    @property
    def relative(self) -> float:
        """Infinite if only zeros were expected, and something else was found."""
        return (self.wrong / self.whole) ** 0.5 if self.whole else self.wrong and math.inf
