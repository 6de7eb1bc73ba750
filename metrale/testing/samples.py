"""A few real arrays, from HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). All are BF16."""

from pathlib import Path

import numpy as np

from ..reference.floats import BF16

_LAYERS = 5, 20


def weight() -> np.ndarray:
    """64 rows of layer 3's q_proj, [64, 576]."""
    return _read("weight")


def attention(layer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """q, k and v [1, tokens, heads, 64] of the first KV head of layer 5 or 20.

    There are 512 keys, after RoPE, and as many values. The queries are the last 8 tokens'.
    """
    if layer not in _LAYERS:
        raise ValueError(f"testing.samples.attention: layer is {layer!r}; it must be in {_LAYERS}")
    q, k, v = (_read(f"{name}{layer}") for name in "qkv")
    return q, k, v


def _read(name: str) -> np.ndarray:
    with np.load(Path(__file__).with_name("smollm2.npz")) as file:
        return file[name].view(BF16)
