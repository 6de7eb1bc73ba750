"""Tells a language model's linear layers and experts from its other tensors."""

import re
from typing import Any

from .fusion import is_known_projection
from .layers import OTHER_TOWER, is_lookup_table
from .structure import (
    Location,
    Shapes,
    count_in,
    depth_of,
    experts_of,
    language_prefixes,
    locate,
)

STACKED = "it is a convolution, or a stack of experts that loaders read only as a stack"
MTP = "it predicts further tokens, past the layers that config.json counts"
TOWER = "it is no part of the language model"
MAYBE_ROUTER = "it has a router's name or shape"
"""It may yet be a projection that is fused with others."""

_ROUTER = "it routes between experts"
_ROUTER_NAME = re.compile(r"rout(er|ing)|(^|\.)(gating|shared_expert_gate)(\.|$)")
_GATE = re.compile(r"(^|\.)(gate|wg)(\.|$)")
_SHARED_EXPERT = re.compile(r"(share|mlp)\w*\.")
_FAMILIES_STORED_TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Roles:
    def __init__(self, shapes: Shapes, config: dict[str, Any]) -> None:
        self._shapes = shapes
        self._prefixes, self._depth = language_prefixes(shapes, config), depth_of(config)
        self._vocabulary = count_in(config, "vocab_size")
        self._experts = count_in(config, *_EXPERT_COUNTS)
        expert_modules = filter(None, map(self.experts_module, shapes))
        self._mixtures = {experts.rpartition(".")[0] for experts in expert_modules}
        self._is_transposed = config.get("model_type") in _FAMILIES_STORED_TRANSPOSED or any(
            map(self._has_a_bias_for_each_column, shapes)
        )

    def experts_module(self, name: str) -> str | None:
        """What servers call the experts that this tensor is of, if it is of any."""
        module, shape = name.removesuffix(".weight"), self._shapes[name]
        is_stack = len(shape) == 3 and shape[0] == self._experts and locate(module)
        return experts_of(name) or (f"{module.rpartition('.')[0]}.experts" if is_stack else None)

    def is_in_language_model(self, name: str) -> bool:
        location = locate(name)
        return bool(
            location and location.prefix in self._prefixes and location.number < self._depth
        )

    def why_not_linear(self, name: str) -> str | None:
        """For a tensor of two or more dimensions."""
        module, shape = name.removesuffix(".weight"), self._shapes[name]
        if is_lookup_table(module):
            return "it is an embedding"
        if not (location := locate(name)):
            return "it is outside the numbered layers, as a head is"
        if location.prefix not in self._prefixes or OTHER_TOWER.match(module):
            return TOWER
        if location.number >= self._depth:
            return MTP
        if len(shape) > 2:
            return STACKED
        if why := self._why_router(module, location, shape):
            return why
        if module == name or module.endswith(("norm", "_bias")) or self._is_transposed:
            return "it is not the weight of a linear layer"
        if not is_known_projection(module) and "embed" in location.path:
            return "it is an embedding"
        if not is_known_projection(module) and shape[0] == self._vocabulary:
            return "it has a row for each token, as an embedding or a head has"
        return None

    def _why_router(self, module: str, location: Location, shape: tuple[int, ...]) -> str | None:
        path = location.path.removesuffix(".weight")
        if _ROUTER_NAME.search(path):
            return _ROUTER
        if experts_of(module) or is_known_projection(module):
            return None
        block, _, rest = path.partition(".")
        if f"{location.layer}.{block}" in self._mixtures and not _SHARED_EXPERT.match(rest):
            return _ROUTER
        if _GATE.search(path) and shape[0] < shape[1]:
            up = f"{module.removesuffix('gate')}up.weight"
            return MAYBE_ROUTER if self._shapes.get(up) == shape else _ROUTER
        return MAYBE_ROUTER if shape[0] == self._experts else None

    def _has_a_bias_for_each_column(self, name: str) -> bool:
        """As the matrices of GPT-2's Conv1D have, which are [K, N]."""
        shape, bias = self._shapes[name], self._shapes.get(f"{name.removesuffix('.weight')}.bias")
        is_oblong = len(shape) == 2 and shape[0] != shape[1]
        return is_oblong and bias == shape[1:] and self.is_in_language_model(name)
