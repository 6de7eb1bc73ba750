"""The weight formats. `format_of` alone asks what kind a weight is; `interface` has the rest."""

from collections.abc import Iterable

from ...common import arrays
from ...common.arrays import HALVES
from .interface import Weight, WeightFormat
from .nvfp4 import Nvfp4
from .unquantized import unquantized

__all__ = ["TENSOR_TYPES", "Weight", "WeightFormat", "checked_weight", "format_of", "shared_recipe"]

_QUANTIZED = {each.name: each for each in [Nvfp4()]}
TENSOR_TYPES = tuple(each.tensor_type for each in _QUANTIZED.values())


def format_of(weight: Weight) -> WeightFormat:
    """Of a NumPy or CuPy array, or of a quantised tensor, which names its format."""
    is_quantized = isinstance(weight, TENSOR_TYPES)
    return _QUANTIZED[weight.format] if is_quantized else unquantized(weight.dtype)


def checked_weight(name: str, value: object) -> Weight:
    """An argument that is a quantised tensor, or an array of 16-bit floats."""
    return value if isinstance(value, TENSOR_TYPES) else arrays.array(name, value, HALVES)


def shared_recipe(weights: Iterable[Weight]) -> str | None:
    recipes = {format_of(weight).recipe_of(weight) for weight in weights}
    return recipes.pop() if len(recipes) == 1 else None
