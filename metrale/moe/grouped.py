"""The projections alone, over rows that are sorted by expert."""

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import INDEX_TYPES, Array, Device
from ..nvfp4 import input_quantization
from ..nvfp4.quantization import Rule
from ..nvfp4.tensor import Tensor
from ..reference.moe import plans
from . import slots
from .experts import Experts, require_fit
from .grouped_gemm import Rows, project

MAX_ROWS = 1 << 24


def grouped_up(
    x: Array | Tensor,
    experts: Experts,
    offsets: Array,
    *,
    token_ids: Array = None,
    x_recipe: str | None = None,
    x_amax: Array = None,
    x_global_scale: Array = None,
    dtype: DTypeLike | None = None,
    out: tuple[Array, Array] = (None, None),
) -> tuple[Array, Array]:
    """The gate (None if there is none) and the up projection, [rows, I], before any activation.

    x: [tokens, H], as for `gemm.linear`, whose `x_*` and `dtype` options these are too.
    offsets: [E + 1]; expert e has the rows offsets[e]:offsets[e + 1]. Other rows are zero.
    token_ids: [rows]; row r reads x[token_ids[r]], or zeros if there is no such token.
        Without it, row r reads x[r].
    """
    name = "moe.grouped_up"
    x, dtype, device, rule = input_quantization.checked(
        name, x, dtype, x_recipe, x_amax, x_global_scale
    )
    require_fit(name, experts, dtype, device)
    if token_ids is not None:
        token_ids = _indices(f"{name}: token_ids", token_ids, device)
    offsets, rows = _checked_rows(name, x, experts.sizes.hidden, experts, offsets, token_ids)
    if (
        not isinstance(out, tuple | list)
        or len(out) != 2
        or (out[0] is not None and not experts.sizes.is_gated)
    ):
        raise ValueError("moe.grouped_up: out must be a pair, with None for a gate that is absent")
    shape = rows, experts.sizes.intermediate
    gate_out, up_out = (arrays.checked_out(f"{name}: out", o, shape, dtype, device) for o in out)

    if device is None:
        x, gpu = x if rule is None else rule.twin(x), runtime.current_gpu()
        gate, up = reference.moe.grouped_up(
            x, experts.twin, offsets, token_ids=token_ids, dtype=dtype, gpu=gpu
        )
    else:
        *gates, up = _on_gpu(x, rule, experts, offsets, token_ids, shape, dtype, is_up=True)
        gate = gates[0] if gates else None
    return arrays.deliver(gate, gate_out), arrays.deliver(up, up_out)


def grouped_down(
    x: Array | Tensor,
    experts: Experts,
    offsets: Array,
    *,
    x_recipe: str | None = None,
    x_amax: Array = None,
    x_global_scale: Array = None,
    dtype: DTypeLike | None = None,
    out: Array = None,
) -> Array:
    """The down projection [rows, H] of x [rows, I]; the arguments are those of `grouped_up`."""
    name = "moe.grouped_down"
    x, dtype, device, rule = input_quantization.checked(
        name, x, dtype, x_recipe, x_amax, x_global_scale
    )
    require_fit(name, experts, dtype, device)
    offsets, rows = _checked_rows(name, x, experts.sizes.intermediate, experts, offsets, None)
    shape = rows, experts.sizes.hidden
    out = arrays.checked_out(f"{name}: out", out, shape, dtype, device)

    if device is None:
        x, gpu = x if rule is None else rule.twin(x), runtime.current_gpu()
        y = reference.moe.grouped_down(x, experts.twin, offsets, dtype=dtype, gpu=gpu)
    else:
        (y,) = _on_gpu(x, rule, experts, offsets, None, shape, dtype, is_up=False)
    return arrays.deliver(y, out)


def _checked_rows(
    name: str, x: Array | Tensor, k: int, experts: Experts, offsets: Array, token_ids: Array
) -> tuple[Array, int]:
    """The offsets, and the number of sorted rows."""
    if x.shape[1:] != (k,):
        raise ValueError(f"{name}: x has shape {x.shape}; it must be (rows, {k})")
    rows = len(x if token_ids is None else token_ids)
    if max(rows, len(x)) > MAX_ROWS:
        raise ValueError(f"{name}: there are {max(rows, len(x))} rows; the limit is {MAX_ROWS}")
    offsets = _indices(f"{name}: offsets", offsets, experts.device_index)
    arrays.require_shape(f"{name}: offsets", offsets.shape, (len(experts) + 1,))
    if experts.device_index is None and (edges := [0, *offsets, rows]) != sorted(edges):
        raise ValueError(f"{name}: offsets must not decrease, and must lie in [0, {rows}]")
    return offsets, rows


def _indices(name: str, value: object, device: Device) -> Array:
    found = arrays.array(name, value, INDEX_TYPES, 1)
    arrays.require_device(name, arrays.device_of(found), device)
    arrays.require_shape(name, found.shape, (len(found),))
    return found


def _on_gpu(
    x: Array | Tensor,
    rule: Rule | None,
    experts: Experts,
    offsets: Array,
    token_ids: Array,
    shape: tuple[int, int],
    dtype: np.dtype,
    *,
    is_up: bool,
) -> list[Array]:
    """The gate, if there is one, and the projection."""
    (rows, n), sizes, device = shape, experts.sizes, offsets.data.device_id
    if is_up:
        stack, width, plan_for = experts.up_stack, sizes.padded_intermediate, plans.up_plan
    else:
        stack, width, plan_for = experts.down_stack, sizes.padded_hidden, plans.down_plan
    ys = [arrays.zeros((rows, width), dtype, device) for _ in range(1 + stack.projection.is_gated)]
    if rows and len(x):
        x, _ = input_quantization.dense(x, stack.projection.columns)
        whole = input_quantization.slabs(x, rule, len(x), len(x), dtype, device)
        _, matrix, scale = next(whole)  # the generator owns the scale's memory
        plan = plan_for(rows, sizes, runtime.gpu_of(device))
        token_ids = None if token_ids is None else arrays.dense(token_ids)
        groups = slots.new_groups(rows, sizes, plan, device)
        slots.list_groups(arrays.dense(offsets), groups, plan, ys)
        project(plan, "ROUNDED", stack, matrix, scale, Rows(groups, token_ids), ys[-1], gates=ys[0])
    return [arrays.narrowed(y, n) for y in ys]
