"""Attention for arguments that have been checked."""

from .. import reference, runtime
from ..common.arrays import Array
from ..kv import kernels
from ..kv.view import PackedTokens, View, as_rows
from ..reference.attention import Mask, PromptPlan, plans
from ..reference.attention.prefill import gain_of
from ..reference.attention.softmax import factor_of
from ..runtime.structs import zeroed
from . import decode, prefill
from .inputs import Batch, Inputs, PackedBatch, PackedMask
from .output import Wanted
from .partials import new_partials
from .split_kv import L2Prefetch, MergeSplitsParams

_NO_TOKENS = zeroed(PackedTokens)


def run(
    view: View,
    batch: Batch,
    mask: Mask,
    scale: float,
    result: Wanted,
    *,
    has_lse: bool = False,
    upcoming: tuple[int, int] = (0, 0),
) -> tuple[Array, Array]:
    """Appends the batch's new tokens, and gives the output and perhaps its log-sum-exp.

    upcoming: the address and the size of what the next kernel will read.
    """
    q, lengths, new = batch
    if view.device is None:
        options = {} if new is None else new._asdict()
        options |= {"mask": mask, "scale": scale, "dtype": result.dtype}
        return reference.attention.attend(q, view.twin(), gpu=runtime.current_gpu(), **options)
    requests, tokens, heads, _ = q.shape
    if not tokens:
        return result.on_gpu(view.device, has_lse)[:2]

    target, form, ratio = view.target(), view.layout.format, heads // view.layout.kv_heads
    plan = plans.plan(view.layout, tokens, ratio, gpu=target.gpu)
    dense, factor = None, factor_of(scale)
    if isinstance(plan, PromptPlan):
        dense = prefill.DenseSource(view, target, plan, lengths)
        sizes = dense.requests, tokens, ratio
        launches = prefill.launches(target, plan, *sizes, result.dtype, bool(factor < 0))
        factor = gain_of(factor, view.dtype)
    else:
        launches = decode.launches(target, plan, tokens, ratio)
    q, queries = as_rows(q, view.dtype, form.width), requests * tokens * heads
    _workspace, partials = new_partials(queries, launches.max_splits, form.width, view.device)
    # One new token pushes nothing that it sees out of a ring. More must wait to enter it.
    delays_ring = new is not None and form.has_ring and tokens > 1
    # Without a merge, results are written while the inputs are still being read.
    writes_early = launches.merge is None
    keeps_new = delays_ring or (form.has_ring and writes_early)
    read_last = q if writes_early else None, *(new[:2] if new and keeps_new else ())
    output, lse, packed_output = result.on_gpu(view.device, has_lse, *read_last)

    new_tokens = _NO_TOKENS
    if new is not None:
        appended = kernels.append(view, target, lengths.address, new, advances_ring=not delays_ring)
        new_tokens = appended.tokens
    packed = PackedBatch(q.data.ptr, lengths.address, new_tokens, requests, tokens)
    packed_mask = PackedMask(*mask)
    work = Inputs(view.packed, packed, packed_mask, float(factor)), launches.plan, partials
    if dense:
        for rows in dense.filled(skips_idle=mask.is_causal):
            launches.attention(prefill.PrefillParams(dense.descriptors, rows, *work, packed_output))
    else:
        launches.attention(decode.DecodeParams(*work))
    if launches.merge:
        splits = launches.plan, heads, launches.exact_splits, partials
        launches.merge(
            MergeSplitsParams(packed, packed_mask, *splits, packed_output, L2Prefetch(*upcoming))
        )
    if delays_ring:
        kernels.advance_ring(target, appended)
    return output, lse
