"""The checks and the results that the attention operations share."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .. import runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..reference.floats import F32
from ..runtime.structs import I32, Pointer, Struct

MAX_SCALE = 1e38


class Output(Struct):
    outputs: Pointer
    lses: Pointer
    columns: I32
    type: I32


class Wanted(NamedTuple):
    """The output that a caller has asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    out: Array

    def on_gpu(self, device: int, has_lse: bool, *inputs: Array) -> tuple[Array, Array, Output]:
        """Arrays for the output and the log-sum-exp, and the kernels' Output for them."""
        output = arrays.destination(self.out, self.shape, self.dtype, device, *inputs)
        lse = runtime.empty(self.shape[:-1], F32, device) if has_lse else None
        pointers = output.data.ptr, arrays.address(lse)
        return output, lse, Output(*pointers, self.shape[-1], FLOATS.index(self.dtype))

    def of_no_tokens(self, device: int) -> tuple[Array, Array]:
        """Zeros and minus infinity."""
        lse = runtime.empty(self.shape[:-1], F32, device)
        with runtime.on_device(device):
            lse.fill(-np.inf)
        return arrays.zeros(self.shape, self.dtype, device), lse


def wanted(
    operation: str,
    shape: tuple[int, ...],
    default: np.dtype,
    dtype: DTypeLike | None,
    out: object,
    device: Device,
) -> Wanted:
    chosen = (
        default if dtype is None else arrays.checked_dtype(f"{operation}: dtype", dtype, FLOATS)
    )
    return Wanted(
        shape, chosen, arrays.checked_out(f"{operation}: out", out, shape, chosen, device)
    )


def checked_scale(operation: str, scale: object, head_dim: int) -> float:
    found = head_dim**-0.5 if scale is None else arrays.real(f"{operation}: scale", scale)
    if abs(found) > MAX_SCALE:
        raise ValueError(f"{operation}: scale is {scale}; the limit is {MAX_SCALE}")
    return found
