"""The whole layer: up with its activation, down and the weighted sum, chained by PDL."""

import math

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, INDEX_TYPES, INT32, Array
from ..formats.global_scale import NO_SCALE, GlobalScale
from ..nvfp4 import input_quantization
from ..nvfp4.quantization import Rule, twin_options
from ..nvfp4.tensor import MAX_EXTENT, Tensor
from ..reference.floats import F32
from ..reference.moe import Plan, Sorted
from . import slots
from .experts import Experts, require_experts, require_fit
from .grouped_gemm import Rows, project
from .routing import MAX_TOP_K
from .slots import Slots


def plan(tokens: int, top_k: int, experts: Experts) -> Plan:
    """What `forward` would run for so many tokens, and the workspace that it would take."""
    require_experts("moe.plan", experts)
    tokens = arrays.integer("moe.plan: tokens", tokens, 1, MAX_EXTENT)
    top_k = arrays.integer("moe.plan: top_k", top_k, 1, MAX_TOP_K)
    device = experts.device_index
    gpu = runtime.current_gpu() if device is None else runtime.gpu_of(device)
    return reference.moe.plan(tokens, top_k, experts.sizes, gpu=gpu)


def forward(
    x: Array | Tensor,
    experts: Experts,
    expert_ids: Array,
    weights: Array,
    *,
    x_recipe: str | None = None,
    x_amax: Array = None,
    x_global_scale: Array = None,
    intermediate_recipe: str | None = None,
    intermediate_amax: Array = None,
    intermediate_global_scale: Array = None,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Array:
    """For each token, the sum over its slots of weight * expert(x).

    x: [..., H], as for `gemm.linear`, whose `x_*` and `dtype` options these are too.
    expert_ids: int32 or int64 [..., top_k]. An id that is none of these experts adds nothing.
    weights: floats [..., top_k].
    intermediate_recipe: also quantise the input of the down projection; the two options after it
        make its global scale static.
    """
    name = "moe.forward"
    x, dtype, device, x_rule = input_quantization.checked(
        name, x, dtype, x_recipe, x_amax, x_global_scale
    )
    require_fit(name, experts, dtype, device)
    sizes, leading = experts.sizes, x.shape[:-1]
    arrays.require_shape("moe.forward: x", x.shape, (*leading, sizes.hidden))
    ids = arrays.array("moe.forward: expert_ids", expert_ids, INDEX_TYPES, 1)
    arrays.require_device("moe.forward: expert_ids", arrays.device_of(ids), device)
    arrays.require_shape("moe.forward: expert_ids", ids.shape, (*leading, ids.shape[-1]))
    weights = arrays.checked("moe.forward: weights", weights, FLOATS, ids.shape, device)
    if ids.shape[-1] > MAX_TOP_K or math.prod(leading) > MAX_EXTENT:
        raise ValueError(
            f"{name}: expert_ids has shape {ids.shape}; "
            f"the limits are 2^28 tokens and a top_k of {MAX_TOP_K}"
        )
    middle_rule = input_quantization.rule_for(
        "moe.forward: intermediate",
        (sizes.intermediate,),
        intermediate_recipe,
        intermediate_amax,
        intermediate_global_scale,
        device,
    )
    out = arrays.checked_out("moe.forward: out", out, x.shape, dtype, device)

    if device is None:
        options = twin_options(x_rule, "x_") | twin_options(middle_rule, "intermediate_")
        gpu = runtime.current_gpu()
        y = reference.moe.forward(x, experts.twin, ids, weights, dtype=dtype, gpu=gpu, **options)
    elif ids.size == 0:
        y = arrays.zeros(x.shape, dtype, device)
    else:
        y = _on_gpu(x, experts, ids, weights, x_rule, middle_rule, out, dtype, device)
    return arrays.deliver(y, out)


def _on_gpu(
    x: Array | Tensor,
    experts: Experts,
    ids: Array,
    weights: Array,
    x_rule: Rule | None,
    middle_rule: Rule | None,
    out: Array,
    dtype: np.dtype,
    device: int,
) -> Array:
    sizes, top_k = experts.sizes, ids.shape[-1]
    tokens, hidden = ids.size // top_k, sizes.padded_hidden
    ids = arrays.dense(ids)
    weights = arrays.dense(arrays.float32s("moe.forward: weights", weights, device))
    x, plain_x = input_quantization.dense(x, hidden)
    out = out if hidden == sizes.hidden else None
    y = arrays.destination(out, x.shape, dtype, device, plain_x, ids, weights)

    chosen = reference.moe.plan(tokens, top_k, sizes, gpu=runtime.gpu_of(device))
    slabs = input_quantization.slabs(x, x_rule, tokens, chosen.slab_tokens, dtype, device)
    for first, slab, scale in slabs:
        parts = [ids, weights, y]
        if len(slab) < tokens:
            parts = [each.reshape(tokens, -1)[first : first + len(slab)] for each in parts]
        _run_slab(chosen, experts, middle_rule, slab, scale, *parts)
    return arrays.narrowed(y, sizes.hidden)


def _run_slab(
    chosen: Plan,
    experts: Experts,
    middle_rule: Rule | None,
    x: Array,
    x_scale: GlobalScale,
    ids: Array,
    weights: Array,
    y: Array,
) -> None:
    sizes, count, device = experts.sizes, ids.size, x.data.device_id
    choices = Slots.of(ids, experts.first_id, sizes.experts)
    if chosen.sorts:
        lengths = {"offsets": sizes.experts + 1, "token ids": count, "sorted rows": count}
        order = Sorted(
            *(runtime.empty((n,), INT32, device, workspace=use) for use, n in lengths.items())
        )
        _, token_ids, rows = order
        groups, unsorted = slots.new_groups(count, sizes, chosen.up, device), None
        slots.sort(choices, order, groups, chosen.up)
    else:
        groups, token_ids, rows, unsorted = None, None, None, choices

    shape = count, sizes.padded_intermediate
    middle = runtime.empty(shape, x.dtype, device, workspace="intermediate")
    if middle_rule is not None:
        # The rows of unused slots are quantised too, and must not set the scale.
        arrays.clear(middle)
    outcome, clamp = experts.activation.upper(), experts.clamp
    up_rows = Rows(groups, token_ids, unsorted, x_is_by_token=True)
    project(chosen.up, outcome, experts.up_stack, x, x_scale, up_rows, middle, clamp=clamp)
    scale = NO_SCALE
    if middle_rule is not None:
        global_scale = runtime.empty((), F32, device)
        scale = middle_rule.settled_for(middle).quantize_input(middle, middle, global_scale)

    results = runtime.empty((count, y.shape[-1]), F32, device, workspace="expert results")
    down_rows = Rows(groups, None, unsorted, routing_is_earlier=True)
    project(chosen.down, "FLOAT32", experts.down_stack, middle, scale, down_rows, results)
    slots.weighted_sum(results, choices, weights, rows, y)
