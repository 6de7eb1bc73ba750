"""Low-precision LLM inference kernels on CuPy arrays, each with a byte-identical NumPy twin."""

from . import checkpoints, gemm, moe, nvfp4, reference, runtime

__version__ = "0.1.0"
__all__ = ["checkpoints", "gemm", "moe", "nvfp4", "reference", "runtime"]
