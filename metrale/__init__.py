"""Low-precision LLM inference kernels on CuPy arrays, each with a byte-identical NumPy twin."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import (
        attention,
        checkpoints,
        decode,
        fp8kv,
        gemm,
        kv,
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
    "attention",
    "checkpoints",
    "decode",
    "fp8kv",
    "gemm",
    "kv",
    "models",
    "moe",
    "nvfp4",
    "plots",
    "reference",
    "runtime",
    "testing",
    "turboquant",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a package on first use, so that a program loads only those that it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'metrale' has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
