"""The NumPy twins and the launch plans. Each twin returns the same bytes as its kernel.

The twins take plain NumPy arrays and trust their arguments; the public operations check them.
"""

from . import attention, decode, fp8kv, gemm, kv, moe, nvfp4, sums, turboquant
from .floats import fma
from .gpu import H100, Gpu
from .sums import arithmetic, tensor_core_dot

__all__ = [
    "H100",
    "Gpu",
    "arithmetic",
    "attention",
    "decode",
    "fma",
    "fp8kv",
    "gemm",
    "kv",
    "moe",
    "nvfp4",
    "sums",
    "tensor_core_dot",
    "turboquant",
]
