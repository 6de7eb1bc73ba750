"""Twins of `metrale.nvfp4`."""

from .rearrange import swizzle_scales, swizzled_size, transpose, unswizzle_scales
from .recipes import RECIPES, quantize
from .tensor import BLOCK, Tensor

__all__ = [
    "BLOCK",
    "RECIPES",
    "Tensor",
    "quantize",
    "swizzle_scales",
    "swizzled_size",
    "transpose",
    "unswizzle_scales",
]
