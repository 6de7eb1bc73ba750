"""What the decoder needs of a config.json, which is refused if it asks for anything else."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, Self

from .. import decode, turboquant
from ..checkpoints import CheckpointError
from ..checkpoints.files import json_member
from ..checkpoints.folders import model_config
from ..common import arrays
from ..decode.heads import MAX_HEADS
from ..decode.rope import CONTEXT, MAX_POSITIONS, checked_factor, checked_scaling

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")

_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_MOST = 1 << 24


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    ties_embeddings: bool = False
    has_attention_bias: bool = False
    has_mlp_bias: bool = False
    experts: int = 0
    top_k: int = 0
    normalizes_top_k: bool = True
    embedding_factor: float = 1.0
    attention_scale: float | None = None
    residual_factor: float = 1.0
    logits_divisor: float = 1.0

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> Self:
        try:
            return cls(**_fields({key: v for key, v in given.items() if v is not None}))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"config.json: {error}") from error


def read_config(source: str | os.PathLike[str]) -> Config:
    """Of a folder or a model on the hub. No weight is fetched."""
    if not (given := model_config(source)):
        raise CheckpointError(f"{source} has no config.json, so it is no model's folder")
    return Config.from_json(given)


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    def count(key: str, default: int | None = None, most: int = _MOST) -> int:
        return arrays.integer(key, given.get(key, default), 1, most)

    def number(key: str, default: float) -> float:
        return checked_factor(key, given.get(key, default))

    family = given.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"model_type is {family!r}; only {', '.join(FAMILIES)} are implemented")
    layers = count("num_hidden_layers")
    _require_implemented(given, family, layers)
    hidden, heads = count("hidden_size"), count("num_attention_heads", most=MAX_HEADS)
    kv_heads = count("num_key_value_heads", heads, heads)
    head_dim = count("head_dim", 128 if family == "qwen3" else hidden // heads)
    theta, scaling, positions = _rope(given, count("max_position_embeddings"))
    turboquant.Cache(1, kv_heads, head_dim, 1)  # checks them
    decode.rope_tables(0, head_dim, theta=theta, scaling=scaling)  # checks them
    fields = {
        "family": family,
        "vocabulary": count("vocab_size"),
        "hidden": hidden,
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "max_positions": min(positions, MAX_POSITIONS),
        "eps": number("rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "ties_embeddings": _flag(given, "tie_word_embeddings"),
        "has_attention_bias": family == "qwen2" or _flag(given, "attention_bias"),
        "has_mlp_bias": family == "llama" and _flag(given, "mlp_bias"),
    }
    if family.endswith("moe"):
        key = "num_experts" if "num_experts" in given else "num_local_experts"
        fields["experts"] = count(key)
        fields["top_k"] = count("num_experts_per_tok", most=fields["experts"])
        fields["normalizes_top_k"] = family == "granitemoe" or _flag(given, "norm_topk_prob")
    if family == "granitemoe":
        fields["embedding_factor"] = number("embedding_multiplier", 1)
        fields["attention_scale"] = number("attention_multiplier", 1)
        fields["residual_factor"] = number("residual_multiplier", 1)
        fields["logits_divisor"] = number("logits_scaling", 1)
    return fields


def _flag(given: dict[str, Any], key: str) -> bool:
    if (value := given.get(key, False)) not in (True, False):
        raise TypeError(f"{key} is {value!r}; it must be true or false")
    return bool(value)


def _require_implemented(given: dict[str, Any], family: str, layers: int) -> None:
    for key, values in _IMPLEMENTED.items():
        if given.get(key, values[0]) not in values:
            raise ValueError(f"{key} is {given[key]!r}; only {values[0]!r} is implemented")
    if "AutoModelForCausalLM" in json_member(given, "auto_map", dict):
        raise ValueError("auto_map names code of the model's own, which is never run")
    for key in "configuration_files", "per_layer_config":
        if given.get(key):
            raise ValueError(f"{key} overrides other settings, which is not implemented")
    if _flag(given, "use_sliding_window"):
        full = arrays.integer("max_window_layers", given.get("max_window_layers", 28), 0, _MOST)
        if family == "qwen3_moe" or full < layers:
            raise ValueError("use_sliding_window is set; only full attention is implemented")
    for kind in json_member(given, "layer_types", list):
        if kind != "full_attention":
            raise ValueError(f"layer_types has {kind!r}; only full attention is implemented")


def _rope(given: dict[str, Any], positions: int) -> tuple[float, dict[str, Any], int]:
    """Theta, the scaling, and the positions that it reaches."""
    key, scaling = "rope_parameters", _rope_options(given, "rope_parameters")
    outer = {"rope_theta": given["rope_theta"]} if "rope_theta" in given else {}
    # transformers 5 writes rope_parameters, while model cards tell users to add rope_scaling.
    if added := _rope_options(given, "rope_scaling"):
        added = outer | added
        for option in scaling.keys() & added.keys():
            if scaling[option] not in (added[option], "default"):
                raise ValueError(
                    f"{option} is {scaling[option]!r} in rope_parameters, but {added[option]!r} "
                    "with rope_scaling; keep one of them"
                )
        key, scaling = "rope_scaling", scaling | added
    scaling = outer | scaling
    if outer and outer["rope_theta"] != scaling["rope_theta"]:
        warnings.warn(
            f"config.json: rope_theta {outer['rope_theta']!r} is not applied, as in transformers; "
            f"{key} has {scaling['rope_theta']!r}",
            stacklevel=1,
        )
    theta = arrays.real("rope_theta", scaling.pop("rope_theta", 10000.0))
    if theta <= 1:
        raise ValueError(f"rope_theta is {theta}; it must be above 1")
    kind, context = scaling.get("rope_type"), float(positions)
    if kind in ("yarn", "llama3"):
        context = checked_factor(CONTEXT, given.get(CONTEXT, scaling.get(CONTEXT, positions)))
        scaling[CONTEXT] = context
    if kind == "yarn":
        scaling.setdefault("factor", positions / context)
    if kind == "linear":
        context = checked_factor(CONTEXT, scaling.get(CONTEXT, positions))
    scaling = checked_scaling(key, scaling)
    if kind in ("yarn", "linear"):
        positions = max(positions, int(context * scaling["factor"]))
    return theta, scaling, positions


def _rope_options(given: dict[str, Any], key: str) -> dict[str, Any]:
    options = json_member(given, key, dict) if given.get(key) else {}
    if options.get("full_attention"):  # they may be given for each type of layer
        options = json_member(options, "full_attention", dict)
    options = {name: v for name, v in options.items() if v is not None or name == "truncate"}
    if "type" in options:
        options.setdefault("rope_type", options.pop("type"))
    return options
