"""Low-precision LLM inference kernels on CuPy arrays, each with a byte-identical NumPy twin."""

from . import (
    checkpoints,
    decode,
    fp8kv,
    gemm,
    models,
    moe,
    nvfp4,
    plots,
    reference,
    runtime,
    testing,
    turboquant,
)

__version__ = "0.1.0"
__all__ = [
    "checkpoints",
    "decode",
    "fp8kv",
    "gemm",
    "models",
    "moe",
    "nvfp4",
    "plots",
    "reference",
    "runtime",
    "testing",
    "turboquant",
]
