"""The whole layer: up with its activation, down and the weighted sum, chained by PDL."""

import math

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
from .experts import Experts, require_experts
from .grouped_gemm import Rows, epilogue_for, project
from .routing import MAX_TOP_K
from .slots import Site, Slots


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
    x, dtype, device = input_quantization.checked(name, x, dtype)
    require_experts(name, experts)
    experts.require_fit(name, dtype, device)
    sizes = experts.sizes
    arrays.require_shape(f"{name}: x", x.shape, (*x.shape[:-1], sizes.hidden))
    ids = arrays.array("moe.forward: expert_ids", expert_ids, INDEX_TYPES, 1)
    weights = arrays.array("moe.forward: weights", weights, FLOATS)
    arrays.require_device("moe.forward: expert_ids", arrays.device_of(ids), device)
    arrays.require_device("moe.forward: weights", arrays.device_of(weights), device)
    arrays.require_shape("moe.forward: expert_ids", ids.shape, (*x.shape[:-1], ids.shape[-1]))
    arrays.require_shape("moe.forward: weights", weights.shape, ids.shape)
    if ids.shape[-1] > MAX_TOP_K or math.prod(ids.shape[:-1]) > MAX_EXTENT:
        raise ValueError(
            f"{name}: expert_ids has shape {ids.shape}; "
            f"the limits are 2^28 tokens and a top_k of {MAX_TOP_K}"
        )
    x_shape = input_quantization.shape_if_plain(x)
    x_rule = input_quantization.rule_for(
        "moe.forward: x", x_shape, x_recipe, x_amax, x_global_scale, device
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
        site = Site(dtype, device, runtime.gpu_of(device))
        y = _on_gpu(site, x, experts, ids, weights, x_rule, middle_rule, out)
    return arrays.deliver(y, out)


def _on_gpu(
    site: Site,
    x: Array | Tensor,
    experts: Experts,
    ids: Array,
    weights: Array,
    x_rule: Rule | None,
    middle_rule: Rule | None,
    out: Array,
) -> Array:
    sizes, top_k = experts.sizes, ids.shape[-1]
    tokens, is_padded = ids.size // top_k, sizes.padded_hidden != sizes.hidden
    ids = arrays.dense(ids)
    weights = arrays.dense(arrays.float32s("moe.forward: weights", weights, site.device))
    x, plain_x = input_quantization.dense(x, sizes.padded_hidden)
    y = arrays.destination(
        None if is_padded else out, x.shape, site.dtype, site.device, plain_x, ids, weights
    )

    chosen = reference.moe.plan(tokens, top_k, sizes, gpu=site.gpu)
    for first, slab, scale in input_quantization.slabs(
        x, x_rule, tokens, chosen.slab_tokens, site.dtype, site.device
    ):
        own_ids = (
            ids if len(slab) == tokens else ids.reshape(tokens, top_k)[first : first + len(slab)]
        )
        addresses = (
            weights.data.ptr + 4 * first * top_k,
            y.data.ptr + 2 * first * sizes.padded_hidden,
        )
        _run_slab(site, chosen, experts, slab, scale, own_ids, middle_rule, *addresses)
    return arrays.narrowed(y, sizes.hidden)


def _run_slab(
    site: Site,
    chosen: Plan,
    experts: Experts,
    x: Array,
    x_scale: GlobalScale,
    ids: Array,
    middle_rule: Rule | None,
    weights: int,
    y: int,
) -> None:
    """`weights` and `y` are addresses."""
    sizes, count, device = experts.sizes, ids.size, site.device
    hidden, intermediate = sizes.padded_hidden, sizes.padded_intermediate
    choices = Slots.of(ids, experts.first_id, sizes.experts)
    if chosen.sorts:
        lengths = {"offsets": sizes.experts + 1, "token ids": count, "sorted rows": count}
        order = Sorted(
            *(runtime.empty((n,), INT32, device, workspace=use) for use, n in lengths.items())
        )
        _, token_ids, rows = order
        groups, unsorted = slots.new_groups(site, count, sizes, chosen.up), None
        slots.sort(site, choices, order, groups, chosen.up)
    else:
        groups, token_ids, rows, unsorted = None, None, None, choices

    middle = runtime.empty((count, intermediate), site.dtype, device, workspace="intermediate")
    if middle_rule is not None:
        # The rows of unused slots are quantised too, and must not set the scale.
        arrays.clear(middle)
    up, down = experts.up_stack, experts.down_stack
    epilogue = epilogue_for(up, middle.data.ptr, intermediate, x_scale, experts.clamp)
    up_rows = Rows(groups, token_ids, unsorted, x_is_by_token=True)
    project(site, chosen.up, experts.activation.upper(), up, x, up_rows, epilogue)
    scale = NO_SCALE
    if middle_rule is not None:
        global_scale = runtime.empty((), F32, device)
        middle_rule.settled_for(middle).quantize_input(middle, middle, global_scale)
        scale = GlobalScale(global_scale.data.ptr, divides=middle_rule.divides)

    results = runtime.empty((count, hidden), F32, device, workspace="expert results")
    epilogue = epilogue_for(down, results.data.ptr, hidden, scale)
    down_rows = Rows(groups, None, unsorted, routing_is_earlier=True)
    project(site, chosen.down, "FLOAT32", down, middle, down_rows, epilogue)
    slots.weighted_sum(site, results, choices, weights, rows, y)
