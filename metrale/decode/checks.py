"""The argument checks that the stages share."""

import numpy as np

from ..common import arrays
from ..common.arrays import HALVES, INDEX_TYPES, INT32, Array, Device

MAX_VALUES = 1 << 31
"""In a stage's input or result, which keeps every grid within CUDA's limit."""


def rows(name: str, value: object, dtypes: tuple[np.dtype, ...] = HALVES) -> tuple[Array, Device]:
    found = arrays.array(name, value, dtypes, 1)
    require_few(name, found.size)
    return found, arrays.device_of(found)


def require_few(name: str, size: int) -> None:
    if size >= MAX_VALUES:
        raise ValueError(f"{name} has {size} values; it must have fewer than 2^31")


def operand(
    name: str, value: object, dtypes: tuple[np.dtype, ...], shape: tuple[int, ...], device: Device
) -> Array:
    """Dense, if it is on a GPU."""
    found = arrays.checked(name, value, dtypes, shape, device)
    return found if device is None else arrays.dense(found)


def positions(name: str, value: object, shape: tuple[int, ...], device: Device) -> Array:
    """As int32. A vector of those is not copied, so that it can be a view of a cache's lengths."""
    found = arrays.checked(name, value, INDEX_TYPES, shape, device)
    if found.dtype == INT32 and found.ndim == 1:
        return found
    if device is None:
        return found if found.dtype == INT32 else found.clip(-1, (1 << 31) - 1).astype(INT32)
    return arrays.saturated_int32s(found).reshape(-1)


def strided(vector: Array) -> tuple[int, int]:
    """The address and the stride in items of `positions` on a GPU, or of None."""
    return (0, 0) if vector is None else (vector.data.ptr, vector.strides[0] // vector.itemsize)


def epsilon(operation: str, eps: object) -> float:
    if (found := arrays.real(f"{operation}: eps", eps)) < 0:
        raise ValueError(f"{operation}: eps is {eps}; it must not be negative")
    return found
