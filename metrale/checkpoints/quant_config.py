"""What a checkpoint's settings tell a loader to expect of each layer."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from ..reference.nvfp4 import BLOCK
from .files import json_member
from .ignore_list import matcher
from .layouts import COMPRESSED_TENSORS, LAYOUTS, MODELOPT, Layout


class Scheme(Enum):
    FLOATS = "not quantised"
    W4A16 = "NVFP4"
    W4A4 = "NVFP4 with input scales"
    OTHER = "in another format"


class QuantConfig(NamedTuple):
    file: str
    layout: Layout
    scheme_of: Callable[[str], Scheme]
    """Of a linear layer."""
    others: list[str]
    """The formats that it names besides NVFP4."""


_ALGORITHMS = {"NVFP4": Scheme.W4A4, "W4A16_NVFP4": Scheme.W4A16}
_FORMATS = (None, "nvfp4-pack-quantized", "mixed-precision")
_Rule = tuple[Callable[[str], bool], Scheme]


def layout_named(method: object) -> Layout | None:
    """Some servers spell it modelopt_fp4, or compressed_tensors."""
    name = str(method).lower().replace("_", "-")
    return next((layout for layout in LAYOUTS.values() if name.startswith(layout.name)), None)


def parse(file: str, layout: Layout, settings: dict[str, Any]) -> QuantConfig:
    """Raises ValueError if the settings are malformed."""
    settings = settings | json_member(settings, "quantization", dict)  # ModelOpt's older form
    ignored = _names(settings, "ignore") or _names(settings, "exclude_modules")
    others: list[str] = []
    rules = [(matcher(ignored, layout), Scheme.FLOATS)]
    rules += (_modelopt_rules if layout is MODELOPT else _group_rules)(settings, others)

    def scheme_of(module: str) -> Scheme:
        return next((scheme for applies, scheme in rules if applies(module)), Scheme.FLOATS)

    return QuantConfig(file, layout, scheme_of, list(dict.fromkeys(others)))


def _modelopt_rules(settings: dict[str, Any], others: list[str]) -> list[_Rule]:
    def scheme(entry: dict[str, Any]) -> Scheme:
        algorithm, block = str(entry.get("quant_algo")).upper(), entry.get("group_size") or BLOCK
        if algorithm in _ALGORITHMS and block == BLOCK:
            return _ALGORITHMS[algorithm]
        others.append(f"quant_algo {algorithm}" + (f" in groups of {block}" * (block != BLOCK)))
        return Scheme.OTHER

    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers, by_scheme = (
            json_member(settings, "quantized_layers", dict),
            dict[Scheme, list[str]](),
        )
        for name in layers:
            by_scheme.setdefault(scheme(json_member(layers, name, dict)), []).append(name)
        return [(matcher(names, MODELOPT), each) for each, names in by_scheme.items()]
    groups = _groups(settings)
    if (found := scheme(settings)) is Scheme.W4A4 and groups:  # as vLLM reads it
        found = found if any(each.get("input_activations") for each in groups) else Scheme.W4A16
    return [(lambda _: True, found)]


def _group_rules(settings: dict[str, Any], others: list[str]) -> list[_Rule]:
    """A target that is a name wins over one that is a class."""
    by_name, by_class = list[_Rule](), list[_Rule]()
    for group in _groups(settings):
        weights, inputs = (
            json_member(group, key, dict) for key in ("weights", "input_activations")
        )
        bits, kind, block = map(weights.get, ("num_bits", "type", "group_size"))
        packing = group.get("format") or settings.get("format")
        if (bits, kind, block) == (4, "float", BLOCK) and packing in _FORMATS:
            scheme = Scheme.W4A4 if inputs and inputs.get("dynamic") is not True else Scheme.W4A16
        else:
            scheme = Scheme.OTHER
            others.append(f"{packing} ({bits}-bit {kind}, group_size {block})")
        targets = _names(group, "targets")
        by_name.append((matcher(targets, COMPRESSED_TENSORS), scheme))
        by_class += [(lambda _: True, scheme)] * ("Linear" in targets)
    return by_name + by_class


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = json_member(settings, "config_groups", dict)
    return [json_member(groups, name, dict) for name in groups]


def _names(settings: dict[str, Any], key: str) -> list[str]:
    names = json_member(settings, key, list)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} holds something other than names")
    return names
