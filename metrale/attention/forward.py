"""Attention for arguments that have been checked."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import Array
from ..kv import kernels
from ..kv.view import NO_TOKENS, NewTokens, Requests, Target, View, as_rows
from ..reference.attention.plans import Workload, plans
from ..reference.kv.batch import packed
from ..runtime.structs import zeroed
from .decode import Decode
from .inputs import Inputs, Options, PackedRouting, scoring
from .output import Wanted
from .partials import Merge, Partials
from .prefill import Prefill

_NO_WORKSPACE = None, [zeroed(Partials)]


def run(
    view: View,
    requests: Requests,
    q: Array,
    new: NewTokens | None,
    options: Options,
    result: Wanted,
    *,
    has_lse: bool = False,
    upcoming: tuple[int, int] = (0, 0),
) -> tuple[Array, Array]:
    """Writes the new tokens, and gives the output for q [..., heads, head_dim] and perhaps its lse.

    upcoming: the address and the size of what the next kernel will read.
    """
    store, (scale, mask, softcap, sinks) = view.store, options
    if store.device is None:
        return _on_host(view, requests, q, new, options, result.dtype)
    if not requests.tokens or not requests.size:
        return result.of_no_tokens(store.device)

    target, form = view.target(), store.geometry.format
    # A request that is too long for its table counts as having its new tokens.
    reach = min(max(requests.capacity, requests.most_tokens), mask.window)
    ratio = q.shape[-2] // store.geometry.kv_heads
    work = Workload(requests.size, requests.tokens, ratio, reach, requests.counters is not None)
    launches, merge, routing = _launches(target, work, bool(softcap), result.dtype)
    q = as_rows(q, view.dtype, form.width)
    # The prefill kernel writes results while it reads, and a ring takes new tokens last.
    prefill = launches[0] if isinstance(launches[0], Prefill) else None
    read_last = (q if prefill else None, sinks, *(new[:2] if new and form.has_ring else ()))
    output, lse, results = result.on_gpu(store.device, has_lse, *read_last)
    _workspace, partials = merge.workspace() if merge else _NO_WORKSPACE
    expanded = prefill.expansion.workspace() if prefill and prefill.expansion else None

    appended = new and kernels.append(view, target, requests, new)
    fresh = appended.tokens if appended else NO_TOKENS
    addresses, (seen, cap, factor) = (
        (q.data.ptr, arrays.address(sinks)),
        scoring(scale, mask, softcap),
    )
    inputs = Inputs(store.packed, requests.packed, fresh, *addresses, seen, cap, factor, routing)
    for launch, own in zip(launches, partials, strict=True):
        launch(store, inputs, own, results, expanded)
    if merge:
        merge(inputs, partials[0], results, upcoming)
    if appended:
        appended.finish()
    return output, lse


def _on_host(
    view: View,
    requests: Requests,
    q: Array,
    new: NewTokens | None,
    options: Options,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    k, v = map(packed, new[:2]) if new else (None, None)
    rest: dict[str, Any] = options._asdict() | {"dtype": dtype, "gpu": runtime.current_gpu()}
    twin = view.twin()
    output, lse = reference.attention.attend(packed(q), twin, requests.listed, k=k, v=v, **rest)
    return output.reshape(q.shape), lse.reshape(q.shape[:-1])


class _Launches(NamedTuple):
    kernels: list[Prefill | Decode]
    merge: Merge | None
    routing: PackedRouting


@lru_cache(maxsize=4096)
def _launches(target: Target, work: Workload, has_cap: bool, output: np.dtype) -> _Launches:
    found = plans(target.geometry, work, target.gpu)
    each: list[Prefill | Decode] = []
    if found.prefill:
        each.append(Prefill(target, found.prefill, work, has_cap, output))
    if found.decode:
        each.append(Decode(target, found.decode, work, has_cap))
    rows = [kernel.resident_rows for kernel in each]
    splits = found.decode.splits if found.decode else 0
    merge = Merge(target, work, splits, *rows) if any(rows) else None
    return _Launches(each, merge, PackedRouting(*found.routing))
