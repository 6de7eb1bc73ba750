"""Chooses the matrices of a model that are quantised, and says why each other one is not."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from .checkpoint import Checkpoint
from .layers import EXPERTS, OTHER_TOWER, fused_name, in_order, is_lookup_table, why_unfit

STACKED = "it is a stack of experts or a convolution; the layouts hold matrices"

_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
_ROUTER = re.compile(r"router|\.(gate|shared_expert_gate)$")
_FAMILIES_STORED_TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")


def select(checkpoint: Checkpoint, ignore: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The modules to quantise, and the reason for each tensor of 2 or more dimensions left."""
    matrices = [name for name in in_order(checkpoint) if len(checkpoint.shape_of(name)) > 1]
    modules = {name: name.removesuffix(".weight") for name in matrices}
    for pattern in ignore:
        if not any(fnmatchcase(module, pattern) for module in modules.values()):
            raise ValueError(f"the pattern to ignore {pattern!r} matches no module's whole name")
    left = {name: why for name in matrices if (why := _why_left(checkpoint, name, ignore))}
    spoiled = {_format_group(modules[name]) for name in left}
    for name, module in modules.items():
        if name not in left and _format_group(module) in spoiled:
            left[name] = "it must have the format of another matrix that is left"
    return [module for name, module in modules.items() if name not in left], left


def _why_left(checkpoint: Checkpoint, name: str, ignore: Sequence[str]) -> str | None:
    module = name.removesuffix(".weight")
    if any(fnmatchcase(module, pattern) for pattern in ignore):
        return "it was to be ignored"
    if is_lookup_table(module):
        return "it is an embedding"
    if not _IN_A_LAYER.search(name):
        return "it is outside the numbered layers, as a head is"
    if _ROUTER.search(module):
        return "it routes between experts"
    if OTHER_TOWER.match(module):
        return "it is no part of the language model"
    if len(checkpoint.shape_of(name)) > 2:
        return STACKED
    is_transposed = checkpoint.config.get("model_type") in _FAMILIES_STORED_TRANSPOSED
    if module == name or module.endswith(("norm", "_bias")) or is_transposed:
        return "it is not the weight of a linear layer"
    return why_unfit(checkpoint[name])


def _format_group(module: str) -> str:
    """One kernel runs all experts of a layer, and one the parts of a fused matrix."""
    layer, experts, _ = module.partition(EXPERTS)
    return layer + experts if experts else fused_name(module)
