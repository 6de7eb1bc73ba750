"""Choosing each token's experts, and sorting the choices by expert."""

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, INDEX_TYPES, INT32, Array
from ..nvfp4.tensor import MAX_EXTENT
from ..reference.floats import F32
from ..reference.moe import Sorted
from ..reference.moe.routing import SCORINGS
from ..runtime import Kernel
from ..runtime.structs import I32, Float, Pointer, Struct
from . import slots
from .experts import MAX_EXPERTS

MAX_TOP_K = 64
MAX_SORTED_SLOTS = 1 << 24


class Router(Struct):
    bias: Pointer
    experts: I32
    top_k: I32
    groups: I32
    kept_groups: I32
    normalizes: I32
    scoring: I32
    scale: Float


class RouteParams(Struct):
    logits: Pointer
    expert_ids: Pointer
    weights: Pointer
    router: Router


ROUTE = Kernel("moe/route.cu", "moe::route_tokens", RouteParams)


def route(
    logits: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Array = None,
    groups: int = 1,
    kept_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    out: tuple[Array, Array] = (None, None),
) -> tuple[Array, Array]:
    """int32 expert ids and float32 weights [..., top_k], best first, from logits [..., E].

    scoring: "softmax", "sigmoid" or "sqrt-softplus" turns logits into scores.
    bias: [E], added to the scores to choose experts but not to weigh them.
    groups, kept_groups: choose only within the best groups of neighbouring experts, where a group
        counts as the sum of its two best.
    normalize, scale: the weights are divided by their sum, and multiplied by `scale`.

    The lower id wins a tie, and a NaN score counts as minus infinity. One NaN or +inf among a
    token's logits makes all of its softmax NaN.
    """
    logits = arrays.array("moe.route: logits", logits, FLOATS, 1)
    experts, device = logits.shape[-1], arrays.device_of(logits)
    if not 1 <= experts <= MAX_EXPERTS or logits.size > MAX_EXTENT * experts:
        raise ValueError(
            f"moe.route: logits has shape {logits.shape}; "
            f"the limits are 2^28 tokens and 1 to {MAX_EXPERTS} experts"
        )
    if scoring not in SCORINGS:
        raise ValueError(f"moe.route: scoring is {scoring!r}; it must be one of {SCORINGS}")
    groups = arrays.integer("moe.route: groups", groups, 1, experts)
    if experts % groups:
        raise ValueError(f"moe.route: groups is {groups}; it must divide the {experts} experts")
    if kept_groups is None and groups > 1:
        raise ValueError("moe.route: groups is given without kept_groups")
    kept = 1
    if kept_groups is not None:
        kept = arrays.integer("moe.route: kept_groups", kept_groups, 1, groups)
    top_k = arrays.integer("moe.route: top_k", top_k, 1, min(MAX_TOP_K, experts // groups * kept))
    scale = arrays.real("moe.route: scale", scale)
    if bias is not None:
        bias = arrays.checked("moe.route: bias", bias, FLOATS, (experts,), device)
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError("moe.route: out must be a pair: the ids and the weights")
    shape = (*logits.shape[:-1], top_k)
    ids_out = arrays.checked_out("moe.route: out[0]", out[0], shape, INT32, device)
    weights_out = arrays.checked_out("moe.route: out[1]", out[1], shape, F32, device)

    if device is None:
        ids, weights = reference.moe.route(
            logits,
            top_k,
            scoring=scoring,
            bias=bias,
            groups=groups,
            kept_groups=kept,
            normalize=normalize,
            scale=scale,
        )
    else:
        logits = arrays.dense(logits)
        if bias is not None:
            bias = arrays.dense(arrays.float32s("moe.route: bias", bias, device))
        ids = arrays.destination(ids_out, shape, INT32, device, logits, bias)
        weights = arrays.destination(weights_out, shape, F32, device, logits, bias)
        if logits.size:
            gpu, tokens, dtype = runtime.gpu_of(device), logits.size // experts, logits.dtype
            launch = runtime.launch_of(ROUTE, device, gpu, tokens, 32, 12 * experts, Element=dtype)
            weighing = bool(normalize), SCORINGS.index(scoring), scale
            router = Router(arrays.address(bias), experts, top_k, groups, kept, *weighing)
            launch(RouteParams(logits.data.ptr, ids.data.ptr, weights.data.ptr, router))
    return arrays.deliver(ids, ids_out), arrays.deliver(weights, weights_out)


def sort(expert_ids: Array, experts: int, *, first_id: int = 0) -> Sorted:
    """A stable sort of the slots [..., top_k] by expert, for `experts` ids from `first_id` on."""
    ids = arrays.array("moe.sort: expert_ids", expert_ids, INDEX_TYPES, 1)
    experts = arrays.integer("moe.sort: experts", experts, 1, MAX_EXPERTS)
    first_id = arrays.integer("moe.sort: first_id", first_id, 0, 1 << 30)
    if ids.size > MAX_SORTED_SLOTS:
        raise ValueError(
            f"moe.sort: expert_ids has {ids.size} slots; the limit is {MAX_SORTED_SLOTS}"
        )
    device = arrays.device_of(ids)
    if device is None:
        return reference.moe.sort(ids, experts, first_id=first_id)
    ids = arrays.dense(ids)
    result = Sorted(
        *(runtime.empty(shape, INT32, device) for shape in [(experts + 1,), (ids.size,), ids.shape])
    )
    slots.sort(slots.Slots.of(ids, first_id, experts), result)
    return result
