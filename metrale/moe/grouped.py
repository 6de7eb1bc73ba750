"""The projections alone, over rows that are sorted by expert."""

from typing import Any

from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import INDEX_TYPES, Array, Device
from ..nvfp4 import input_quantization
from ..nvfp4.quantization import Rule, twin_options
from ..nvfp4.tensor import Tensor
from ..reference.moe import plans
from . import slots
from .experts import Experts, require_experts
from .grouped_gemm import Rows, epilogue_for, project
from .slots import Site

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
    call = _Call("moe.grouped_up", x, experts, offsets, token_ids, dtype, is_up=True)
    rule = call.rule(x_recipe, x_amax, x_global_scale)
    if (
        not isinstance(out, tuple | list)
        or len(out) != 2
        or (out[0] is not None and not experts.sizes.is_gated)
    ):
        raise ValueError("moe.grouped_up: out must be a pair, with None for a gate that is absent")
    gate_out, up_out = (call.checked_out(part) for part in out)
    if call.device is None:
        given = call.x, experts.twin, call.offsets
        gate, up = reference.moe.grouped_up(
            *given, token_ids=call.token_ids, **call.twin_options(rule)
        )
    else:
        *gates, up = call.on_gpu(rule, call.device)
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
    call = _Call("moe.grouped_down", x, experts, offsets, None, dtype, is_up=False)
    rule, out = call.rule(x_recipe, x_amax, x_global_scale), call.checked_out(out)
    if call.device is None:
        y = reference.moe.grouped_down(
            call.x, experts.twin, call.offsets, **call.twin_options(rule)
        )
    else:
        (y,) = call.on_gpu(rule, call.device)
    return arrays.deliver(y, out)


class _Call:
    """The checked arguments of either projection."""

    def __init__(
        self,
        name: str,
        x: object,
        experts: Experts,
        offsets: object,
        token_ids: object,
        dtype: DTypeLike | None,
        *,
        is_up: bool,
    ) -> None:
        self.name, self.experts, self.is_up = name, experts, is_up
        self.x, self.dtype, self.device = input_quantization.checked(name, x, dtype)
        require_experts(name, experts)
        experts.require_fit(name, self.dtype, self.device)
        sizes = experts.sizes
        k, self.n = (sizes.hidden, sizes.intermediate)[:: 1 if is_up else -1]
        if self.x.shape[1:] != (k,):
            raise ValueError(f"{name}: x has shape {self.x.shape}; it must be (rows, {k})")
        self.token_ids = (
            None if token_ids is None else _indices(f"{name}: token_ids", token_ids, self.device)
        )
        self.rows = len(self.x if self.token_ids is None else self.token_ids)
        if max(self.rows, len(self.x)) > MAX_ROWS:
            raise ValueError(
                f"{name}: there are {max(self.rows, len(self.x))} rows; the limit is {MAX_ROWS}"
            )
        self.offsets = _indices(f"{name}: offsets", offsets, self.device)
        arrays.require_shape(f"{name}: offsets", self.offsets.shape, (sizes.experts + 1,))
        if self.device is None and (edges := [0, *self.offsets, self.rows]) != sorted(edges):
            raise ValueError(f"{name}: offsets must not decrease, and must lie in [0, {self.rows}]")

    def rule(self, recipe: str | None, amax: object, global_scale: object) -> Rule | None:
        shape = input_quantization.shape_if_plain(self.x)
        return input_quantization.rule_for(
            f"{self.name}: x", shape, recipe, amax, global_scale, self.device
        )

    def checked_out(self, out: object) -> Array:
        return arrays.checked_out(
            f"{self.name}: out", out, (self.rows, self.n), self.dtype, self.device
        )

    def twin_options(self, rule: Rule | None) -> dict[str, Any]:
        return twin_options(rule, "x_") | {"dtype": self.dtype, "gpu": runtime.current_gpu()}

    def on_gpu(self, rule: Rule | None, device: int) -> list[Array]:
        """A result for each side of the stack."""
        sizes, site = self.experts.sizes, Site(self.dtype, device, runtime.gpu_of(device))
        if self.is_up:
            stack, width, plan_for = self.experts.up_stack, sizes.padded_intermediate, plans.up_plan
        else:
            stack, width, plan_for = self.experts.down_stack, sizes.padded_hidden, plans.down_plan
        ys = [
            arrays.zeros((self.rows, width), self.dtype, device)
            for _ in range(1 + stack.projection.is_gated)
        ]
        if self.rows and len(self.x):
            x, _ = input_quantization.dense(self.x, stack.projection.columns)
            whole = input_quantization.slabs(x, rule, len(x), len(x), self.dtype, device)
            _, matrix, scale = next(whole)  # the generator owns the scale's memory
            plan = plan_for(self.rows, sizes, site.gpu)
            token_ids = None if self.token_ids is None else arrays.dense(self.token_ids)
            groups = slots.new_groups(site, self.rows, sizes, plan)
            slots.list_groups(site, arrays.dense(self.offsets), groups, plan, ys)
            epilogue = epilogue_for(stack, ys[-1].data.ptr, width, scale, gates=ys[0].data.ptr)
            project(site, plan, "ROUNDED", stack, matrix, Rows(groups, token_ids), epilogue)
        return [arrays.narrowed(y, self.n) for y in ys]


def _indices(name: str, value: object, device: Device) -> Array:
    found = arrays.array(name, value, INDEX_TYPES, 1)
    arrays.require_device(name, arrays.device_of(found), device)
    arrays.require_shape(name, found.shape, (len(found),))
    return found
