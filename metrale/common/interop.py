"""Turns any library's array into a NumPy or CuPy view of the same memory."""

import ctypes
import struct
import sys
from typing import Any

import numpy as np

from .. import runtime
from ..reference.floats import BF16, E4M3, U8
from ..runtime import foreign_arrays

_HOST_DEVICE_TYPES = (1, 3)  # DLPack's CPU and pinned host memory
_UNSIGNED = 1
_DTYPES = {(4, 16, 1): BF16, (10, 8, 1): E4M3, (17, 4, 2): U8}  # the last is a pair of E2M1 codes
_TYPE_FIELDS = struct.Struct("BBH")  # of DLDataType: the code, the bits and the lanes
_TYPE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


native_types: set[type] = {np.ndarray}
"""The types that need no conversion; CuPy's joins when it is first seen."""


def view_of(value: Any) -> Any | None:
    """None if `value` is no array."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
        native_types.add(type(value))
        return value
    if hasattr(value, "__dlpack__"):
        export, (kind, index) = _AsUnsigned(value), value.__dlpack_device__()
        if kind in _HOST_DEVICE_TYPES:
            array = np.from_dlpack(export)
        else:
            with runtime.on_device(index):
                array = runtime.cupy().from_dlpack(export)
            foreign_arrays.track(array, value)
        return array if export.dtype is None else array.view(export.dtype)
    if hasattr(value, "__cuda_array_interface__"):
        # CuPy would copy an array that is not on the current GPU, and writes to it would be lost.
        with runtime.on_device(_device_holding(value.__cuda_array_interface__["data"][0])):
            array = runtime.cupy().asarray(value)
        foreign_arrays.track(array, value)
        return array
    return None


def is_writable(array: Any) -> bool:
    """Of a result of `view_of`. CuPy has no flag for it, so the array's own library is asked."""
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    if (source := foreign_arrays.source_of(array)) is None:
        return True
    if "jax" in sys.modules and isinstance(source, sys.modules["jax"].Array):
        return False
    return hasattr(source, "__dlpack__") or not source.__cuda_array_interface__["data"][1]


def _device_holding(address: int) -> int:
    cuda = runtime.cupy().cuda.runtime
    if not address:  # an empty array
        return cuda.getDevice()
    if (device := cuda.pointerGetAttributes(address).device) < 0:
        raise ValueError(f"__cuda_array_interface__ gives {address:#x}, which is not GPU memory")
    return device


class _AsUnsigned:
    """Exports BF16, E4M3 and E2M1 as unsigned integers, since NumPy's importer refuses them."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: np.dtype | None = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _TYPE_OFFSET[name]
        fields = (ctypes.c_char * _TYPE_FIELDS.size).from_address(address)
        self.dtype = _DTYPES.get(_TYPE_FIELDS.unpack(fields))
        if self.dtype is not None:
            _TYPE_FIELDS.pack_into(fields, 0, _UNSIGNED, 8 * self.dtype.itemsize, 1)
        return capsule
