"""Calls of `metrale.decode`."""

from typing import Any

import numpy as np

from ... import decode
from ...common.arrays import FLOATS, HALVES
from ...reference.floats import F32
from ...reference.nvfp4 import BLOCK
from .attention import scoring
from .draw import Call, Draw
from .fp8kv import padded_indices
from .turboquant import held

_REALS, _INTEGERS = ("float32", "float64"), ("int32", "uint32", "int64", "uint64")
# The dtypes of an array of each of `sample`'s settings, and values that reach its limits.
_ROW_SETTINGS: dict[str, tuple[tuple[str, ...], list[float]]] = {
    "temperature": (_REALS, [0, -0.0, 1e-31, 1e-30, 0.01, 0.7, 0.7, 1, 1, 5, 3e38]),
    "top_k": (_INTEGERS, [0, 0, 1, 5, 99, (1 << 31) - 1, 1 << 31]),
    "top_p": (_REALS, [1, 1, 1e-40, 0.1, 0.9, 1 - 2**-53]),
    "seed": (_INTEGERS, [0, 1, (1 << 31) - 1, (1 << 32) - 1, (1 << 63) - 1, (1 << 64) - 1]),
}


def _rows(
    draw: Draw, width: int, most: int = 40, sigma: float = 1.0, dtypes: tuple = HALVES
) -> np.ndarray:
    leading = draw.leading(draw.size("rows", most, may_be_empty=True))
    return draw.floats((*leading, width), draw.pick("dtype", *dtypes), sigma=sigma)


def _gains(draw: Draw, size: int, dtype: np.dtype = F32) -> np.ndarray:
    return draw.gaussian((size,), dtype, mean=1, sigma=0.2)


def _head_norms(draw: Draw, head_dim: int) -> dict[str, Any]:
    names = ("q_norm", "k_norm")
    return {name: _gains(draw, head_dim) for name in names if draw.option(name, False, True)}


def _rope_dim(draw: Draw, head_dim: int) -> int | None:
    most = draw.option("rope_dim", None, None, 2, 16, 42)
    return most and min(most, head_dim)


def rms_norm(draw: Draw) -> Call:
    x = _rows(draw, draw.pick("width", 1, 77, 576, 2048, 9000))
    weight = _gains(draw, x.shape[-1], draw.option("weight_dtype", x.dtype, F32))
    return Call(decode.rms_norm, (x, weight), {"eps": draw.option("eps", None, 1e-5, 0.0)})


def add(draw: Draw) -> Call:
    x = _rows(draw, draw.size("width", 3000))
    options = {"factor": draw.option("factor", None, 0.3, -7.0)}
    return Call(decode.add, (x, draw.floats(x.shape, x.dtype)), options)


def gate(draw: Draw) -> Call:
    run = draw.option("run", None, None, 1, 3, 8)
    x = _rows(draw, 2 * draw.size("width", 3000, step=run or 1), sigma=4)
    return Call(decode.gate, (x,), {"run": run})


def embed(draw: Draw) -> Call:
    shape = draw.size("vocabulary", 70), draw.size("width", 3000)
    table = draw.floats(shape, draw.pick("dtype", *HALVES))
    ids = padded_indices(draw, draw.leading(draw.size("tokens", 40, may_be_empty=True)), len(table))
    return Call(decode.embed, (ids, table), {"factor": draw.option("factor", None, 11.3)})


def split_heads(draw: Draw) -> Call:
    heads, kv_heads = draw.size("heads", 9), draw.size("kv_heads", 3)
    head_dim = draw.pick("head_dim", 2, 48, 64, 128, 250)
    batch, tokens = draw.size("batch", 3), draw.size("tokens", 20, may_be_empty=True)
    shape = batch, tokens, (heads + 2 * kv_heads) * head_dim
    qkv, options = draw.floats(shape, draw.pick("dtype", *HALVES)), _head_norms(draw, head_dim)
    options["rope_dim"] = rope_dim = _rope_dim(draw, head_dim)
    if draw.pick("rope", True, True, False):
        options["rope"] = tuple(draw.gaussian((2, tokens + 9, (rope_dim or head_dim) // 2)))
        options["starts"] = draw.indices((batch,), 10)
    return Call(decode.split_heads, (qkv, heads, kv_heads), options, None)


def sample(draw: Draw) -> Call:
    logits = _rows(draw, draw.size("vocabulary", 20000), 6, sigma=3, dtypes=FLOATS)
    has_positions = draw.option("positions", False, True)
    options = {
        "temperature": draw.option("temperature", None, 0.01, 0.7, 1.0, 5.0),
        "top_k": draw.option("top_k", None, None, 1, 5, 99),
        "top_p": draw.option("top_p", None, None, 0.1, 0.9),
        "seed": draw.option("sampling_seed", None, 1, (1 << 64) - 1),
        "positions": draw.indices(logits.shape[:-1], 1 << 20) if has_positions else None,
    }
    for name, (dtypes, values) in _ROW_SETTINGS.items():
        dtype = draw.option(f"{name}_of_rows", None, None, *dtypes)
        if dtype is not None:
            most = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else np.inf
            choices = np.array([value for value in values if value <= most], dtype)
            options[name] = draw.random.choice(choices, logits.shape[:-1])
    return Call(decode.sample, (logits,), options)


def _layers(draw: Draw, dtype: np.dtype, shapes: dict[str, tuple[int, int]]) -> dict[str, Any]:
    """A block's matrices, with their biases and its factor."""
    stored = draw.option("weights", "nvfp4", "nvfp4", "plain")
    layers = {name: draw.matrix(*shape, stored, dtype) for name, shape in shapes.items()}
    if draw.option("biases", False, True):
        layers |= {f"{name}_bias": draw.gaussian(shape[:1]) for name, shape in shapes.items()}
    return layers | {"factor": draw.option("factor", 1.0, 0.7)}


def _residual(draw: Draw, x: np.ndarray) -> dict[str, Any]:
    has_own = draw.option("residual", False, True)
    return {"residual": draw.floats(x.shape, x.dtype) if has_own else None}


def mlp(draw: Draw) -> Call:
    hidden, inner = draw.pick("hidden", 64, 208), draw.size("intermediate", 400, step=BLOCK)
    x = _rows(draw, hidden, 20)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    block = decode.Mlp(_gains(draw, hidden), **_layers(draw, x.dtype, shapes))
    return Call(decode.mlp, (x, block), _residual(draw, x))


def attention(draw: Draw) -> Call:
    tokens, hidden = draw.pick("tokens", 1, 1, 1, 3, 7), draw.pick("hidden", 64, 208)
    into = held(draw, tokens, (32, 64))
    heads = into.kv_heads * draw.pick("group", 1, 3)
    q, kv = (heads * into.head_dim, hidden), (into.kv_heads * into.head_dim, hidden)
    layers = _layers(draw, into.dtype, {"q": q, "k": kv, "v": kv, "o": (hidden, q[0])})
    layers |= _head_norms(draw, into.head_dim) | scoring(draw, heads)
    rope_dim = _rope_dim(draw, into.head_dim)
    block = decode.Attention(_gains(draw, hidden), heads=heads, rope_dim=rope_dim, **layers)
    x = draw.floats((into.batch, tokens, hidden), into.dtype)
    options = _residual(draw, x)
    if draw.pick("rope", True, True, False):
        pairs = (rope_dim or into.head_dim) // 2
        options["rope"] = tuple(draw.gaussian((2, into.capacity, pairs), sigma=0.7))
    return Call(decode.attention, (x, block, into.cache), options)


_ALL = rms_norm, add, gate, embed, split_heads, sample, mlp, attention
MAKERS = {f"decode.{make.__name__}": make for make in _ALL}
