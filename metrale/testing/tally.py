"""Counts the differences between two arrays by kind, in one pass over their bits."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..reference.floats import BF16, E2M1_VALUES, E4M3, E4M3_LEAST_NORMAL, E4M3_NAN, F16, F32
from ..reference.slabs import slabs
from .report import Difference

_AT_ONCE = 1 << 17  # keeps the temporaries in the processor's cache


class Format(NamedTuple):
    """A sign and a magnitude, where neighbouring numbers have neighbouring magnitudes."""

    sign: int
    least_normal: int
    least_nan: int
    unit: str


def _ieee(dtype: np.dtype) -> Format:
    sign, least_normal = 1 << 8 * dtype.itemsize - 1, 1 << ml_dtypes.finfo(dtype).nmant
    return Format(sign, least_normal, sign - least_normal + 1, "ulps")


_FORMATS = {
    E4M3: Format(0x80, E4M3_LEAST_NORMAL, E4M3_NAN, "codes"),
    **{t: _ieee(t) for t in (BF16, F16, F32, np.dtype(float), np.dtype(ml_dtypes.float8_e5m2))},
}
_CODES = Format(8, 0, 8, "codes")  # no hardware treats 0.5 as a subnormal


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FORMATS


def bits_of(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


@dataclass
class Tally:
    """`kinds` counts "differing", and for floats and codes, the keys that `_sort` gives."""

    kinds: Counter[str] = field(default_factory=Counter)
    difference: Difference | None = None

    @property
    def count(self) -> int:
        return self.kinds["differing"]


def pieces(
    actual: np.ndarray, expected: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Small matrices from two arrays of one shape, in order, each after its row and column."""
    columns = actual.shape[-1] if actual.ndim else 1
    if actual.size:
        actual, expected = actual.reshape(-1, columns), expected.reshape(-1, columns)
        for rows in slabs(len(actual), columns, _AT_ONCE):
            for some in slabs(columns, most=_AT_ONCE):
                yield rows.start, some.start, actual[rows, some], expected[rows, some]


def tally(part: str, actual: np.ndarray, expected: np.ndarray) -> Tally:
    """For arrays of one shape and dtype. The part "codes" holds two values in each byte."""
    if not actual.size:  # its other axes may be of any length
        return Tally()
    per_item = 2 if part == "codes" else 1
    form = _CODES if part == "codes" else _FORMATS.get(actual.dtype)
    *leading, columns = actual.shape or (1,)
    in_row, in_column = np.zeros(math.prod(leading), bool), np.zeros(columns * per_item, bool)
    found, largest, first = Tally(), 0, None
    as_integers = np.asarray if actual.dtype.kind == "i" else bits_of
    for top, left, ours, theirs in pieces(as_integers(actual), as_integers(expected)):
        if np.array_equal(ours, theirs):
            continue
        if per_item == 2:
            ours, theirs, left = _nibbles(ours), _nibbles(theirs), 2 * left
        if form is None:
            kinds, distances = {"differing": ours != theirs}, bits_of(_apart(ours, theirs))
        else:
            kinds, distances = _sort(ours, theirs, form)
        found.kinds.update({kind: int(np.count_nonzero(mask)) for kind, mask in kinds.items()})
        differing, largest = kinds["differing"], max(largest, int(distances.max()))
        in_row[top : top + len(ours)] |= differing.any(axis=1)
        in_column[left : left + ours.shape[1]] |= differing.any(axis=0)
        if first is None and found.count:
            row, column = divmod(int(differing.argmax()), ours.shape[1])
            first = *map(int, np.unravel_index(top + row, leading)), left + column
    if first is not None:
        box = (*_spans(in_row.reshape(leading)), *_spans(in_column))
        shown = (_shown(part, np.atleast_1d(side), first) for side in (actual, expected))
        found.difference = Difference(
            part,
            found.count,
            actual.size * per_item,
            first[: actual.ndim],
            actual=next(shown),
            expected=next(shown),
            largest=largest,
            unit=form.unit if form else "",
            nans=found.kinds["nan"],
            box=box[: actual.ndim],
        )
    return found


def _nibbles(codes: np.ndarray) -> np.ndarray:
    wide = codes.astype("<u2", order="C")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _apart(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.maximum(ours, theirs) - np.minimum(ours, theirs)


def _sort(
    ours: np.ndarray, theirs: np.ndarray, form: Format
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A mask for each kind of difference, and the distances between numbers."""
    our_size, their_size = ours & form.sign - 1, theirs & form.sign - 1
    our_nan, their_nan = our_size >= form.least_nan, their_size >= form.least_nan
    differing = (ours != theirs) & ~(our_nan & their_nan)
    opposite = ours ^ theirs >= form.sign
    distances = _apart(our_size, their_size) + 2 * np.minimum(our_size, their_size) * opposite
    distances *= ~(our_nan | their_nan)
    our_zero, their_zero = our_size == 0, their_size == 0
    flushed = {
        "actual flushed": our_zero & ~their_zero & (their_size < form.least_normal),
        "expected flushed": their_zero & ~our_zero & (our_size < form.least_normal),
    }
    neighbours = distances == 1
    return {
        "differing": differing,
        "nan": our_nan ^ their_nan,
        "signed zero": differing & our_zero & their_zero,
        **flushed,
        "neighbour": neighbours,
        "nearer zero": neighbours & (our_size < their_size),
        "expected even": neighbours & (their_size & 1 == 0),
    }, distances


def _spans(marks: np.ndarray) -> Iterator[tuple[int, int]]:
    for axis in range(marks.ndim):
        along = np.ravel(marks.any(axis=tuple(set(range(marks.ndim)) - {axis})))
        yield int(along.argmax()), len(along) - int(along[::-1].argmax())


def _shown(part: str, values: np.ndarray, index: tuple[int, ...]) -> str:
    if part == "codes":
        code = int(values[*index[:-1], index[-1] // 2]) >> index[-1] % 2 * 4 & 15
        return f"{E2M1_VALUES[code]:g} ({code:#x})"
    if not is_float(values.dtype):
        return str(values[index])
    number = values[index] if values.itemsize > 2 else np.float32(values[index])
    return f"{number!s} ({int(bits_of(values)[index]):#0{2 + 2 * values.itemsize}x})"


def has_subnormals(values: np.ndarray) -> bool:
    form = _FORMATS[values.dtype]
    sizes = (bits_of(piece) & form.sign - 1 for _, _, piece, _ in pieces(values, values))
    return any(((size > 0) & (size < form.least_normal)).any() for size in sizes)
