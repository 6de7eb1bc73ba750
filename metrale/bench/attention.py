"""The cases that time a TurboQuant or a plain KV cache."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .. import reference, runtime, turboquant
from ..common.arrays import Array
from ..reference.attention.mask import FULL
from ..reference.attention.order import chains_of
from ..reference.floats import BF16, F16
from .host import EAGER_CALLS, eager, host_gaussian, twin
from .kernels import Result, copy_result, gaussian, product_result, require_same
from .timing import graph_microseconds, input_sets

FORMATS: dict[str, int | str] = {
    "4bit": 4,
    "3bit": 3,
    "2bit": 2,
    "qjl": "qjl",
    "bf16": 16,
    "fp16": 16,
}
_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_CHECKED_TOKENS = 200
_CHECKED_PROMPT = 512
_SMALL_APPENDS = 4  # to each cache in a replay, so that groups are encoded at their usual rate


def _gaussian(kind: str, seed: int, *shape: int) -> Array:
    return gaussian(seed, *shape).astype(F16 if kind == "fp16" else BF16)


def _empty(kind: str, capacity: int, batch: int = 1, head_dim: int = _HEAD_DIM) -> turboquant.Cache:
    return turboquant.Cache(batch, _KV_HEADS, head_dim, capacity, bits=FORMATS[kind], device="cuda")


def _filled(kind: str, batch: int, length: int, head_dim: int, seed: int) -> turboquant.Cache:
    cache, shape = _empty(kind, length, batch, head_dim), (batch, length, _KV_HEADS, head_dim)
    cache.append(_gaussian(kind, 2 * seed, *shape), _gaussian(kind, 2 * seed + 1, *shape))
    return cache


def attend(kind: str, batch: int, length: int, head_dim: int = _HEAD_DIM) -> Result:
    """One query token for each request."""
    first = _filled(kind, batch, length, head_dim, 0)
    others = (_filled(kind, batch, length, head_dim, i) for i in range(1, input_sets(first.nbytes)))
    q = _gaussian(kind, 99, batch, 1, _HEADS, head_dim)
    out = turboquant.attend(q, first)

    # The twin is given the last request's last head.
    ratio, one = _HEADS // _KV_HEADS, first.layout._replace(batch=1, kv_heads=1)
    head = reference.turboquant.Cache(one, q.dtype)
    head.lengths[0] = length
    for name, view in head.used(0).items():
        view[...] = first.used()[-1][name][-1:].get()
    if "held" in head.storage:
        head.storage["held"][:] = 0, length
    gpu, chains = runtime.current_gpu(), chains_of(_KV_HEADS)
    expected, _ = reference.attention.attend(
        q.get()[-1, :, -ratio:], head, head.requests(1), mask=FULL, gpu=gpu, chains=chains
    )
    require_same(out.get()[-1, :, -ratio:], expected)

    us = graph_microseconds([partial(turboquant.attend, q, c, out=out) for c in (first, *others)])
    return product_result(us, first.bytes_used + 2 * q.nbytes, 2 * q.size * length)


def _appends(
    kind: str, length: int, operation: Callable[[turboquant.Cache, Array, Array], object]
) -> tuple[float, float]:
    """The time of an operation that appends so many tokens, and the bytes that it moves."""
    shape, count = (1, length, _KV_HEADS, _HEAD_DIM), input_sets(4 * length * _KV_HEADS * _HEAD_DIM)
    repeats = _SMALL_APPENDS if length < _CHECKED_TOKENS else 1
    held = _CHECKED_TOKENS if length < _CHECKED_TOKENS else 0
    caches = [_empty(kind, held + repeats * length) for _ in range(max(count, 16))]
    inputs = [[_gaussian(kind, 2 * i + side, *shape) for side in range(2)] for i in range(count)]
    prompt = _gaussian(kind, 99, 1, _CHECKED_TOKENS, _KV_HEADS, _HEAD_DIM)

    def restart() -> None:
        for cache in caches:
            cache.reset()
            cache.append(prompt[:, :held], prompt[:, :held])

    restart()
    checked, before = caches[0].to("cpu"), caches[0].bytes_used
    operation(caches[0], *inputs[0])
    checked.append(*(side[:, :_CHECKED_TOKENS].get() for side in inputs[0]))
    compared = np.s_[:, : _CHECKED_TOKENS // 2] if length > _CHECKED_TOKENS else np.s_[:]
    for actual, expected in zip(caches[0].decode(), checked.decode(), strict=True):
        require_same(actual[compared].get(), expected[compared])
    moved = 2 * inputs[0][0].nbytes + caches[0].bytes_used - before

    calls = [partial(operation, cache, *inputs[i % count]) for i, cache in enumerate(caches)]
    return graph_microseconds(calls * repeats, before=restart), moved


def append(kind: str, length: int) -> Result:
    return copy_result(*_appends(kind, length, turboquant.Cache.append))


def chunk(kind: str, length: int) -> Result:
    """A causal chunk, which attends and appends."""
    q = _gaussian(kind, 98, 1, length, _HEADS, _HEAD_DIM)
    out = runtime.cupy().empty_like(q)
    _check_start_of_prompt(kind, q)
    us, moved = _appends(
        kind, length, lambda cache, k, v: turboquant.attend(q, cache, k=k, v=v, out=out)
    )
    return product_result(us, moved + 2 * q.nbytes, q.size * length)


def _check_start_of_prompt(kind: str, q: Array) -> None:
    """The twin is given one KV head's first tokens, which take the same chains as in any pool."""
    length, ratio = q.shape[1], _HEADS // _KV_HEADS
    k, v = (_gaussian(kind, seed, 1, length, _KV_HEADS, _HEAD_DIM) for seed in range(2))
    cache = _empty(kind, length)
    found = turboquant.attend(q, cache, k=k, v=v)[:, :_CHECKED_PROMPT, :ratio]
    head = reference.turboquant.Cache(cache.layout._replace(kv_heads=1), q.dtype)
    k, v = (side[:, :_CHECKED_PROMPT, :1].get() for side in (k, v))
    start = q[:, :_CHECKED_PROMPT, :ratio].get()
    expected, _ = reference.turboquant.attend(start, head, k=k, v=v, gpu=runtime.current_gpu())
    require_same(found.get(), expected)


def eager_step(kind: str, length: int) -> Result:
    """A decoding step, which attends and appends."""
    cache = _filled(kind, 1, length, _HEAD_DIM, 0).to("cuda", capacity=length + EAGER_CALLS)
    q, k = (_gaussian(kind, 0, 1, 1, heads, _HEAD_DIM) for heads in (_HEADS, _KV_HEADS))
    return eager(partial(turboquant.attend, q, cache, k=k, v=k))


def twin_attend(kind: str, length: int) -> Result:
    cache = turboquant.Cache(1, _KV_HEADS, _HEAD_DIM, length, bits=FORMATS[kind])
    cache.append(*(host_gaussian(seed, 1, length, _KV_HEADS, _HEAD_DIM) for seed in range(2)))
    return twin(partial(turboquant.attend, host_gaussian(2, 1, 1, _HEADS, _HEAD_DIM), cache))
