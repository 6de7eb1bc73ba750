"""Twins of `metrale.formats.weights`. To add a format, write its file and list it here."""

from typing import Any

from .interface import WeightFormat
from .nvfp4 import NVFP4
from .unquantized import UNQUANTIZED

__all__ = ["NVFP4", "UNQUANTIZED", "WeightFormat", "format_of"]

_QUANTIZED = {each.name: each for each in [NVFP4]}


def format_of(weight: Any) -> WeightFormat:
    """Of an array, or of a quantised tensor, which names its format."""
    return _QUANTIZED[weight.format] if hasattr(weight, "format") else UNQUANTIZED
