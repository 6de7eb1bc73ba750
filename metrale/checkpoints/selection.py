"""Chooses the matrices of a model that are quantised, and says why each other one is not."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from . import experts
from .checkpoint import Checkpoint
from .experts import Part
from .fusion import possible_groups
from .layers import in_order, why_unfit
from .roles import MAYBE_ROUTER, Roles
from .structure import experts_of, is_llama4

_FUSED_WITH_ONE_LEFT = "it must have the format of another matrix that is left"
_READ_AS_FLOATS = "servers read it only as floats"

# Servers fold the first into the attention kernel, and give the others no quantised form.
_FLOAT_WEIGHTS = re.compile(r"\.kv_b_proj\.weight$|\.(indexer|compressor)\.")
# SGLang reorders the rows of these by name, and would miss their codes or their scales.
_LLAMA4_ROTARY = re.compile(r"\.[qk]_proj\.weight$")


class Selection(NamedTuple):
    parts: dict[str, Part]
    """Every tensor of the new checkpoint, before it is quantised."""
    roles: Roles
    groups: list[list[str]]
    """The modules to quantise, in groups that share a global scale."""
    left: dict[str, str]
    """The reason for each other tensor of two or more dimensions."""

    @property
    def modules(self) -> list[str]:
        return in_order(module for group in self.groups for module in group)


def select(checkpoint: Checkpoint, ignore: Sequence[str]) -> Selection:
    stored = experts.as_stored(checkpoint)
    # Loaders want all of the language model's experts stacked, or all one by one.
    roles, cut = _roles(checkpoint, stored), dict(stored)
    for stack, matrices in experts.unstacked(checkpoint).items():
        if roles.is_in_language_model(stack):
            del cut[stack]
            cut |= matrices
    names = [name for name, part in (stored | cut).items() if len(part.shape) > 1]
    for pattern in ignore:
        if not any(_matches(name, [pattern]) for name in names):
            raise ValueError(f"the pattern to ignore {pattern!r} matches no module's whole name")

    chosen = _select(checkpoint, cut, ignore)
    # transformers expects Llama 4's experts one by one in any quantised model.
    if cut == stored or is_llama4(checkpoint.config) or any(map(experts_of, chosen.modules)):
        return chosen
    reasons = {cut[name].stored: why for name, why in chosen.left.items()}
    return chosen._replace(parts=stored, roles=roles, left=reasons)


def _select(checkpoint: Checkpoint, parts: dict[str, Part], ignore: Sequence[str]) -> Selection:
    roles = _roles(checkpoint, parts)
    matrices = [name for name in in_order(parts) if len(parts[name].shape) > 1]
    left = {name: why for name in matrices if (why := roles.why_not_linear(name))}
    left |= {n: _READ_AS_FLOATS for n in matrices if n not in left and _FLOAT_WEIGHTS.search(n)}
    linear = {
        n.removesuffix(".weight"): parts[n].shape
        for n in matrices
        if left.get(n) in (None, MAYBE_ROUTER)
    }
    for name in matrices:
        if _matches(name, ignore) or _matches(parts[name].stored, ignore):
            left[name] = "it was to be ignored"
        elif name not in left and (why := _why_unfit(checkpoint, name, parts[name])):
            left[name] = why

    # One kernel runs the parts of a fused matrix, and one all experts of a layer.
    expert_modules = set(filter(None, map(experts_of, left)))
    groups = []
    for group in possible_groups(linear):
        names = [f"{module}.weight" for module in group]
        if any(name in left or experts_of(name) in expert_modules for name in names):
            left |= {name: _FUSED_WITH_ONE_LEFT for name in names if name not in left}
        else:
            groups.append(group)
    return Selection(parts, roles, groups, {name: left[name] for name in matrices if name in left})


def _roles(checkpoint: Checkpoint, parts: dict[str, Part]) -> Roles:
    return Roles({name: part.shape for name, part in parts.items()}, checkpoint.config)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.removesuffix(".weight"), pattern) for pattern in patterns)


def _why_unfit(checkpoint: Checkpoint, name: str, part: Part) -> str | None:
    if is_llama4(checkpoint.config) and _LLAMA4_ROTARY.search(name):
        return _READ_AS_FLOATS
    return why_unfit(part.view(checkpoint))
