"""Attention over a cache. steps.py and prompts.py have the order of each kernel."""

import numpy as np
from numpy.typing import DTypeLike

from ..attention import Part, factor_of, join, nothing, results
from ..floats import F32
from ..gpu import H100, Gpu
from . import prompts, steps
from .cache import Cache, History
from .plans import Plan, PromptPlan, plan


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    cache: Cache,
    *,
    k: np.ndarray | None = None,
    v: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    scale: float | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    cut: Plan | PromptPlan | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [batch, tokens, heads, head_dim] and its log-sum-exp. Appends k and v if given.

    `cut` replaces the plan, so that a part of a larger cache can be followed by itself.
    """
    layout = cache.layout
    _, tokens, heads, head_dim = q.shape
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.full(q.shape[:-1], -np.inf, F32)
    cut = cut or plan(layout, max(tokens, 1), heads // layout.kv_heads, gpu=gpu)
    factor = factor_of(head_dim**-0.5 if scale is None else scale)

    befores = cache.lengths.tolist()
    histories = [History(cache, request) for request in range(layout.batch) if layout.has_pages]
    if k is not None and v is not None:
        cache.append(k, v, counts=counts)
        for request, history in enumerate(histories):
            history.extend(cache.rows_of(k[request]), cache.rows_of(v[request]))

    for request, (before, length) in enumerate(zip(befores, cache.lengths.tolist(), strict=True)):
        seen = np.full(tokens, length) if k is None else np.arange(before, length) + 1
        if len(seen):
            exact = histories[request] if histories else None
            whole = _attend(q[request, : len(seen)], seen, cache, request, exact, cut, factor)
            rows, lse[request, : len(seen)] = results(whole, output.dtype)
            output[request, : len(seen)] = rows[..., :head_dim]
    return output, lse


def _attend(
    q: np.ndarray,
    seen: np.ndarray,
    cache: Cache,
    request: int,
    history: History | None,
    cut: Plan | PromptPlan,
    factor: np.float32,
) -> Part:
    """For one request's queries [tokens, heads, head_dim], each of which sees so many tokens."""
    tokens, kv_heads, width = len(q), cache.layout.kv_heads, cache.layout.width
    group = q.shape[1] // kv_heads
    by_head = cache.rows_of(q).reshape(kv_heads, group, tokens, width).swapaxes(1, 2)
    rows, seen = by_head.reshape(kv_heads, tokens * group, width), seen.repeat(group)
    whole = nothing(rows.shape)

    if isinstance(cut, PromptPlan):
        pieces = prompts.parts(rows, seen, cache, request, history, cut, factor)
    else:
        pieces = steps.parts(rows, seen, cache, request, history, cut, factor)
    for heads, some, parts in pieces:
        for field, value in zip(whole, join(parts, cut.join_lanes), strict=True):
            field[heads, some] = value

    def by_token(field: np.ndarray) -> np.ndarray:
        split = field.reshape(kv_heads, tokens, group, *field.shape[2:]).swapaxes(0, 1)
        return split.reshape(tokens, kv_heads * group, *field.shape[2:])

    return Part(*map(by_token, whole))
