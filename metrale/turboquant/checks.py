"""The limits of a cache, and the checks of its arguments."""

import numbers
from typing import Any

import numpy as np

from ..common import arrays
from ..common.arrays import FLOATS, INDEX_TYPES, INT32, Array, Device
from ..reference.floats import F16
from ..reference.turboquant.layout import PLAIN, QJL, Layout

FORMATS = (4, 3, 2, QJL, PLAIN)
MAX_BATCH, MAX_HEADS, MAX_CAPACITY = 1 << 16, 1 << 10, 1 << 28
MAX_ROWS = 1 << 28
"""Of the queries, or the keys, of one call."""


def layout(
    operation: str,
    batch: Any,
    kv_heads: Any,
    head_dim: Any,
    capacity: Any,
    bits: Any,
    seed: Any,
    layer: Any,
) -> Layout:
    if not isinstance(bits, numbers.Integral | str) or bits not in FORMATS:
        raise ValueError(f"{operation}: bits is {bits!r}; it must be one of {FORMATS}")
    return Layout(
        arrays.integer(f"{operation}: batch", batch, 1, MAX_BATCH),
        arrays.integer(f"{operation}: kv_heads", kv_heads, 1, MAX_HEADS),
        arrays.integer(f"{operation}: head_dim", head_dim, 32, 256),
        arrays.integer(f"{operation}: capacity", capacity, 0, MAX_CAPACITY),
        FORMATS[FORMATS.index(bits)],
        arrays.integer(f"{operation}: seed", seed, 0, (1 << 64) - 1),
        arrays.integer(f"{operation}: layer", layer, 0, (1 << 64) - 1),
    )


def tokens(name: str, value: object, held: np.dtype | None, device: Device) -> Array:
    """An array [batch, tokens, heads, head_dim] that a cache of dtype `held` can take."""
    found = arrays.array(name, value, FLOATS)
    arrays.require_device(name, arrays.device_of(found), device)
    if held is not None and held == F16 and found.dtype != F16:
        raise TypeError(f"{name} has dtype {found.dtype}, which a float16 cache cannot hold safely")
    if found.ndim != 4:
        raise ValueError(
            f"{name} has shape {found.shape}; it must be [batch, tokens, heads, head_dim]"
        )
    if found.size > MAX_ROWS * found.shape[-1]:
        raise ValueError(f"{name} has shape {found.shape}; the limit is 2^28 rows in one call")
    return found


def counts(name: str, value: object, batch: int, device: Device) -> Array:
    if isinstance(value, numbers.Number):
        raise TypeError(
            f"{name} is {value}; it must be a list or an array, with one for each request"
        )
    if isinstance(value, list | tuple):
        listed = [arrays.integer(f"{name}[{i}]", n, 0, MAX_CAPACITY) for i, n in enumerate(value)]
        value = arrays.moved(np.array(listed, INT32), device)
    return arrays.checked(name, value, INDEX_TYPES, (batch,), device)
