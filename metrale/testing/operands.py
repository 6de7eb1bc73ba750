"""Any library's arrays and NVFP4 tensors, on the host and with their values unchecked."""

import numbers
from typing import Any

import numpy as np

from .. import nvfp4, reference
from ..common import arrays, interop
from ..reference.floats import F32, U8

HostTensor = reference.nvfp4.Tensor


def is_real(dtype: np.dtype) -> bool:
    """Not text, dates, complex numbers, records, or long doubles with their padding."""
    return (
        dtype.kind not in "OSUMmc" and not dtype.fields and dtype.isnative and dtype.itemsize <= 8
    )


def host_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, numbers.Real | np.generic | list):
        value = np.asarray(value)
    if getattr(value, "requires_grad", False):  # torch will not export these
        value = value.detach()
    found = interop.view_of(value)
    if found is None:
        raise TypeError(f"{name} is a {arrays.type_name(value)}; it must be an array")
    if not is_real(found.dtype):
        raise TypeError(f"{name} has dtype {found.dtype}; it must hold native real numbers")
    return arrays.moved(found, None)


def host_floats(name: str, value: object, min_ndim: int = 0) -> np.ndarray:
    return arrays.array(name, host_array(name, value), (*arrays.FLOATS, np.dtype(float)), min_ndim)


def is_nvfp4(value: object) -> bool:
    return isinstance(value, nvfp4.Tensor | HostTensor | tuple)


def host_tensor(name: str, value: Any, *, divides: bool = False) -> HostTensor:
    """`divides` is for a bare triple, which does not state its convention."""
    if isinstance(value, nvfp4.Tensor):
        value = value.to("cpu")
    if isinstance(value, nvfp4.Tensor | HostTensor):
        value, divides = (value.codes, value.scales, value.global_scale), value.divides
    if not isinstance(value, tuple) or len(value) != 3:
        found = f"tuple of {len(value)}" if isinstance(value, tuple) else arrays.type_name(value)
        raise TypeError(
            f"{name} is a {found}; it must be an NVFP4 tensor or (codes, scales, global_scale)"
        )
    codes, scales = _bytes(f"{name}'s codes", value[0]), _bytes(f"{name}'s scales", value[1])
    with np.errstate(over="ignore"):
        global_scale = host_array(f"{name}'s global scale", value[2]).astype(F32)
    if global_scale.size == 1:
        global_scale = global_scale.reshape(())
    return HostTensor(codes, scales, global_scale, divides)


def require_row_major(name: str, tensor: HostTensor) -> None:
    blocks = (*tensor.shape[:-1], tensor.shape[-1] // reference.nvfp4.BLOCK)
    if tensor.scales.shape != blocks:
        raise ValueError(
            f"{name}'s scales have shape {tensor.scales.shape}; they must be {blocks}. If they are "
            "swizzled, use nvfp4.unswizzle_scales"
        )


def _bytes(name: str, value: object) -> np.ndarray:
    found = host_array(name, value)
    if found.itemsize != 1 or not found.ndim:
        raise TypeError(f"{name} are {found.dtype} {found.shape}; they must be an array of bytes")
    return found.view(U8)
