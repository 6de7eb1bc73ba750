"""Where in a model a tensor lies, as far as its name and config.json tell."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .layers import OTHER_TOWER

Shapes = Mapping[str, tuple[int, ...]]

_IN_A_LAYER = re.compile(r"((?:[^.]*\.)*?)(\d{1,9})\.(.+)")
_EXPERTS = re.compile(r"(.*?\b(?:experts|(?!shared)\w*(?:experts?|moe)(?=\.\d+\.)))(?:\.|$)")
_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")


class Location(NamedTuple):
    """Of "model.layers.3.mlp.up_proj": "model.layers.", 3 and "mlp.up_proj"."""

    prefix: str
    number: int
    path: str

    @property
    def layer(self) -> str:
        return f"{self.prefix}{self.number}"


def locate(name: str) -> Location | None:
    """None outside the numbered layers."""
    found = _IN_A_LAYER.fullmatch(name)
    return found and Location(found[1], int(found[2]), found[3])


def experts_of(name: str) -> str | None:
    """The module that holds all routed experts of a layer, if this lies in it."""
    location = locate(name)
    found = location and _EXPERTS.match(location.path)
    return f"{location.layer}.{found[1]}" if location and found else None


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal model nests."""
    for key in _TEXT_CONFIGS:
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


def is_llama4(config: dict[str, Any]) -> bool:
    return str(text_settings(config).get("model_type")).startswith("llama4")


def count_in(config: dict[str, Any], *keys: str) -> int | None:
    """The first of the language model's settings that is a positive integer."""
    values = map(text_settings(config).get, keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def depth_of(config: dict[str, Any]) -> float:
    """How many layers the model runs. Any beyond them predict further tokens."""
    if config.get("is_encoder_decoder"):  # where that number is only the encoder's
        return math.inf
    return count_in(config, "num_hidden_layers", "n_layers", "n_layer", "num_layers") or math.inf


def language_prefixes(shapes: Shapes, config: dict[str, Any]) -> set[str]:
    """Of the language model's own layers, as opposed to a tower's or a draft model's."""
    members = defaultdict[str, list[tuple[int, tuple[int, ...]]]](list)
    for name, shape in shapes.items():
        if (location := locate(name)) and len(shape) > 1 and not OTHER_TOWER.match(location.prefix):
            members[location.prefix].append((location.number, shape))
    if config.get("is_encoder_decoder"):
        return set(members)
    hidden, depth = count_in(config, "hidden_size"), depth_of(config)

    def likelihood(prefix: str) -> tuple[bool, bool, int]:
        indices, matrices = zip(*members[prefix], strict=True)
        is_as_wide = any(shape[-1] == hidden for shape in matrices)
        return is_as_wide, max(indices) + 1 >= depth, sum(map(math.prod, matrices))

    best = max(members, key=likelihood, default="").removeprefix("model.")
    return {prefix for prefix in members if prefix.removeprefix("model.") == best}
