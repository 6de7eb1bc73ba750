"""Holds a result to a bound around its float64 value."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ml_dtypes import finfo

from ..common import arrays
from ..reference.floats import BF16, F16
from .operands import host_floats
from .report import Readable, box_text
from .tally import pieces, tally

NEAR_OVERFLOW = 2.0**80  # as an error; a kernel's sums are larger still before a global scale


@dataclass(frozen=True, repr=False)
class BoundReport(Readable):
    within: bool
    outside: int
    total: int
    worst: float
    """The largest share of its allowance that an element needs. Above 1 fails."""
    worst_at: tuple[int, ...]
    actual: float
    exact: float
    allowed: float
    """The three at `worst_at`."""
    box: tuple[tuple[int, int], ...]
    """For each axis, the start and stop between which all the failures lie."""
    looseness: float
    """The mean allowance over the mean magnitude. A bug much smaller than this can pass."""
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.within

    def __str__(self) -> str:
        text = f"all {self.total:,} values are within the bound"
        if not self.within:
            text = f"{self.outside:,} of {self.total:,} values are outside the bound"
            text += f", all within {box_text(self.box)}"
        if self.worst:
            text += (
                f"\n  worst at {list(self.worst_at)}: {self.actual:.6g} against {self.exact:.6g} "
                f"+- {self.allowed:.2g}, which needs {self.worst:.2g} times its allowance"
            )
        looseness = f"the allowance is {self.looseness:.2g} of a typical value"
        return "\n  ".join([text, looseness, *self.notes])


@dataclass(frozen=True, eq=False)
class Bound:
    exact: np.ndarray
    """The result in float64."""
    error: np.ndarray
    """How far each element can be from it, before it is rounded to the result's dtype."""

    @np.errstate(all="ignore")
    def check(self, actual: Any) -> BoundReport:
        """An element passes if some number within the error rounds to it.

        An infinity in the float64 result needs the same one, and a NaN anything but a number.
        """
        name = "testing.Bound.check: actual"
        actual = host_floats(name, actual)
        arrays.require_shape(name, actual.shape, self.exact.shape)
        if not actual.size:
            return BoundReport(True, 0, 0, 0.0, (), 0.0, 0.0, 0.0, (), 0.0)
        shares = np.empty(actual.shape)
        for (*_, ours, exact), (*_, error, share) in zip(
            pieces(actual, self.exact), pieces(self.error, shares), strict=True
        ):
            share[...] = _shares(ours, exact, error)
        outside = shares > 1
        failures = tally("values", outside, np.zeros_like(outside)).difference
        at = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
        is_finite = np.isfinite(self.exact)
        allowance, size = (np.abs(x).sum(where=is_finite) for x in (self.error, self.exact))
        return BoundReport(
            within=failures is None,
            outside=failures.count if failures else 0,
            total=actual.size,
            worst=float(shares[at]),
            worst_at=at,
            actual=float(actual[at]),
            exact=float(self.exact[at]),
            allowed=float(self.error[at]),
            box=failures.box if failures else (),
            looseness=float(allowance / size) if allowance else 0.0,
            notes=self._notes(actual, outside),
        )

    def _notes(self, actual: np.ndarray, outside: np.ndarray) -> list[str]:
        notes = []
        if nans := np.count_nonzero(np.isnan(self.exact)):
            notes.append(f"{nans:,} are NaN in float64 too, and so test nothing else")
        if (self.error[outside & ~np.isfinite(actual)] > NEAR_OVERFLOW).any():
            notes.append("the terms are so large that a correct kernel may overflow float32")
        for dtype in (BF16, F16) if outside.any() and actual.itemsize > 2 else ():
            narrow = actual.astype(dtype)
            if np.array_equal(narrow, actual, equal_nan=True) and self.check(narrow).within:
                notes.append(f"actual passes as {dtype}; if it was widened, give it as it was made")
        return notes


def assert_within(actual: Any, bound: Bound) -> None:
    """Raise AssertionError, with the report as its message, unless `bound.check` passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    if not isinstance(bound, Bound):
        raise TypeError(
            f"testing.assert_within: bound is a {arrays.type_name(bound)}; it must be a Bound, as "
            "gemm_bound, experts_bound and attention_bound give"
        )
    if not (report := bound.check(actual)).within:
        raise AssertionError(str(report))


def _shares(actual: np.ndarray, exact: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The distance from exact to the nearest number that rounds to actual, over the error."""
    toward = np.where(exact > actual.astype(float), 1.0, -1.0)
    neighbour = np.nextafter(actual, (toward * np.inf).astype(actual.dtype))
    overflow = np.exp2(float(finfo(actual.dtype).maxexp))  # where infinity stands for rounding
    edge = sum(each.astype(float).clip(-overflow, overflow) for each in (actual, neighbour)) / 2
    gap = (exact - edge) * toward
    shares = np.where(gap <= 0, 0, np.nan_to_num(gap / error, nan=np.inf, posinf=np.inf))
    is_alike = np.where(np.isnan(exact), ~np.isfinite(actual), actual == exact)
    return np.where(np.isfinite(exact), shares, np.where(is_alike, 0, np.inf))
