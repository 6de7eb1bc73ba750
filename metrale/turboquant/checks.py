"""The limits of a cache, and the checks of its arguments."""

import numbers
from typing import Any

import numpy as np

from ..common import arrays
from ..common.arrays import INDEX_TYPES, INT32, Array, Device
from ..kv.checks import LEAST_HEAD_DIM, MAX_HEAD_DIM, MAX_HEADS, MAX_REQUESTS, MAX_SEED
from ..reference.kv.batch import MAX_LENGTH
from ..reference.turboquant.layout import PLAIN, QJL, Layout

FORMATS = (4, 3, 2, QJL, PLAIN)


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
        arrays.integer(f"{operation}: batch", batch, 1, MAX_REQUESTS),
        arrays.integer(f"{operation}: kv_heads", kv_heads, 1, MAX_HEADS),
        arrays.integer(f"{operation}: head_dim", head_dim, LEAST_HEAD_DIM, MAX_HEAD_DIM),
        arrays.integer(f"{operation}: capacity", capacity, 0, MAX_LENGTH),
        FORMATS[FORMATS.index(bits)],
        arrays.integer(f"{operation}: seed", seed, 0, MAX_SEED),
        arrays.integer(f"{operation}: layer", layer, 0, MAX_SEED),
    )


def counts(name: str, value: object, batch: int, device: Device) -> Array:
    if isinstance(value, numbers.Number):
        raise TypeError(
            f"{name} is {value}; it must be a list or an array, with one for each request"
        )
    if isinstance(value, list | tuple):
        listed = [arrays.integer(f"{name}[{i}]", n, 0, MAX_LENGTH) for i, n in enumerate(value)]
        value = arrays.moved(np.array(listed, INT32), device)
    return arrays.checked(name, value, INDEX_TYPES, (batch,), device)
