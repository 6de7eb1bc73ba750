"""How far from float64 a correct mixture of experts can be, in whatever order it sums."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..common import arrays
from ..moe.experts import Experts, require_experts
from ..reference.floats import BF16
from .gemm import decoded, gemm_bound
from .operands import host_array, host_floats, is_nvfp4
from .propagation import clipped, known, part, rounded, silu, times
from .roundings import UNIT, Rounding, compounded, narrow_type
from .within import Bound


@np.errstate(all="ignore")
def experts_bound(
    x: Any,
    experts: Experts,
    expert_ids: Any,
    weights: Any,
    *,
    weight_roundings: int = 0,
    projection_roundings: int = 0,
    intermediate_roundings: int = 1,
    partial_roundings: int = 0,
    rounded_to: DTypeLike | None = None,
) -> Bound:
    """For `moe.forward` of these arguments.

    weight_roundings: how often each weight is rounded while it is decoded.
    projection_roundings: how often the result of each of gate, up and down is rounded.
    intermediate_roundings: the same for the input of down.
    partial_roundings: how many terms and partial sums over one token's slots are rounded.
    rounded_to: the type of those roundings; x's by default, and BF16 for an NVFP4 x.
    """
    name = "testing.experts_bound"
    require_experts(name, experts)
    experts, tokens = experts.to("cpu"), decoded(f"{name}: x", x, 1)
    arrays.require_shape(f"{name}: x", tokens.shape, (*tokens.shape[:-1], experts.sizes.hidden))
    ids = host_array(f"{name}: expert_ids", expert_ids)
    ids = arrays.array(f"{name}: expert_ids", ids, arrays.INDEX_TYPES, 1)
    arrays.require_shape(f"{name}: expert_ids", ids.shape, (*tokens.shape[:-1], ids.shape[-1]))
    weights = host_floats(f"{name}: weights", weights)
    arrays.require_shape(f"{name}: weights", weights.shape, ids.shape)
    narrow = narrow_type(name, rounded_to, BF16 if is_nvfp4(x) else tokens.dtype)
    of_projection = Rounding.of(f"{name}: projection_roundings", projection_roundings, narrow)
    of_middle = Rounding.of(f"{name}: intermediate_roundings", intermediate_roundings, narrow)
    of_partial = Rounding.of(f"{name}: partial_roundings", partial_roundings, narrow)
    of_weight = Rounding.of(f"{name}: weight_roundings", weight_roundings, narrow)

    def projected(rows: Bound, w: Any) -> Bound:
        own = gemm_bound(rows.exact, w, weight_roundings=weight_roundings, rounded_to=narrow)
        # The input's error is multiplied by rounded weights, and its sum is rounded too.
        growth = 1 + compounded(2 * w.shape[1], UNIT) + 2 * of_weight.relative
        carried = growth * rows.error @ np.abs(decoded(name, w, 2), dtype=float).T
        return rounded(Bound(own.exact, own.error + carried), of_projection)

    shape, top_k = tokens.shape, ids.shape[-1]
    rows = known(tokens.reshape(-1, shape[-1]))
    ids, weights = (each.reshape(len(rows.exact), top_k) for each in (ids, weights))
    exact, error, sizes = np.zeros((3, *rows.exact.shape))
    ups, gates = experts.up, experts.gate
    for index, down in enumerate(experts.down):
        token, slot = np.nonzero(ids == experts.first_id + index)
        up = projected(part(rows, token), ups[index])
        gate = None if gates is None else projected(part(rows, token), gates[index])
        middle = rounded(_activated(gate, up, experts), of_middle)
        terms = times(projected(middle, down), known(weights[token, slot, None]))
        np.add.at(exact, token, terms.exact)
        np.add.at(error, token, terms.error)
        np.add.at(sizes, token, np.abs(terms.exact) + terms.error)
    error += compounded(top_k, UNIT) * sizes + of_partial(sizes)
    return Bound(exact.reshape(shape), error.reshape(shape))


def _activated(gate: Bound | None, up: Bound, experts: Experts) -> Bound:
    clamp, is_silu = experts.clamp or np.inf, experts.activation == "silu"
    z = clipped(up if gate is None else gate, -np.inf if is_silu else 0, clamp)
    activated = silu(z) if is_silu else times(z, z)
    return activated if gate is None else times(activated, clipped(up, -clamp, clamp))
