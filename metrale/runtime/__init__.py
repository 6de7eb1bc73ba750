"""Everything that touches the CUDA driver. Importing it loads neither CUDA nor CuPy."""

from .devices import (
    assume,
    cupy,
    current_gpu,
    gpu_of,
    is_available,
    name_of,
    on_device,
    real_gpu,
    why_unavailable,
)
from .launch import Kernel, Launch, kernel
from .memory import empty, is_capturing
from .setup import Unavailable
from .tensor_maps import Boxes, tensor_maps_of

__all__ = [
    "Boxes",
    "Kernel",
    "Launch",
    "Unavailable",
    "assume",
    "cupy",
    "current_gpu",
    "empty",
    "gpu_of",
    "is_available",
    "is_capturing",
    "kernel",
    "name_of",
    "on_device",
    "real_gpu",
    "tensor_maps_of",
    "why_unavailable",
]
