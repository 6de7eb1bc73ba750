"""Finds the rearrangement, if there is one, that turns one array into another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import reference
from ..reference.floats import U8
from .tally import bits_of, pieces

# Fewer differences than these can vanish under a rearrangement by luck.
_LEAST_IF_ALL_MENDED = 4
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
    if actual.shape == expected.shape and actual.ndim:
        if actual.dtype == U8 and part != "scales":
            evidence = "The two codes of each byte are in the other order"
            yield Rearranged("swapped nibbles", evidence, _nibbles_swapped(actual), expected)
        elif part == "values" and actual.shape[-1] % 2 == 0 and actual.dtype.kind not in "iub":
            evidence = "Even and odd columns have changed places, as if decoded high nibble first"
            pairs = actual.reshape(*actual.shape[:-1], actual.shape[-1] // 2, 2)
            swapped = np.stack([pairs[..., 1], pairs[..., 0]], -1).reshape(actual.shape)
            yield Rearranged("swapped nibbles", evidence, swapped, expected)
    if part != "global scales":
        for name, layout, plain in _layouts(part, actual, expected.shape):
            yield Rearranged(name, f"Actual is {layout}", plain, expected)
        for name, layout, plain in _layouts(part, expected, actual.shape):
            yield Rearranged(name, f"Expected is {layout}", actual, plain)


def _nibbles_swapped(codes: np.ndarray) -> np.ndarray:
    swapped = np.empty(codes.shape, U8)
    for _, _, source, target in pieces(codes, swapped):
        target[...] = source * np.uint8(16) | source >> 4
    return swapped


def _layouts(
    part: str, stored: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each way to read `stored` as a row-major array of this shape."""
    if len(shape) < 2 or not stored.size:
        return
    *batch, rows, columns = shape
    if stored.size == np.prod(shape) and min(rows, columns) > 1:
        plain = stored.reshape(*batch, columns, rows).swapaxes(-1, -2)
        yield f"transposed {part}", "stored with the last two axes swapped", plain
    if stored.itemsize == 1 and part != "codes":
        layout = "in the tiles of 128 rows by 4 blocks that CUTLASS and cuBLAS read"
        # Leading axes are either a batch of matrices or more rows of one.
        for lead, height in {(tuple(batch), rows), ((), int(np.prod(shape[:-1])))}:
            size = reference.nvfp4.swizzled_size(height, columns)
            if stored.size == np.prod(lead) * size:
                flat = stored.view(U8).reshape(*lead, size)
                plain = reference.nvfp4.unswizzle_scales(flat, (height, columns))
                yield "swizzled scales", layout, plain.reshape(shape).view(stored.dtype)
