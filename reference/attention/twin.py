"""Attention over a view of a KV cache. decode.py and prefill.py have the order of each kernel."""

import numpy as np
from numpy.typing import DTypeLike

from ..floats import F32
from ..gpu import H100, Gpu
from ..kv.view import ExactTokens, View
from . import decode, plans, prefill
from .mask import CAUSAL, FULL, Mask
from .plans import Plan, PromptPlan
from .request import Request
from .softmax import Partial, empty_partial, factor_of, merge_partials, results


@np.errstate(all="ignore")
def attend(
    q: np.ndarray,
    cache: View,
    *,
    k: np.ndarray | None = None,
    v: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    mask: Mask | None = None,
    scale: float | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
    plan: Plan | PromptPlan | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [batch, tokens, heads, head_dim] and its log-sum-exp. Appends k and v if given.

    mask: by default causal with k and v, and full without.
    plan: replaces the usual one, so that a part of a larger cache can be followed by itself.
        The sums still follow the rule of `gpu`.
    """
    layout, form = cache.layout, cache.layout.format
    _, tokens, heads, head_dim = q.shape
    output = np.zeros(q.shape, q.dtype if dtype is None else dtype)
    lse = np.full(q.shape[:-1], -np.inf, F32)
    mask = mask or (FULL if k is None else CAUSAL)
    plan = plan or plans.plan(layout, max(tokens, 1), heads // layout.kv_heads, gpu=gpu)
    factor = factor_of(head_dim**-0.5 if scale is None else scale)

    befores = cache.lengths.tolist()
    rings = {number: ExactTokens(cache, number) for number in range(layout.batch) if form.has_ring}
    if k is not None and v is not None:
        cache.append(k, v, counts=counts, gpu=gpu)
        for number, exact in rings.items():
            exact.extend(*(form.rows_of(side[number], cache.dtype) for side in (k, v)))

    for number, (before, length) in enumerate(zip(befores, cache.lengths.tolist(), strict=True)):
        ends = mask.ends(before, length, tokens)
        if count := len(ends):
            request = Request(cache, number, length, rings.get(number), mask, factor, gpu)
            whole = _attend(q[number, :count], ends, request, plan)
            rows, lse[number, :count] = results(whole, output.dtype)
            output[number, :count] = rows[..., :head_dim]
    return output, lse


def _attend(q: np.ndarray, ends: np.ndarray, request: Request, plan: Plan | PromptPlan) -> Partial:
    """For one request's queries [tokens, heads, head_dim]."""
    form, kv_heads = request.view.layout.format, request.view.layout.kv_heads
    tokens, ratio = len(q), q.shape[1] // kv_heads
    by_head = form.rows_of(q, request.view.dtype).reshape(kv_heads, ratio, tokens, -1)
    rows, ends = by_head.swapaxes(1, 2).reshape(kv_heads, tokens * ratio, -1), ends.repeat(ratio)
    whole = empty_partial(rows.shape)

    if isinstance(plan, PromptPlan):
        pieces = prefill.partials(rows, ends, request, plan)
    else:
        pieces = decode.partials(rows, ends, request, plan)
    for heads, some, partials in pieces:
        for field, value in zip(whole, merge_partials(partials, plan.merge_lanes), strict=True):
            field[heads, some] = value

    def by_token(field: np.ndarray) -> np.ndarray:
        split = field.reshape(kv_heads, tokens, ratio, *field.shape[2:]).swapaxes(0, 1)
        return split.reshape(tokens, kv_heads * ratio, *field.shape[2:])

    return Partial(*map(by_token, whole))
