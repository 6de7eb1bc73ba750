"""Turns any library's array into a NumPy or CuPy view of the same memory."""

import ctypes
import sys
from typing import Any

import numpy as np

from . import runtime
from .reference.floats import BF16, E4M3

_HOST_DEVICE_TYPES = (1, 3)  # DLPack's CPU and pinned host memory
_UNSIGNED = 1
_DTYPE_OF_CODE = {4: BF16, 10: E4M3}
_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}  # of DLTensor.dtype.code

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
        on_host = value.__dlpack_device__()[0] in _HOST_DEVICE_TYPES
        export = _AsUnsigned(value)
        array = (np if on_host else runtime.cupy()).from_dlpack(export)
        return array if export.dtype is None else array.view(export.dtype)
    if hasattr(value, "__cuda_array_interface__"):
        return runtime.cupy().asarray(value)
    return None


class _AsUnsigned:
    """Exports BF16 and E4M3 as unsigned integers, since NumPy's importer refuses those types."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: np.dtype | None = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSET[name])
        if code.value in _DTYPE_OF_CODE:
            self.dtype, code.value = _DTYPE_OF_CODE[code.value], _UNSIGNED
        return capsule
