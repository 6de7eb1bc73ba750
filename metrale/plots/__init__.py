"""Pictures of the formats and of the benchmark. Each draws on `ax` or a new one, and returns it."""

from .bench import benchmark
from .nvfp4 import code_use, error, scale_use
from .swizzling import swizzle
from .turboquant import attention_error

__all__ = ["attention_error", "benchmark", "code_use", "error", "scale_use", "swizzle"]
