"""The cases that time a decoder, with random weights and a BF16 cache."""

import time
from functools import lru_cache, partial

import numpy as np

from .. import decode, models, turboquant
from ..common.arrays import Array
from ..decode.projections import moved
from ..models.decoder import Layer, Weights
from ..reference.floats import BF16, F32
from .host import EAGER_CALLS, eager
from .kernels import Result, gaussian, product_result, require_same, weight
from .timing import graph_microseconds, input_sets

SHAPES = {"llama-1b": (2048, 64, 8192, 16), "llama-8b": (4096, 128, 14336, 32)}
"""The hidden size, the head size, the MLP's width and the layers."""
_HEADS, _KV_HEADS, _VOCABULARY = 32, 8, 128256
_SPARE_TOKENS, _WARM_TOKENS, _TIMED_TOKENS = 64, 8, 64


def block(kind: str, length: int, batch: int = 1, *, has_mlp: bool = False) -> Result:
    """One step of an attention block, or of a whole layer."""
    attention, mlp = _layer(kind)
    heads, capacity = (_KV_HEADS, attention.head_dim), length + _SPARE_TOKENS
    x, earlier = gaussian(0, batch, attention.hidden), gaussian(1, batch, length - 1, *heads)

    def step(x: Array, blocks: list, cache: turboquant.Cache, rope: tuple[Array, Array]) -> Array:
        y = decode.attention(x, blocks[0], cache, rope=rope)
        return decode.mlp(y, blocks[1]) if has_mlp else y

    blocks = [attention, mlp][: 1 + has_mlp]
    weight_bytes = sum(each.nbytes for each in blocks)
    sets = range(input_sets(weight_bytes))
    caches = [turboquant.Cache(batch, *heads, capacity, bits=16, device="cuda") for _ in sets]
    rope = decode.rope_tables(capacity, attention.head_dim, device="cuda")
    calls = [partial(step, x, [each.to("cuda") for each in blocks], c, rope) for c in caches]

    def refill() -> None:
        for cache in caches:
            cache.reset()
            cache.append(earlier, earlier)

    refill()
    twin = step(x.get(), blocks, caches[0].to("cpu"), (rope[0].get(), rope[1].get()))
    require_same(calls[0]().get(), twin)
    us = graph_microseconds(calls, before=refill)
    return product_result(us, weight_bytes + 2 * earlier.nbytes, 0)


def eager_layer(kind: str, length: int) -> Result:
    attention, mlp = _layer(kind)
    attention, mlp = attention.to("cuda"), mlp.to("cuda")
    heads = _KV_HEADS, attention.head_dim
    x, earlier = gaussian(0, 1, attention.hidden), gaussian(1, 1, length, *heads)
    cache = turboquant.Cache(1, *heads, length + EAGER_CALLS, bits=16, device="cuda")
    cache.append(earlier, earlier)
    rope = decode.rope_tables(cache.capacity, attention.head_dim, device="cuda")
    return eager(lambda: decode.mlp(decode.attention(x, attention, cache, rope=rope), mlp))


def model(kind: str, length: int) -> Result:
    """A token of `generate` after a prompt of this length, by the host's clock."""
    attention, mlp = _layer(kind)
    hidden, head_dim, _, layers = SHAPES[kind.partition("/")[2]]
    sizes = _VOCABULARY, hidden, layers, _HEADS, _KV_HEADS, head_dim
    config = models.Config("llama", *sizes, max_positions=1 << 20)
    table, norm = gaussian(0, _VOCABULARY, hidden), gaussian(1, hidden)
    stack = [Layer(attention.to("cuda"), mlp.to("cuda")) for _ in range(layers)]
    whole = models.Model(config, Weights(table, stack, norm, table, "nvfp4" in kind), "bf16")
    stream = whole.stream(np.arange(length) % _VOCABULARY, max_tokens=_WARM_TOKENS + _TIMED_TOKENS)
    times = [time.perf_counter() for _ in stream]
    us = (times[-1] - times[-1 - _TIMED_TOKENS]) * 1e6 / _TIMED_TOKENS
    layer_bytes = attention.nbytes + mlp.nbytes + 4 * length * _KV_HEADS * head_dim
    return product_result(us, layers * layer_bytes + table.nbytes, 0)


@lru_cache(maxsize=1)
def _layer(kind: str) -> tuple[decode.Attention, decode.Mlp]:
    """On the host. `kind` is the weights' format and the shape, as in "nvfp4/llama-8b"."""
    form, _, shape = kind.partition("/")
    hidden, head_dim, inner, _ = SHAPES[shape]
    wide, narrow, norm = _HEADS * head_dim, _KV_HEADS * head_dim, np.ones(hidden, F32)
    sizes = [(wide, hidden), (narrow, hidden), (narrow, hidden), (hidden, wide)]
    sizes += [(inner, hidden), (inner, hidden), (hidden, inner)]
    matrices = [
        moved(weight(form, (gaussian(seed, n, k).astype(F32) * k**-0.5).astype(BF16)), None)
        for seed, (n, k) in enumerate(sizes)
    ]
    return decode.Attention(norm, *matrices[:4], heads=_HEADS), decode.Mlp(norm, *matrices[4:])
