"""Names why two arrays of one shape differ. A cause is named only if luck cannot explain it."""

from math import lgamma, log

import numpy as np
from ml_dtypes import finfo

from .tally import Tally, bits_of, has_subnormals, is_float, pieces, tally

Causes = dict[str, str]

_MOST_LUCK = 1e-6
_LEAST_FOR_A_ROUNDING = 21  # so many coins fall the same way by no more luck than that
_LEAST_FOR_A_PATTERN = 10
_LEAST_UNWRITTEN = 4
_LEAST_TILE = 16


def causes_of(part: str, actual: np.ndarray, expected: np.ndarray, found: Tally) -> Causes:
    causes: Causes = {}
    if found.count and (unwritten := _unwritten(part, actual, expected)):
        causes, written = unwritten
        actual, expected = actual[written], expected[written]
        found = tally(part, actual, expected)
    if not found.count:
        return causes
    return causes | (
        _value_by_value(part, actual, expected, found)
        or _constant_factor(part, actual, expected)
        or _tail_tile(part, actual, found)
    )


def _unwritten(
    part: str, actual: np.ndarray, expected: np.ndarray
) -> tuple[Causes, tuple[slice, ...]] | None:
    """The cause, and what was written, if actual ends in what fresh or poisoned memory holds."""
    if not actual.ndim or part == "global scales":
        return None
    bits, last = bits_of(actual), (-1,) * actual.ndim
    with np.errstate(invalid="ignore"):
        is_nan = is_float(actual.dtype) and bool(np.isnan(actual[last]))
    if not (is_nan or len(set(bits[last].tobytes())) == 1):
        return None
    filling = "NaN" if is_nan else f"the byte {bits[last].tobytes()[0]:#04x}"
    stops, places = list(actual.shape), []
    for axis in range(actual.ndim):
        written = tuple(map(slice, stops))
        if (start := _start_of_filling(bits[written], axis, bits[last])) == stops[axis]:
            continue
        tail = (*written[:axis], slice(start, None), *written[axis + 1 :])
        found = tally(part, actual[tail], expected[tail])
        wrong = found.count - sum(found.kinds[kind] for kind in ("signed zero", "actual flushed"))
        if wrong < max(_LEAST_UNWRITTEN, actual[tail].size / 2) or _is_filled(expected[tail]):
            continue
        before = (*written[:axis], slice(start))
        if not is_nan and _may_be_luck(
            bits[last], bits[tail].size, bits[before], bits_of(expected)
        ):
            continue
        if start == 0:
            return {"unwritten output": f"All {part} hold {filling}."}, (slice(0),)
        stops[axis] = start
        start *= 2 if part == "codes" and axis == actual.ndim - 1 else 1
        places.append(f"from index {start} of axis {axis}")
    if not places:
        return None
    evidence = f"All {part} {' and '.join(places)} hold {filling}."
    return {"unwritten tail tile": evidence}, tuple(map(slice, stops))


def _may_be_luck(value: np.generic, run: int, *samples: np.ndarray) -> bool:
    """A value may occur anyway, as zero does after a ReLU. By Laplace's rule of succession."""
    parts = (part for sample in samples for _, _, part, _ in pieces(sample, sample))
    hits = 1 + sum(int(np.count_nonzero(part == value)) for part in parts)
    tries = 2 + sum(sample.size for sample in samples)
    return lgamma(hits + run) - lgamma(hits) - lgamma(tries + run) + lgamma(tries) > log(_MOST_LUCK)


def _is_filled(values: np.ndarray) -> bool:
    return bool(bits_of(values).min() == bits_of(values).max())


def _start_of_filling(bits: np.ndarray, axis: int, filling: np.generic) -> int:
    """Gallops from the end, so that the time follows the tail's size."""
    along = np.moveaxis(bits, axis, 0)
    start, step = len(along), 1
    while start and step:
        piece = along[max(0, start - step) : start]
        if piece.min() == filling == piece.max():
            start, step = start - len(piece), step * 2
        else:
            step //= 2
    return start


def _value_by_value(part: str, actual: np.ndarray, expected: np.ndarray, found: Tally) -> Causes:
    """Causes that show in each value alone, named only if together they explain every one."""
    causes, kinds = {}, found.kinds
    left = found.count - kinds["signed zero"]
    if kinds["signed zero"]:
        causes["signed zeros"] = (
            f"Zero has the other sign in {kinds['signed zero']:,} of the {part}."
        )
    for side, values in (("actual", actual), ("expected", expected)):
        if 0 < left == kinds[f"{side} flushed"] and not has_subnormals(values):
            evidence = f"{left:,} subnormal {part} are zero in {side}, which has no subnormals."
            return causes | {"flushed subnormals": evidence}
    if left == kinds["neighbour"] >= _LEAST_FOR_A_ROUNDING and (rounding := _rounding(part, found)):
        return causes | rounding
    return {} if left else causes


def _rounding(part: str, found: Tally) -> Causes:
    """For differences that are all between neighbouring numbers."""
    count, down, even = (found.kinds[k] for k in ("neighbour", "nearer zero", "expected even"))
    if even in (0, count):
        to_even, other = ("expected", "actual") if even else ("actual", "expected")
        inward = down if even else count - down
        way = {0: "away from zero", count: "toward zero"}.get(
            inward, "both ways, as when a division is made by a rounded reciprocal"
        )
        return {
            "another tie rule": f"{count:,} {part} are one step off, and {to_even} always has "
            f"the even one: it rounds ties to even, and {other} rounds them {way}."
        }
    assert found.difference is not None
    if down in (0, count) and count > found.difference.total / 4:  # half of all inexact values
        side = "actual" if down else "expected"
        return {
            "truncation": f"{count:,} {part} are one step nearer zero in {side}, none further. "
            "A scale that is off by less than a step, as when rounded to 16 bits, does the same."
        }
    return {}


@np.errstate(all="ignore")
def _constant_factor(part: str, actual: np.ndarray, expected: np.ndarray) -> Causes:
    if part != "values" or not is_float(actual.dtype) or actual.itemsize < 2:
        return {}
    limits, factor, witnesses = finfo(actual.dtype), None, 0
    eps, least = float(limits.eps), float(limits.smallest_subnormal)
    for _, _, ours, theirs in pieces(actual, expected):
        ours, theirs = ours.astype(float), theirs.astype(float)
        if factor is None and theirs.any():
            at = np.abs(theirs).argmax()
            factor = float(ours.flat[at] / theirs.flat[at])
            if not factor or not abs(factor - 1) > 16 * eps:
                return {}
        scaled = theirs * (factor or 1)
        if not (np.abs(ours - scaled) <= 4 * eps * np.abs(scaled) + least).all():
            return {}
        if witnesses < _LEAST_FOR_A_PATTERN:
            witnesses = max(witnesses, len(np.unique(ours)))
    if witnesses < _LEAST_FOR_A_PATTERN:
        return {}
    return {
        "a constant factor": f"Actual is {factor:.5g} times expected, as when a global scale is "
        "dropped, inverted or applied twice."
    }


def _tail_tile(part: str, actual: np.ndarray, found: Tally) -> Causes:
    """A last, partial tile that holds leftovers rather than one value."""
    assert found.difference is not None
    box, total = found.difference.box, found.difference.total
    sizes = list(actual.shape)
    if part == "codes":
        sizes[-1] *= 2
    for axis, ((start, stop), size) in enumerate(zip(box, sizes, strict=True)):
        tile, inside = start & -start, total // size * (size - start)
        is_partial_tile = stop == size and tile >= _LEAST_TILE and size - start < tile
        wrong = found.count - found.kinds["neighbour"]
        if is_partial_tile and wrong >= max(_LEAST_FOR_A_PATTERN, inside * 2 / 3):
            return {
                "wrong tail tile": f"Only the {part} from index {start} of axis {axis} differ, "
                "and most of those do: the last, partial tile is unwritten or miscomputed."
            }
    return {}
