"""The NumPy twins and the launch plans. Each twin returns the same bytes as its kernel.

The twins take plain NumPy arrays and trust their arguments; the public operations check them.
"""

from . import attention, fp8kv, gemm, moe, nvfp4, turboquant
from .floats import fma
from .gpu import H100, Gpu
from .sums import arithmetic, tensor_core_dot

__all__ = [
    "H100",
    "Gpu",
    "arithmetic",
    "attention",
    "fma",
    "fp8kv",
    "gemm",
    "moe",
    "nvfp4",
    "tensor_core_dot",
    "turboquant",
]
