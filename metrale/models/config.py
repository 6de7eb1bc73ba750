"""What the decoder needs of a config.json, which is refused if it asks for anything else."""

from dataclasses import dataclass
from typing import Any, Self

from .. import arrays, decode, turboquant
from ..checkpoints import CheckpointError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")

_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_CONTEXT = "original_max_position_embeddings"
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


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    def count(key: str, default: int | None = None) -> int:
        return arrays.integer(key, given.get(key, default), 1, _MOST)

    def number(key: str, default: float) -> float:
        return arrays.positive(key, given.get(key, default))

    family = given.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"model_type is {family!r}; only {', '.join(FAMILIES)} are implemented")
    for key, values in _IMPLEMENTED.items():
        if given.get(key, values[0]) not in values:
            raise ValueError(f"{key} is {given[key]!r}; only {values[0]!r} is implemented")
    if "AutoModelForCausalLM" in given.get("auto_map", ()):
        raise ValueError("auto_map names code of the model's own, which is never run")
    if given.get("use_sliding_window") and (
        family == "qwen3_moe" or given.get("max_window_layers", 28) < count("num_hidden_layers")
    ):
        raise ValueError("use_sliding_window is set; only full attention is implemented")
    if others := set(given.get("layer_types", [])) - {"full_attention"}:
        raise ValueError(f"layer_types has {others.pop()!r}; only full attention is implemented")

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    scaling = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", given.get("rope_theta", 10000.0))
    positions = count("max_position_embeddings")
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind in ("yarn", "llama3"):
        scaling[_CONTEXT] = count(_CONTEXT, scaling.get(_CONTEXT, positions))
    if kind in ("yarn", "linear"):
        factor = arrays.real("factor", scaling.get("factor"))
        positions = max(positions, int(scaling.get(_CONTEXT, positions) * factor))
    fields = {
        "family": family,
        "vocabulary": count("vocab_size"),
        "hidden": hidden,
        "layers": count("num_hidden_layers"),
        "heads": heads,
        "kv_heads": count("num_key_value_heads", heads),
        "head_dim": count("head_dim", 128 if family == "qwen3" else hidden // heads),
        "max_positions": positions,
        "eps": number("rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "ties_embeddings": bool(given.get("tie_word_embeddings")),
        "has_attention_bias": family == "qwen2" or bool(given.get("attention_bias")),
        "has_mlp_bias": bool(given.get("mlp_bias")),
    }
    turboquant.Cache(1, fields["kv_heads"], fields["head_dim"], 1)  # checks them
    decode.rope_tables(0, fields["head_dim"], theta=theta, scaling=scaling)  # checks them
    if family.endswith("moe"):
        fields["experts"] = count("num_experts", given.get("num_local_experts"))
        fields["top_k"] = count("num_experts_per_tok")
        fields["normalizes_top_k"] = family == "granitemoe" or bool(given.get("norm_topk_prob"))
    if family == "granitemoe":
        fields["embedding_factor"] = number("embedding_multiplier", 1)
        fields["attention_scale"] = number("attention_multiplier", 1)
        fields["residual_factor"] = number("residual_multiplier", 1)
        fields["logits_divisor"] = number("logits_scaling", 1)
    return fields
