"""What the decoder needs of a config.json, which is refused if it asks for anything else."""

from dataclasses import dataclass
from typing import Any, Self

from .. import arrays, decode
from ..checkpoints import CheckpointError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")

_ONLY_VALUE = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "auto_map": None,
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
        if (value := arrays.real(key, given.get(key, default))) <= 0:
            raise ValueError(f"{key} is {value}; it must be positive")
        return value

    family = given.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"model_type is {family!r}; only {', '.join(FAMILIES)} are implemented")
    for key, needed in _ONLY_VALUE.items():
        if given.get(key, needed) != needed:
            raise ValueError(f"{key} is {given[key]!r}; only {needed!r} is implemented")
    if others := set(given.get("layer_types", [])) - {"full_attention"}:
        raise ValueError(f"layer_types has {others.pop()!r}; only full attention is implemented")

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    scaling = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", given.get("rope_theta", 10000.0))
    positions = count("max_position_embeddings")
    if scaling.get("rope_type", scaling.get("type")) == "yarn":
        trained = scaling.setdefault("original_max_position_embeddings", positions)
        positions = max(positions, int(trained * arrays.real("factor", scaling.get("factor"))))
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
    }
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
