"""RoPE's cosines and sines, with the scalings of Hugging Face's configurations."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import arrays
from ..arrays import Array
from ..reference.floats import F32
from .heads import MAX_HEAD_DIM

MAX_POSITIONS = 1 << 22

_NAME = "decode.rope_tables"
_CONTEXT = "original_max_position_embeddings"
_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _CONTEXT, "beta_fast", "beta_slow", "attention_factor"),
}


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
    speeds, gain = _scaled(theta, head_dim, *_checked({} if scaling is None else scaling))
    angles = np.arange(positions)[:, None] * speeds
    cos, sin = (arrays.moved((wave(angles) * gain).astype(F32), site) for wave in (np.cos, np.sin))
    return cos, sin


def _checked(scaling: object) -> tuple[str, dict[str, float]]:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"{_NAME}: scaling is a {arrays.type_name(scaling)}; it must be a mapping")
    given = {key: value for key, value in scaling.items() if value is not None}
    given.pop("finetuned", None)  # has no effect
    if given.get("truncate") is True:  # the default
        del given["truncate"]
    kind = given.pop("rope_type", given.pop("type", "default"))
    if not isinstance(kind, str) or kind not in _OPTIONS:
        raise ValueError(f"{_NAME}: the scaling {kind!r} is not one of {', '.join(_OPTIONS)}")
    if unknown := given.keys() - _OPTIONS[kind]:
        raise ValueError(f"{_NAME}: {min(unknown)} is not implemented for the scaling {kind!r}")
    if missing := set(_OPTIONS[kind][: 2 if kind == "yarn" else None]) - given.keys():
        raise ValueError(f"{_NAME}: the scaling {kind!r} needs {min(missing)}")
    options = {key: arrays.real(f"{_NAME}: {key}", value) for key, value in given.items()}
    for key, value in options.items():
        arrays.positive(f"{_NAME}: {key}", value)
    return kind, options


def _scaled(
    theta: float, head_dim: int, kind: str, options: dict[str, float]
) -> tuple[np.ndarray, float]:
    """Each pair's angle for one position, and the factor of both tables."""
    pairs = np.arange(head_dim // 2)
    speeds, factor = theta ** (-2 * pairs / head_dim), options.get("factor", 1.0)
    slowed, gain = np.ones(len(pairs)), 1.0  # how much of the factor each pair takes
    if kind == "llama3":
        turns = options[_CONTEXT] * speeds / math.tau
        slowed = np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [1, 0])
    if kind == "yarn":
        fast, slow = (
            head_dim / 2 * math.log(options[_CONTEXT] / (math.tau * turns), theta)
            for turns in (options.get("beta_fast", 32), options.get("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        slowed = ((pairs - first) / (last - first or 1e-3)).clip(0, 1)
        gain = options.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return speeds * (1 - slowed + slowed / factor), gain
