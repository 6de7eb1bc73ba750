"""The argument checks and array handling that every operation shares.

A device is a GPU's index, or None for the host. Host arrays go to the twin.
Arguments are named in full, as in "gemm.linear: x", so that an error says where it arose.
"""

import contextlib
import numbers
import re
from typing import Any, TypeAlias

import numpy as np

from .. import runtime
from ..reference.floats import BF16, E4M3, F16, F32, U8
from ..runtime import foreign_arrays
from .interop import is_writable, native_types, view_of

Array: TypeAlias = Any
"""A NumPy or CuPy array. As an argument, also anything with DLPack or the CUDA array interface."""
Device: TypeAlias = int | None

HALVES = (BF16, F16)
FLOATS = (BF16, F16, F32)
INT32 = np.dtype(np.int32)
INDEX_TYPES = (INT32, np.dtype(np.int64))

_ALIGNMENT = 16
_NUMBERS = numbers.Real, np.generic
_LARGEST_F32 = float(np.finfo(F32).max)
_NUMBER_TYPES = (*FLOATS, np.dtype(np.float64), *INDEX_TYPES)


def array(name: str, value: object, dtypes: tuple[np.dtype, ...], min_ndim: int = 0) -> Array:
    found: Array = value if type(value) in native_types else view_of(value)
    if found is None:
        raise TypeError(f"{name} is a {type_name(value)}; it must be an array")
    if found.dtype not in dtypes:
        needed = " or ".join(dtype.name for dtype in dtypes)
        hint = ""
        if BF16 in dtypes and found.dtype == np.uint16:
            hint = " (if it holds BF16 bits, pass .view(ml_dtypes.bfloat16))"
        raise TypeError(f"{name} has dtype {found.dtype}; it must be {needed}{hint}")
    if found.ndim < min_ndim:
        raise ValueError(f"{name} has shape {found.shape}; it needs {min_ndim} or more dimensions")
    return found


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def checked_dtype(name: str, value: Any, dtypes: tuple[np.dtype, ...]) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        if (value := np.dtype(value)) in dtypes:
            return value
    raise TypeError(f"{name} is {value}; it must be {' or '.join(dtype.name for dtype in dtypes)}")


def integer(name: str, value: Any, least: int, most: int) -> int:
    # The plain type comes first, since an abstract class takes ten times as long to ask.
    if not isinstance(value, (int, numbers.Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")
    return int(value)


def real(name: str, value: Any) -> float:
    """A number that float32 can hold, which may be a host array's only element."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, (float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not abs(found := _as_float(value)) <= _LARGEST_F32:
        raise ValueError(f"{name} is {found}; it must be finite as a float32")
    return found


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:  # an integer of hundreds of digits
        return np.inf if value > 0 else -np.inf


def positive(name: str, value: Any) -> float:
    if (found := real(name, value)) <= 0:
        raise ValueError(f"{name} is {found}; it must be positive")
    return found


def byte_array(name: str, value: object, min_ndim: int) -> Array:
    found = array(name, value, (U8, E4M3), min_ndim)
    return found if found.dtype == U8 else found.view(U8)


def device_of(value: Array) -> Device:
    return None if isinstance(value, np.ndarray) else value.data.device_id


def device_name(device: Device) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def parse_device(name: str, device: str) -> Device:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    if not match:
        raise ValueError(f"{name} is {device!r}; it must be 'cpu', 'cuda' or 'cuda:<index>'")
    if device == "cpu":
        return None
    cuda = runtime.cupy().cuda.runtime
    index = cuda.getDevice() if match[1] is None else int(match[1])
    if index >= cuda.getDeviceCount():
        raise ValueError(f"{name} is {device!r}, but there are {cuda.getDeviceCount()} GPUs")
    return index


def require_device(name: str, found: Device, needed: Device) -> None:
    if found != needed:
        raise ValueError(
            f"{name} is on {device_name(found)}, but the other arguments are on "
            f"{device_name(needed)}; move one of them first"
        )


def require_shape(name: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise ValueError(f"{name} has shape {found}; it must be {needed}")


def checked(
    name: str, value: object, dtypes: tuple[np.dtype, ...], shape: tuple[int, ...], device: Device
) -> Array:
    """An argument whose shape and device follow from the others."""
    found = array(name, value, dtypes)
    require_device(name, device_of(found), device)
    require_shape(name, found.shape, shape)
    return found


def float32s(name: str, value: object, device: Device) -> Array:
    """Numbers as float32: on the host if given there as one number, otherwise on `device`."""
    if isinstance(value, _NUMBERS) and not isinstance(value, bool | str):
        value = np.asarray(_as_float(value))
    found = array(name, value, _NUMBER_TYPES)
    if device_of(found) is None and found.size == 1:
        with np.errstate(over="ignore"):
            return found.astype(F32)
    require_device(name, device_of(found), device)
    if found.dtype == F32 or device is None:
        return found.astype(F32, copy=False)
    return converted(found, F32)


def converted(value: Array, dtype: np.dtype) -> Array:
    """A dense copy of a GPU array, in another dtype."""
    copy = runtime.empty(value.shape, dtype, value.data.device_id)
    with copy.device:
        copy[...] = value
    return copy


def saturated_int32s(value: Array) -> Array:
    """Dense GPU indices, where any that int32 cannot hold stays out of range."""
    if value.dtype == INT32:
        return dense(value)
    clipped = runtime.empty(value.shape, value.dtype, value.data.device_id)
    with value.device:
        return converted(value.clip(-1, np.iinfo(INT32).max, out=clipped), INT32)


def moved(value: Array, device: Device) -> Array:
    source = device_of(value)
    if source == device:
        return value
    if source is not None:
        with value.device:
            return moved(value.get(), device)
    with runtime.cupy().cuda.Device(device):
        return runtime.cupy().asarray(np.asarray(value, order="C"), blocking=True)


def copy_into(destination: Array, source: Array) -> None:
    if device_of(destination) is None:
        destination[...] = source
    else:
        # As integers, so that CuPy needs no kernel for types that it lacks.
        bits = f"u{source.itemsize}"
        with destination.device:
            destination.view(bits)[...] = source.view(bits)


def address(value: Array) -> int:
    """Of a GPU array, or the null pointer for None."""
    return 0 if value is None else value.data.ptr


def is_dense(value: Array) -> bool:
    return value.flags.c_contiguous and value.data.ptr % _ALIGNMENT == 0


def dense(value: Array) -> Array:
    """A GPU array as kernels read it, row-major and aligned; a copy only if it is not."""
    return value if is_dense(value) else copied(value)


def widened(matrix: Array, columns: int) -> Array:
    """A dense GPU array whose rows go on with zeros; a copy only if it has to be."""
    if matrix.shape[-1] == columns:
        return dense(matrix)
    copy = zeros((*matrix.shape[:-1], columns), matrix.dtype, matrix.data.device_id)
    copy_into(copy[..., : matrix.shape[-1]], matrix)
    return copy


def narrowed(matrix: Array, columns: int) -> Array:
    """The inverse of `widened`."""
    return matrix if matrix.shape[-1] == columns else copied(matrix[..., :columns])


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> Array:
    if device is None:
        return np.zeros(shape, dtype)
    cleared = runtime.empty(shape, dtype, device)
    clear(cleared)
    return cleared


def clear(value: Array) -> None:
    """Zeroes a dense GPU array."""
    with value.device:
        value.data.memset_async(0, value.nbytes)


def copied(value: Array) -> Array:
    copy = empty(value.shape, value.dtype, device_of(value))
    copy_into(copy, value)
    return copy


def read_only(value: Array) -> Array:
    """A view that refuses writes. CuPy has no such views, so a GPU array is returned as it is."""
    if device_of(value) is not None:
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def checked_out(
    name: str, out: object, shape: tuple[int, ...], dtype: np.dtype, device: Device
) -> Array:
    if out is None:
        return None
    found = checked(name, out, (dtype,), shape, device)
    if 0 in found.strides and found.size and _is_broadcast(found):
        raise ValueError(f"{name} is a broadcast view; each element needs its own memory")
    if not is_writable(found):
        raise ValueError(f"{name} is read-only")
    return found


def _is_broadcast(value: Array) -> bool:
    return any(size > 1 and not step for size, step in zip(value.shape, value.strides, strict=True))


def destination(
    out: Array, shape: tuple[int, ...], dtype: np.dtype, device: int, *inputs: Array
) -> Array:
    """Where a kernel writes: `out` itself if it is dense and apart from the dense `inputs`."""
    if out is not None and is_dense(out):
        start, end = out.data.ptr, out.data.ptr + out.nbytes
        for other in inputs:
            if other is not None and start - other.nbytes < other.data.ptr < end:
                break
        else:
            return out
    return runtime.empty(shape, dtype, device)


def deliver(result: Array, out: Array) -> Array:
    if out is None:
        return result
    if out is not result:
        copy_into(out, result)
    foreign_arrays.order_owner_after_us(out)
    return out


def empty(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> Array:
    return np.empty(shape, dtype) if device is None else runtime.empty(shape, dtype, device)


def largest(value: Array) -> int:
    """The greatest of some unsigned integers, or zero. For a GPU array the host waits."""
    if device_of(value) is None or not value.size:
        return int(value.max()) if value.size else 0
    with value.device:
        return int(value.max())
