"""Calls of `metrale.turboquant`."""

from typing import NamedTuple

import numpy as np

from ... import turboquant
from ...common import arrays
from ...common.arrays import FLOATS, HALVES
from ...reference.floats import F32, round_to
from .draw import Built, Call, Draw


class Held(NamedTuple):
    """A cache that holds some tokens already, and has room for more."""

    cache: Built
    batch: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype
    capacity: int


def held(draw: Draw, room: int, head_dims: tuple[int, ...] = (32, 64, 80, 128)) -> Held:
    bits, dtype = draw.pick("bits", 4, 3, 2, "qjl", 16), draw.pick("dtype", *HALVES)
    batch, kv_heads = draw.size("batch", 3), draw.pick("kv_heads", 1, 2, 3)
    head_dim = draw.pick("head_dim", *head_dims)
    length = draw.size("length", 900 // (batch * kv_heads), may_be_empty=True)
    k, v = (draw.floats((batch, length, kv_heads, head_dim), dtype) for _ in range(2))
    counts = [length, *draw.random.randint(0, length + 1, batch - 1).tolist()]
    sizes = batch, kv_heads, head_dim, max(1, length + room + draw.one_of(0, 0, 37))
    seed = draw.option("cache_seed", 0, 1, 1 << 40)

    def build(device: str, is_dirty: bool) -> turboquant.Cache:
        cache = turboquant.Cache(*sizes, bits=bits, dtype=dtype, seed=seed, device=device)
        site = arrays.parse_device("device", device)
        if is_dirty:  # an earlier request has left NaN in every slot
            nans = np.full((batch, cache.capacity, kv_heads, head_dim), np.nan)
            stale = arrays.moved(round_to(nans, dtype), site)
            cache.append(stale, stale)
            cache.reset()
        cache.append(arrays.moved(k, site), arrays.moved(v, site), counts=counts)
        return cache

    return Held(Built(build), batch, kv_heads, head_dim, dtype, sizes[-1])


def _chunk(draw: Draw, into: Held, tokens: int) -> dict[str, np.ndarray | None]:
    shape = into.batch, tokens, into.kv_heads, into.head_dim
    counts = draw.indices((into.batch,), tokens + 1, may_stray=False)
    return {
        "k": draw.floats(shape, into.dtype),
        "v": draw.floats(shape, into.dtype),
        "counts": counts if draw.option("counts", False, True) else None,
    }


def append(draw: Draw) -> Call:
    tokens = draw.size("tokens", 140, may_be_empty=True)
    into = held(draw, tokens)
    return Call(turboquant.Cache.append, (into.cache,), _chunk(draw, into, tokens), None)


def decode(draw: Draw) -> Call:
    return Call(turboquant.Cache.decode, (held(draw, 0).cache,), {}, None)


def attend(draw: Draw) -> Call:
    tokens, group = draw.pick("tokens", 1, 1, 1, 3, 18, 90), draw.pick("group", 1, 3, 4)
    into = held(draw, tokens)
    q = draw.floats((into.batch, tokens, into.kv_heads * group, into.head_dim), into.dtype)
    chunk = _chunk(draw, into, tokens)
    options = {
        "scale": draw.option("scale", None, None, 1.0, -0.05),
        "return_lse": draw.option("return_lse", None, True),
        "dtype": draw.option("result_dtype", None, F32),
    }
    options |= chunk if draw.option("appends", False, True) else {}
    return Call(turboquant.attend, (q, into.cache), options)


def merge(draw: Draw) -> Call:
    rows = draw.size("parts", 70), draw.size("queries", 30, may_be_empty=True)
    outputs = draw.floats((*rows, draw.size("head_dim", 200)), draw.pick("dtype", *FLOATS))
    lses = draw.floats(rows, F32, sigma=8)
    is_empty = draw.random.random_sample(rows) < draw.option("empty_share", 0, 0, 0.3, 0.9)
    lses[is_empty], outputs[is_empty] = -np.inf, np.nan
    return Call(
        turboquant.merge, (outputs, lses), {"dtype": draw.option("result_dtype", None, F32)}
    )


MAKERS = {f"turboquant.{make.__name__}": make for make in (append, decode, attend, merge)}
