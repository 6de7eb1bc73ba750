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
from .kernels import Kernel, Variant, type_name
from .launch import Launch, launch_of, load
from .memory import empty, is_capturing
from .setup import Unavailable
from .tma import TmaLayout, tma_descriptors_of

__all__ = [
    "Kernel",
    "Launch",
    "TmaLayout",
    "Unavailable",
    "Variant",
    "assume",
    "cupy",
    "current_gpu",
    "empty",
    "gpu_of",
    "is_available",
    "is_capturing",
    "launch_of",
    "load",
    "name_of",
    "on_device",
    "real_gpu",
    "tma_descriptors_of",
    "type_name",
    "why_unavailable",
]
