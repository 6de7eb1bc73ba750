"""Finds the rearrangement, if there is one, that turns one array into another."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import reference
from ..reference.floats import U8
from .tally import bits_of, is_float, pieces

# Fewer differences than these can vanish under a rearrangement by luck.
_LEAST_IF_ALL_MENDED = 8
_LEAST_IF_MOST_MENDED = 32


class Rearranged(NamedTuple):
    cause: str
    evidence: str
    actual: np.ndarray
    expected: np.ndarray


def undone(part: str, actual: np.ndarray, expected: np.ndarray) -> Rearranged | None:
    """The arrays in one layout, if that removes at least three quarters of the differences."""
    before = _unequal(actual, expected, actual.size) if actual.shape == expected.shape else None
    best, least = None, max(actual.size, expected.size)
    for candidate in _candidates(part, actual, expected):
        plain = before if before is not None else _unequal_by_luck(candidate.expected)
        if plain < _LEAST_IF_ALL_MENDED:
            continue
        limit = min(least - 1, plain // 4 if plain >= _LEAST_IF_MOST_MENDED else 0)
        if limit >= 0 and (left := _unequal(candidate.actual, candidate.expected, limit)) <= limit:
            best, least = candidate, left
    if best is None:
        return None
    outcome = "most" if least else "all"
    return best._replace(evidence=f"{best.evidence}; with that undone, {outcome} {part} agree.")


def _unequal(actual: np.ndarray, expected: np.ndarray, limit: int) -> int:
    """Stops counting beyond the limit."""
    count = 0
    for _, _, ours, theirs in pieces(bits_of(actual), bits_of(expected)):
        if (count := count + int(np.count_nonzero(ours != theirs))) > limit:
            break
    return count


def _unequal_by_luck(values: np.ndarray) -> int:
    """How many would differ in an unrelated order."""
    return _unequal(np.flip(values), values, values.size)


def _candidates(part: str, actual: np.ndarray, expected: np.ndarray) -> Iterator[Rearranged]:
    is_packed = actual.dtype == U8
    is_decoded = part == "values" and is_float(actual.dtype) and actual.ndim > 0
    if actual.shape == expected.shape and (is_packed or (is_decoded and actual.shape[-1] % 2 == 0)):
        yield from _with_pairs_swapped(actual, expected)
    if part != "global scales":
        for name, layout, plain in _layouts(part, actual, expected.shape):
            yield Rearranged(name, f"Actual is {layout}", plain, expected)
        for name, layout, plain in _layouts(part, expected, actual.shape):
            yield Rearranged(name, f"Expected is {layout}", actual, plain)


def _with_pairs_swapped(actual: np.ndarray, expected: np.ndarray) -> Iterator[Rearranged]:
    """Copies the whole array only if swapping helps where the differences begin."""
    for _, _, ours, theirs in pieces(actual, expected):
        if before := _unequal(ours, theirs, ours.size):
            if _unequal(_swapped(ours), theirs, before) > before / 2:
                return
            break
    swapped = np.empty(actual.shape, actual.dtype)
    for _, _, source, target in pieces(actual, swapped):
        target[...] = _swapped(source)
    evidence = "Even and odd columns have changed places, as when the high nibble comes first"
    yield Rearranged("swapped nibbles", evidence, swapped, expected)


def _swapped(matrix: np.ndarray) -> np.ndarray:
    if matrix.dtype == U8:
        return matrix * np.uint8(16) | matrix >> 4
    return np.stack([matrix[:, 1::2], matrix[:, 0::2]], -1).reshape(matrix.shape)


def _layouts(
    part: str, stored: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each way to read `stored` as a row-major array of this shape."""
    if len(shape) < 2 or not stored.size:
        return
    *batch, rows, columns = shape
    if stored.size == math.prod(shape) and min(rows, columns) > 1:
        plain = stored.reshape(*batch, columns, rows).swapaxes(-1, -2)
        yield f"transposed {part}", "stored with the last two axes swapped", plain
    if stored.itemsize == 1 and part != "codes":
        layout = "in the tiles of 128 rows by 4 blocks that CUTLASS and cuBLAS read"
        # Leading axes are either a batch of matrices or more rows of one.
        for lead, height in dict.fromkeys([(tuple(batch), rows), ((), math.prod(shape[:-1]))]):
            size = reference.nvfp4.swizzled_size(height, columns)
            if stored.size == math.prod(lead) * size:
                flat = stored.view(U8).reshape(*lead, size)
                plain = reference.nvfp4.unswizzle_scales(flat, (height, columns))
                yield "swizzled scales", layout, plain.reshape(shape).view(stored.dtype)
