"""NVFP4: 4-bit floats, an E4M3 scale for each 16 of them, and a float32 global scale."""

from .explain import Explanation, explain
from .quantization import RECIPES, quantize
from .rearrange import swizzle_scales, transpose, unswizzle_scales
from .tensor import Tensor, concatenate

__all__ = [
    "RECIPES",
    "Explanation",
    "Tensor",
    "concatenate",
    "explain",
    "quantize",
    "swizzle_scales",
    "transpose",
    "unswizzle_scales",
]
