"""Large arrays are worked through a few rows at a time, so that the temporaries stay small."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

VALUES = 1 << 16
"""A slab of this size keeps its temporaries in the processor's cache."""


def slabs(count: int, width: int = 1, most: int | None = None) -> Iterator[slice]:
    """Cuts so many rows of `width` values into runs of at most `most` values, or of one row."""
    size = max(1, (most or VALUES) // max(1, width))
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def in_slabs(
    function: Callable[..., Any], rows: tuple[int, ...], width: int, *arrays: np.ndarray
) -> Any:
    """function(*arrays), if it treats each row by itself and works on `width` values for each.

    The arrays, and the array or tuple of arrays that it returns, have the leading axes `rows`.
    """
    count = math.prod(rows)
    if count * width <= VALUES:
        return function(*arrays)
    # glibc keeps twice the largest block that was ever freed, and hands the rest back. Without
    # this one, each slab's temporaries would be faulted in anew, at five times the cost.
    np.empty(128 * VALUES, np.uint8)
    flat = [array.reshape(count, *array.shape[len(rows) :]) for array in arrays]
    wholes: list[np.ndarray] = []
    for slab in slabs(count, width):
        result = function(*(array[slab] for array in flat))
        parts = result if isinstance(result, tuple) else (result,)
        wholes = wholes or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[slab] = part
    shaped = tuple(whole.reshape(*rows, *whole.shape[1:]) for whole in wholes)
    return shaped if isinstance(result, tuple) else shaped[0]
