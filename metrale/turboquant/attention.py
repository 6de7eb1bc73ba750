"""Attention over a cache."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import DTypeLike

from ..attention import forward
from ..attention.inputs import Options
from ..attention.output import checked_scale, wanted
from ..common import arrays
from ..common.arrays import Array
from ..kv import checks
from ..kv.view import Requests
from ..reference.attention.mask import CAUSAL, FULL
from .cache import Cache

_NAME = "turboquant.attend"


def attend(
    q: Array,
    cache: Cache,
    *,
    k: Array = None,
    v: Array = None,
    counts: Array = None,
    scale: float | None = None,
    return_lse: bool = False,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Any:
    """softmax(scale * q @ K.T) @ V for q [batch, tokens, heads, head_dim], in q's shape.

    k, v: the queries' own tokens. They are appended, and each query sees those up to its own.
        Without them, every query sees the whole cache.
    counts: [batch], how many of the k and v each request has. Later queries give zeros.
    scale: 1 / sqrt(head_dim) by default.
    return_lse: also return the scores' log-sum-exp, float32 [batch, tokens, heads], for `merge`.
    dtype: of the output; q's by default.

    Head h reads KV head h // (heads // kv_heads). No tokens give zeros and minus infinity.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"{_NAME}: cache is a {arrays.type_name(cache)}; it must be a Cache")
    layout, device, new = cache.layout, cache.device_id, None
    if k is not None or v is not None:
        new = cache.checked_tokens(_NAME, k, v, counts)
    elif counts is not None:
        raise ValueError(f"{_NAME}: counts is given without k and v")
    decided = cache.dtype
    if new is not None and layout.format.has_dtype:
        decided = cache.dtype_for(new.k)
    q = checks.tokens(f"{_NAME}: q", q, decided, device, checks.PADDED)
    tokens, heads = q.shape[1] if new is None else new.k.shape[1], q.shape[2]
    arrays.require_shape(f"{_NAME}: q", q.shape, (layout.batch, tokens, heads, layout.head_dim))
    checks.require_gqa(f"{_NAME}: q", heads, layout.kv_heads)
    options = Options(checked_scale(_NAME, scale, layout.head_dim), FULL if new is None else CAUSAL)
    result = wanted(_NAME, q.shape, q.dtype, dtype, out, device)

    view = cache.view(decided or cache.dtype_for(q))
    change: AbstractContextManager[Requests]
    if new is None:
        change = nullcontext(cache.requests(tokens))
    else:
        change = cache.growing(_NAME, tokens, view.dtype, new.counts)
    with change as requests:
        output, lse = forward.run(view, requests, q, new, options, result, has_lse=return_lse)
        output = arrays.deliver(output, result.out)
    return (output, lse) if return_lse else output
