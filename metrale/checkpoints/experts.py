"""Experts in compressed-tensors' layout, whose global scales transformers drops as it stacks them.

A global scale of 1 is right whether or not it is applied. The block scales then span less, which
costs little unless the weights are tiny.
"""

from collections import defaultdict

from .. import nvfp4
from .checkpoint import Checkpoint
from .files import CheckpointError
from .layers import EXPERTS, kind_of, largest_magnitude
from .layouts import COMPRESSED_TENSORS, Layout
from .relative_error import RelativeError

_MOST_ERROR = 0.14  # 1.5 times that of the vendors' recipes
_LARGEST = 6 * 448
_SAMPLED_ROWS = 16


def at_risk(modules: list[str], layout: Layout) -> list[str]:
    return [module for module in modules if EXPERTS in module and layout is COMPRESSED_TENSORS]


def require_fit(checkpoint: Checkpoint, experts: list[str], recipe: str) -> None:
    """Judges a layer's experts together, as a few of them may be all but dead."""
    errors = defaultdict[str, RelativeError](RelativeError)
    for module in experts:
        weight = checkpoint[f"{module}.weight"]
        if _LARGEST < (amax := largest_magnitude(weight)) < float("inf"):
            raise _unfit(f"{module} would be clipped from {amax:g} to {_LARGEST}")
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
        decoded = nvfp4.quantize(sample, recipe=recipe, global_scale=1).dequantize()
        layer, _, expert = module.partition(EXPERTS)
        errors[f"{layer}{EXPERTS}*.{kind_of(expert)}"].add(decoded, sample)
    for name, error in errors.items():
        if error.relative > _MOST_ERROR:
            raise _unfit(f"{name} would have a relative error of {error.relative:.2f}")


def _unfit(problem: str) -> CheckpointError:
    return CheckpointError(
        f"{problem} with a global scale of 1, and transformers ignores any other for experts. For "
        "other loaders, choose the layout 'modelopt' or the recipe 'compressed-tensors'"
    )
