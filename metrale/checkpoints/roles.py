"""Tells a language model's linear layers and experts from its other tensors."""

import re
from typing import Any

from .fusion import is_known_projection
from .layers import OTHER_TOWER, is_lookup_table
from .places import Place, Shapes, count_in, depth_of, experts_of, language_stacks, place_of

STACKED = "it is a convolution, or a stack of experts that loaders read only as a stack"
DRAFT = "it predicts further tokens, past the layers that config.json counts"
TOWER = "it is no part of the language model"
DOUBTFUL = "it has a router's name or shape"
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
        self._stacks, self._depth = language_stacks(shapes, config), depth_of(config)
        self._vocabulary = count_in(config, "vocab_size")
        self._experts = count_in(config, *_EXPERT_COUNTS)
        holders = filter(None, map(self.holder_of, shapes))
        self._mixtures = {holder.rpartition(".")[0] for holder in holders}
        self._is_transposed = config.get("model_type") in _FAMILIES_STORED_TRANSPOSED or any(
            map(self._has_a_bias_for_each_column, shapes)
        )

    def holder_of(self, name: str) -> str | None:
        """What servers call the experts that this tensor is of, if it is of any."""
        module, shape = name.removesuffix(".weight"), self._shapes[name]
        is_stack = len(shape) == 3 and shape[0] == self._experts and place_of(module)
        return experts_of(name) or (f"{module.rpartition('.')[0]}.experts" if is_stack else None)

    def is_in_language_model(self, name: str) -> bool:
        place = place_of(name)
        return bool(place and place.stack in self._stacks and place.number < self._depth)

    def why_not_linear(self, name: str) -> str | None:
        """For a tensor of two or more dimensions."""
        module, shape = name.removesuffix(".weight"), self._shapes[name]
        if is_lookup_table(module):
            return "it is an embedding"
        if not (place := place_of(name)):
            return "it is outside the numbered layers, as a head is"
        if place.stack not in self._stacks or OTHER_TOWER.match(module):
            return TOWER
        if place.number >= self._depth:
            return DRAFT
        if len(shape) > 2:
            return STACKED
        if why := self._why_router(module, place, shape):
            return why
        if module == name or module.endswith(("norm", "_bias")) or self._is_transposed:
            return "it is not the weight of a linear layer"
        if not is_known_projection(module) and "embed" in place.path:
            return "it is an embedding"
        if not is_known_projection(module) and shape[0] == self._vocabulary:
            return "it has a row for each token, as an embedding or a head has"
        return None

    def _why_router(self, module: str, place: Place, shape: tuple[int, ...]) -> str | None:
        path = place.path.removesuffix(".weight")
        if _ROUTER_NAME.search(path):
            return _ROUTER
        if experts_of(module) or is_known_projection(module):
            return None
        block, _, rest = path.partition(".")
        if f"{place.layer}.{block}" in self._mixtures and not _SHARED_EXPERT.match(rest):
            return _ROUTER
        if _GATE.search(path) and shape[0] < shape[1]:
            up = f"{module.removesuffix('gate')}up.weight"
            return DOUBTFUL if self._shapes.get(up) == shape else _ROUTER
        return DOUBTFUL if shape[0] == self._experts else None

    def _has_a_bias_for_each_column(self, name: str) -> bool:
        """As the matrices of GPT-2's Conv1D have, which are [K, N]."""
        shape, bias = self._shapes[name], self._shapes.get(f"{name.removesuffix('.weight')}.bias")
        is_oblong = len(shape) == 2 and shape[0] != shape[1]
        return is_oblong and bias == shape[1:] and self.is_in_language_model(name)
