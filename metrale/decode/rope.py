"""RoPE's cosines and sines, with the scalings of Hugging Face's configurations."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..common import arrays
from ..common.arrays import Array
from ..reference.floats import F32
from .heads import MAX_HEAD_DIM

MAX_POSITIONS = 1 << 22
CONTEXT = "original_max_position_embeddings"

_NAME = "decode.rope_tables"
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", CONTEXT),
}
_YARN_NUMBERS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # zero stands for absent
_NEUTRAL_AT_ONE = ("factor", "partial_rotary_factor")
_DESCRIPTIVE = ("finetuned", CONTEXT, "max_position_embeddings")
_NOT_IN_TRANSFORMERS = ("attn_factor", "extrapolation_factor")  # of YaRN's first implementation


def rope_tables(
    positions: int,
    head_dim: int,
    *,
    theta: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    device: str = "cpu",
) -> tuple[Array, Array]:
    """cos and sin, float32 [positions, head_dim / 2], worked out on the host in float64.

    scaling: as `rope_scaling` in config.json, of the type "linear", "llama3" or "yarn".
    """
    positions = arrays.integer(f"{_NAME}: positions", positions, 0, MAX_POSITIONS)
    head_dim = arrays.integer(f"{_NAME}: head_dim", head_dim, 2, MAX_HEAD_DIM)
    if head_dim % 2:
        raise ValueError(f"{_NAME}: head_dim is {head_dim}; RoPE needs an even one")
    if (theta := arrays.real(f"{_NAME}: theta", theta)) <= 1:
        raise ValueError(f"{_NAME}: theta is {theta}; it must be above 1")
    site = arrays.parse_device(f"{_NAME}: device", device)
    speeds, gain = _scaled(theta, head_dim, checked_scaling(_NAME, scaling))
    angles = np.arange(positions)[:, None] * speeds
    cos, sin = (arrays.moved((wave(angles) * gain).astype(F32), site) for wave in (np.cos, np.sin))
    return cos, sin


def checked_scaling(name: str, scaling: object) -> dict[str, Any]:
    """Its "rope_type", and only those options that have an effect."""
    if not isinstance(scaling := {} if scaling is None else scaling, Mapping):
        raise TypeError(f"{name}: scaling is a {arrays.type_name(scaling)}; it must be a mapping")
    given = {key: value for key, value in scaling.items() if value is not None}
    given["truncate"] = scaling.get("truncate", True) or False  # null is false to transformers
    kind = given.pop("rope_type", given.pop("type", "default"))
    if not isinstance(kind, str) or kind not in _NEEDED:
        raise ValueError(f"{name}: the scaling {kind!r} is not one of {', '.join(_NEEDED)}")
    if missing := set(_NEEDED[kind]) - given.keys():
        raise ValueError(f"{name}: the scaling {kind!r} needs {min(missing)}")
    options: dict[str, Any] = {"rope_type": kind}
    for key, value in given.items():
        if key in _NEEDED[kind] or (kind == "yarn" and key == "attention_factor"):
            options[key] = checked_factor(f"{name}: {key}", value)
        elif kind == "yarn" and key in _YARN_NUMBERS:
            options |= {key: checked_factor(f"{name}: {key}", value)} if value != 0 else {}
        elif kind == "yarn" and key in _NOT_IN_TRANSFORMERS:
            if arrays.real(f"{name}: {key}", value) != 1:
                warnings.warn(f"{name}: {key} is not applied, as in transformers", stacklevel=3)
        elif key == "truncate" and value in (True, False):
            options |= {key: bool(value)} if kind == "yarn" else {}
        elif key not in _DESCRIPTIVE and (key not in _NEUTRAL_AT_ONE or value != 1):
            raise ValueError(f"{name}: {key} {value!r} is not implemented for the scaling {kind!r}")
    if options.get("low_freq_factor", 0) > options.get("high_freq_factor", 0):
        raise ValueError(f"{name}: low_freq_factor is above high_freq_factor")
    return options


def checked_factor(name: str, value: object) -> float:
    """A positive number that float32 can divide by."""
    if (found := arrays.positive(name, value)) < float(np.finfo(F32).tiny):
        raise ValueError(f"{name} is {found}; float32 cannot hold so small a number")
    return found


def _scaled(theta: float, head_dim: int, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    """Each pair's angle for one position, and the factor of both tables."""
    pairs = np.arange(head_dim // 2)
    speeds, factor = theta ** (-2 * pairs / head_dim), options.get("factor", 1.0)
    slowed, gain = np.ones(len(pairs)), 1.0  # how much of the factor each pair takes
    if options["rope_type"] == "llama3":
        turns = options[CONTEXT] * speeds / math.tau
        slowed = np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [1, 0])
    if options["rope_type"] == "yarn":
        fast, slow = (
            head_dim / 2 * math.log(options[CONTEXT] / (math.tau * turns), theta)
            for turns in (options.get("beta_fast", 32), options.get("beta_slow", 1))
        )
        if options.get("truncate", True):
            fast, slow = np.floor(fast), np.ceil(slow)
        first, last = max(fast, 0), min(slow, head_dim - 1)
        slowed = ((pairs - first) / (last - first or 1e-3)).clip(0, 1)
        gain = options.get("attention_factor") or _yarn_gain(options)
    return speeds * (1 - slowed + slowed / factor), gain


def _yarn_gain(options: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(options["factor"], 1))
    if "mscale" not in options or "mscale_all_dim" not in options:  # one alone has no effect
        return 1 + growth
    gain = (1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"])
    return arrays.real(f"{_NAME}: the gain that mscale gives", gain)
