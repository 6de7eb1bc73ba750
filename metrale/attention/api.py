"""Attention for a packed batch."""

from typing import Any

from numpy.typing import DTypeLike

from ..common import arrays
from ..common.arrays import Array
from ..kv import Batch, Pool, checks
from ..kv.pool import checked_batch
from . import forward
from .inputs import checked_options
from .output import wanted

_NAME = "attention.attend"


def attend(
    q: Array,
    pool: Pool,
    batch: Batch,
    *,
    k: Array = None,
    v: Array = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array = None,
    scale: float | None = None,
    return_lse: bool = False,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Any:
    """Causal attention for packed queries q [tokens, heads, head_dim], in q's shape.

    k, v: [tokens, kv_heads, head_dim], the queries' own. They are written to the pool first.
        Without them, the pool must hold those tokens already.
    window: a query sees its own token and the window - 1 before it.
    softcap: a score becomes softcap * tanh(score / softcap).
    sinks: [heads], a further score for each head that has no value, and is not scaled or capped.
    scale: 1 / sqrt(head_dim) by default.
    return_lse: also return the log-sum-exp of the scores and the sink, float32 [tokens, heads].
    dtype: of the output; q's by default.

    Head h reads KV head h // (heads // kv_heads). Tokens of no request give zeros.
    """
    if not isinstance(pool, Pool):
        raise TypeError(f"{_NAME}: pool is a {arrays.type_name(pool)}; it must be a kv.Pool")
    device = pool.device_id
    q = checks.tokens(f"{_NAME}: q", q, pool.dtype, device, checks.PACKED)
    new = None if k is None and v is None else pool.checked_tokens(_NAME, k, v)
    tokens, heads = len(q if new is None else new.k), q.shape[1]
    arrays.require_shape(f"{_NAME}: q", q.shape, (tokens, heads, pool.head_dim))
    checks.require_gqa(f"{_NAME}: q", heads, pool.kv_heads)
    options = checked_options(_NAME, q.shape[1:], device, scale, window, softcap, sinks)
    result, view = wanted(_NAME, q.shape, q.dtype, dtype, out, device), pool.view(q)
    requests = checked_batch(_NAME, batch).requests(_NAME, view, tokens, options.mask, bool(new))
    output, lse = forward.run(view, requests, q, new, options, result, has_lse=return_lse)
    if new:
        pool.written()
    output = arrays.deliver(output, result.out)
    return (output, lse) if return_lse else output
