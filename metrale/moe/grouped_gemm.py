"""Launches one projection of all experts: kernels/moe/small_m.cu or large_m.cu."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np

from .. import runtime
from ..common.arrays import Array, address
from ..common.index_array import IndexArray, index_array, index_type
from ..formats.global_scale import GlobalScale
from ..formats.weights.layouts import ROW_MAJOR
from ..gemm import large_m, small_m
from ..gemm.problem import Problem
from ..reference import Gpu
from ..reference.formats.weights.interface import STRIP_ROWS
from ..reference.gemm import LargeM, Plan, SmallM
from ..reference.gpu import ceil_div
from ..reference.moe.plans import LARGE_M, WIDTH_STEP
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, CType, Float, Pointer, Struct, TmaDescriptor, zeroed
from .slots import ExpertIds, Slots
from .stack import Projection, Stack

_WIDTHS = range(WIDTH_STEP, LARGE_M.tokens + 1, WIDTH_STEP)
_NO_IDS = zeroed(ExpertIds)


class ExpertEpilogue(Struct):
    y: Pointer
    gates: Pointer
    scales: Pointer
    x_scale: GlobalScale
    divides: I32
    width: I32
    expert_strips: I32
    clamp: Float


class Routing(Struct):
    groups: Pointer
    token_ids: IndexArray
    ids: ExpertIds
    most_groups: I32
    x_rows: I32
    x_is_by_token: I32
    is_earlier: I32


class SmallMParams(Struct):
    operands: small_m.Operands
    routing: Routing
    epilogue: ExpertEpilogue


class LargeMParams(Struct):
    weights_tma: TmaDescriptor
    x_tma: Annotated[tuple[bytes, ...], CType("128s", 64, length=len(_WIDTHS))]
    epilogue: ExpertEpilogue
    groups: Pointer
    x: Pointer
    token_ids: IndexArray
    x_rows: I32
    most_groups: I32
    columns: I32
    stages: I32
    reads_weights_once: I32


SMALL_M_GEMM = Kernel("moe/small_m.cu", "moe::grouped_gemm_small_m", SmallMParams)
LARGE_M_GEMM = Kernel("moe/large_m.cu", "moe::grouped_gemm_large_m", LargeMParams)


class Rows(NamedTuple):
    """Which rows of x each expert gets: listed groups of sorted rows, or slots by their ids."""

    groups: Array = None
    token_ids: Array = None
    slots: Slots | None = None
    x_is_by_token: bool = False
    routing_is_earlier: bool = False


_Run = Callable[[int, int, Rows, ExpertEpilogue], None]
"""Takes the addresses of x and of the weights first."""


def project(
    plan: Plan,
    outcome: str,
    stack: Stack,
    x: Array,
    x_scale: GlobalScale,
    rows: Rows,
    y: Array,
    *,
    gates: Array = None,
    clamp: float | None = None,
) -> None:
    """`outcome` names a value of the kernels' Outcome. Only ROUNDED stores `gates`."""
    ids, device = rows.slots.ids if rows.slots else None, x.data.device_id
    groups = len(rows.groups) if ids is None else ids.size
    types, gpu = (index_type(rows.token_ids), index_type(ids)), runtime.gpu_of(device)
    run = _prepare(plan, stack.projection, outcome, types, len(x), groups, x.dtype, device, gpu)
    weights, clamp = stack.storage, math.inf if clamp is None else clamp
    scales, width, strips = weights.scales_address, y.shape[1], stack.projection.strips
    epilogue = ExpertEpilogue(
        y.data.ptr, address(gates), scales, x_scale, weights.divides, width, strips, clamp
    )
    run(x.data.ptr, weights.address, rows, epilogue)


def variant(
    problem: Problem, plan: Plan, outcome: str, is_gated: bool, types: tuple[str, str], room: int
) -> Variant:
    """`types` are those of the token ids and of the expert ids."""
    own = {"OUTCOME": f"moe::{outcome}", "IS_GATED": is_gated, "TokenId": types[0]}
    if isinstance(plan, LargeM):
        return LARGE_M_GEMM.variant(problem.gpu, **large_m.mainloop_traits(problem, plan), **own)
    mainloop = small_m.mainloop_traits(problem, plan, room)
    return SMALL_M_GEMM.variant(problem.gpu, **mainloop, **own, ExpertId=types[1])


@lru_cache(maxsize=4096)
def _prepare(
    plan: Plan,
    projection: Projection,
    outcome: str,
    types: tuple[str, str],
    m: int,
    groups: int,
    dtype: np.dtype,
    device: int,
    gpu: Gpu,
) -> _Run:
    weights, experts, strips, k, is_gated = projection
    n, room = experts * strips * STRIP_ROWS, small_m.room(gpu, runtime.real_gpu(device))
    problem = Problem(m, n, k, dtype, weights, device, gpu)
    kernel = variant(problem, plan, outcome, is_gated, types, room)

    if isinstance(plan, SmallM):
        blocks = min(groups * ceil_div(strips, plan.strips), gpu.sms * (2 if gpu.is_hopper else 1))
        launch = Launch(kernel, device, blocks, plan.warps * 32, shared_bytes=room, pdl=True)
        operands = small_m.operands_at(problem, plan, small_m.Timing(), gathers_x=True)

        def run_small_m(x: int, w: int, rows: Rows, epilogue: ExpertEpilogue) -> None:
            listed, token_ids, slots, by_token, is_earlier = rows
            ids = index_array(token_ids), slots.packed if slots else _NO_IDS
            routing = Routing(address(listed), *ids, groups, m, by_token, is_earlier)
            launch(SmallMParams(operands(x, w), routing, epilogue))

        return run_small_m

    blocks, room = min(gpu.sms, groups * ceil_div(n // experts, plan.rows)), gpu.shared_bytes(1)
    launch = Launch(kernel, device, blocks, plan.threads, shared_bytes=room, pdl=True)
    w_tma = runtime.tma_descriptors_of(weights.layout.tma_of_chunk(n, k, plan.rows))
    x_tmas = [runtime.tma_descriptors_of(ROW_MAJOR.tma_of_chunk(m, k, each)) for each in _WIDTHS]
    is_read_once = groups <= 2 * experts  # the average expert has one group; see most_groups
    sizes = m, groups, k, large_m.stages_within(room, problem, plan), is_read_once

    def run_large_m(x: int, w: int, rows: Rows, epilogue: ExpertEpilogue) -> None:
        x_tma, token_ids = tuple(each(x) for each in x_tmas), index_array(rows.token_ids)
        launch(LargeMParams(w_tma(w), x_tma, epilogue, rows.groups.data.ptr, x, token_ids, *sizes))

    return run_large_m
