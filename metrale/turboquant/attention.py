"""Attention over a cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..attention.output import Wanted, checked_scale, wanted
from ..attention.partials import new_partials
from ..common import arrays
from ..common.arrays import Array
from ..reference.attention import factor_of
from ..reference.turboquant import PromptPlan, plan
from ..reference.turboquant.layout import QJL
from ..reference.turboquant.prompts import gain_of
from . import checks, kernels, prompts
from .cache import Cache, Chunk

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
    layout, device = cache._layout, cache._device
    chunk = None
    if k is not None or v is not None:
        chunk = cache._checked_chunk(_NAME, k, v, counts)
    elif counts is not None:
        raise ValueError(f"{_NAME}: counts is given without k and v")
    elif cache._is_captured and not cache._is_capturing():
        cache._known_lengths()
    decided = cache._dtype if chunk is None or layout.bits == QJL else cache._dtype_for(chunk.k)
    q = checks.tokens(f"{_NAME}: q", q, decided, device)
    tokens, heads = q.shape[1] if chunk is None else chunk.k.shape[1], q.shape[2]
    arrays.require_shape(f"{_NAME}: q", q.shape, (layout.batch, tokens, heads, layout.head_dim))
    if not heads or heads % layout.kv_heads:
        raise ValueError(
            f"{_NAME}: q has {heads} heads; it needs a multiple of the {layout.kv_heads} KV heads"
        )
    scale = checked_scale(_NAME, scale, layout.head_dim)
    result = wanted(_NAME, q.shape, q.dtype, dtype, out, device)

    with nullcontext() if chunk is None else cache._undone_on_error(tokens):
        output, lse = attend_checked(q, cache, chunk, scale, result, return_lse)
        output = arrays.deliver(output, result.out)
    return (output, lse) if return_lse else output


def attend_checked(
    q: Array,
    cache: Cache,
    chunk: Chunk | None,
    scale: float,
    result: Wanted | None = None,
    has_lse: bool = False,
    upcoming: tuple[int, int] = (0, 0),
) -> tuple[Array, Array]:
    """`upcoming` is the address and the size of what the next kernel will read."""
    result = result or Wanted(q.shape, q.dtype, None)
    held = cache._dtype_for(q if chunk is None or cache.bits == QJL else chunk.k)
    if cache._device is not None:
        return _on_gpu(q, cache, chunk, held, scale, result, has_lse, upcoming)
    gpu = runtime.current_gpu()
    run = partial(reference.turboquant.attend, q, scale=scale, dtype=result.dtype, gpu=gpu)
    if chunk is None:
        return run(cache._twin(held))
    results = run(cache._twin(held), k=chunk.k, v=chunk.v, counts=chunk.counts)
    cache._note(chunk.k, chunk.lengths, held)
    return results


def _on_gpu(
    q: Array,
    cache: Cache,
    chunk: Chunk | None,
    dtype: np.dtype,
    scale: float,
    result: Wanted,
    has_lse: bool,
    upcoming: tuple[int, int],
) -> tuple[Array, Array]:
    site, layout = cache._site(dtype), cache._layout
    batch, tokens, heads, _ = q.shape
    if not tokens:
        return result.on_gpu(site.device, has_lse)[:2]

    group, width = heads // layout.kv_heads, layout.width
    cut = plan(layout, tokens, group, gpu=site.gpu)
    settled, factor = None, factor_of(scale)
    if isinstance(cut, PromptPlan):
        settled = prompts.Settled(cache, site, cut, chunk)
        sizes = settled.requests, tokens, group
        launches = prompts.attention(site, cut, *sizes, result.dtype, bool(factor < 0))
        factor = gain_of(factor, dtype)
    else:
        launches = kernels.attention(site, cut, tokens, group)
    q = checks.as_rows(q, dtype, width)
    _workspace, parts = new_partials(batch * tokens * heads, launches.parts, width, site.device)
    # One new token pushes nothing that it sees out of the ring. More must wait to enter it.
    turns_ring_late = chunk is not None and layout.has_pages and tokens > 1
    # Without parts, results are written while the inputs are still being read.
    writes_early = launches.finish is None
    keeps_chunk = turns_ring_late or (layout.has_pages and writes_early)
    read_last = q if writes_early else None, *(chunk[:2] if chunk and keeps_chunk else ())
    output, lse, results = result.on_gpu(site.device, has_lse, *read_last)

    fresh = 0, 0, 0, tokens
    if chunk is not None:
        chunk = cache._launch_append(chunk, dtype, turns_ring=not turns_ring_late)
        fresh = chunk.k.data.ptr, chunk.v.data.ptr, 0, tokens
    work = q.data.ptr, batch, tokens, chunk is not None, factor, *launches.plan, *parts
    if settled:
        for rows in settled.fillings():
            launches.attend(*rows, cache._argument, *fresh, *work, *results)
    else:
        launches.attend(cache._argument, *fresh, *work)
    if launches.finish:
        requests = cache._storage["requests"].data.ptr
        launches.finish(requests, heads, launches.exact_splits, *work, *results, *upcoming)
    if turns_ring_late:
        kernels.turn_ring(site)(cache._argument, *fresh)
    return output, lse
