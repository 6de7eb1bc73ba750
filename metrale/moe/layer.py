"""The whole layer: up, activation, down and the weighted sum."""

import math

from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, INDEX_TYPES, INT32, Array
from ..nvfp4 import input_quantization
from ..nvfp4.input_quantization import NO_SCALE, Scale
from ..nvfp4.quantization import Rule, twin_options
from ..nvfp4.tensor import MAX_EXTENT, Tensor
from ..reference.floats import F32
from ..reference.moe import Plan, Sorted
from . import kernels
from .experts import Experts, require_experts
from .kernels import Rows, Site
from .routing import MAX_TOP_K


def plan(tokens: int, top_k: int, experts: Experts) -> Plan:
    """What `forward` would run for so many tokens, and the workspace that it would take."""
    require_experts("moe.plan", experts)
    tokens = arrays.integer("moe.plan: tokens", tokens, 1, MAX_EXTENT)
    top_k = arrays.integer("moe.plan: top_k", top_k, 1, MAX_TOP_K)
    gpu = runtime.current_gpu() if experts._device is None else runtime.gpu_of(experts._device)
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
    experts._require_fit(name, dtype, device)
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
        y = reference.moe.forward(x, experts._layer, ids, weights, dtype=dtype, gpu=gpu, **options)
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
    plain_x = None
    if not isinstance(x, Tensor):
        x = plain_x = arrays.widened(x, sizes.padded_hidden)
    y = arrays.destination(
        None if is_padded else out, x.shape, site.dtype, site.device, plain_x, ids, weights
    )

    cuts = reference.moe.plan(tokens, top_k, sizes, gpu=site.gpu)
    for first, slab, scale in input_quantization.slabs(
        x, x_rule, tokens, cuts.slab_tokens, site.dtype, site.device
    ):
        own_ids = (
            ids if len(slab) == tokens else ids.reshape(tokens, top_k)[first : first + len(slab)]
        )
        addresses = (
            weights.data.ptr + 4 * first * top_k,
            y.data.ptr + 2 * first * sizes.padded_hidden,
        )
        _run_slab(site, cuts, experts, slab, scale, own_ids, middle_rule, *addresses)
    return arrays.narrowed(y, sizes.hidden)


def _run_slab(
    site: Site,
    cuts: Plan,
    experts: Experts,
    x: Array,
    x_scale: Scale,
    ids: Array,
    middle_rule: Rule | None,
    weights: int,
    y: int,
) -> None:
    """`weights` and `y` are addresses."""
    sizes, slots, device = experts.sizes, ids.size, site.device
    hidden, intermediate = sizes.padded_hidden, sizes.padded_intermediate
    id_fields = kernels.expert_ids(ids, experts.first_id, sizes.experts)
    groups = token_ids = rows = None
    if cuts.sorts:
        lengths = {"offsets": sizes.experts + 1, "token ids": slots, "sorted rows": slots}
        order = Sorted(
            *(runtime.empty((n,), INT32, device, workspace=use) for use, n in lengths.items())
        )
        _, token_ids, rows = order
        groups = kernels.new_groups(site, slots, sizes, cuts.up)
        kernels.sort(site, id_fields, order, groups, cuts.up)

    middle = runtime.empty((slots, intermediate), site.dtype, device, workspace="intermediate")
    if middle_rule is not None:
        # The rows of unused slots are quantised too, and must not set the scale.
        arrays.clear(middle)
    fields = kernels.output(experts._up, middle.data.ptr, intermediate, x_scale, experts.clamp)
    up_rows = Rows(groups, token_ids, id_fields, x_is_by_token=True)
    outcome = experts.activation.upper()
    kernels.project(site, cuts.up, outcome, experts._up, x, up_rows, fields)
    scale = NO_SCALE
    if middle_rule is not None:
        global_scale = runtime.empty((), F32, device)
        middle_rule.settled_for(middle).round_values(middle, middle, global_scale)
        scale = global_scale.data.ptr, 0, middle_rule.divides

    results = runtime.empty((slots, hidden), F32, device, workspace="expert results")
    fields = kernels.output(experts._down, results.data.ptr, hidden, scale)
    down_rows = Rows(groups, None, id_fields, routing_is_earlier=True)
    kernels.project(site, cuts.down, "FLOAT32", experts._down, middle, down_rows, fields)
    kernels.weighted_sum(site, results, id_fields, weights, rows, y)
