"""Launches the kernels of kernels/moe. Functions take checked, dense GPU arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import runtime
from ..common.arrays import INT32, KERNEL_TYPE, Array
from ..gemm import boxes, few_rows, many_rows
from ..gemm.product import Product
from ..nvfp4.input_quantization import Scale
from ..reference import Gpu
from ..reference.gemm import FewRows, ManyRows, Plan
from ..reference.gemm.plans import STRIP_ROWS
from ..reference.gpu import ceil_div, round_up
from ..reference.moe import Sorted
from ..reference.moe.plans import Sizes, most_groups
from .stack import Stack

_INDICES = "Pi4x"
_EXPERT_IDS = f"{_INDICES}4i"
_OUTPUT = "PPPPii3if"
_GROUP_LIST = "P3i4x"
_PARAMETERS = {
    "sort_slots": f"{_EXPERT_IDS} P P P {_GROUP_LIST}",
    "make_groups": f"{_INDICES} {_GROUP_LIST} i i P P q",
    "weighted_sum": f"P P {_EXPERT_IDS} P P i",
}
_WIDTH_STEP = 16
NO_IDS = (0, 0, 0, 0, 0, 0)


class Site(NamedTuple):
    """What every launch of a call has in common."""

    dtype: np.dtype
    device: int
    gpu: Gpu


class Rows(NamedTuple):
    """Which rows of x each expert gets: listed groups of sorted rows, or slots by their ids."""

    groups: Array = None
    token_ids: Array = None
    ids: tuple[int, ...] = NO_IDS
    x_is_by_token: bool = False
    routing_is_earlier: bool = False


_Run = Callable[[int, int, Rows, tuple[float, ...]], None]
"""Takes the addresses of x and of the weights, the rows, and the fields of `output`."""


def indices(array: Array) -> tuple[int, bool]:
    return (0, False) if array is None else (array.data.ptr, array.itemsize == 8)


def expert_ids(ids: Array, first_id: int, experts: int) -> tuple[int, ...]:
    return *indices(ids), ids.size, ids.shape[-1], first_id, experts


@lru_cache(maxsize=4096)
def _launch(
    name: str, site: Site, blocks: int | tuple[int, int], threads: int, shared_bytes: int = 1
) -> runtime.Launch:
    defines = {"ELEMENT": KERNEL_TYPE[site.dtype], "HOPPER": int(site.gpu.is_hopper)}
    kernel = runtime.kernel("moe/sort.cu", name, _PARAMETERS[name], site.device, **defines)
    return runtime.Launch(kernel, blocks, threads, shared_bytes=shared_bytes, dependent=True)


def new_groups(site: Site, rows: int, sizes: Sizes, cut: Plan) -> Array:
    shape = most_groups(rows, sizes, cut), 4
    return runtime.empty(shape, INT32, site.device, workspace="groups")


def _group_list(groups: Array, cut: Plan | None) -> tuple[int, ...]:
    if cut is None:
        return 0, 0, 0, 0
    granule = _WIDTH_STEP if isinstance(cut, ManyRows) else cut.tokens
    return groups.data.ptr, len(groups), cut.tokens, granule


def sort(
    site: Site, ids: tuple[int, ...], result: Sorted, groups: Array = None, cut: Plan | None = None
) -> None:
    """Also fills `groups` for `cut`, if they are given."""
    *_, slots, _, _, experts = ids
    threads = min(1024, round_up(max(ceil_div(slots, 4), experts), 32))
    launch = _launch("sort_slots", site, experts + 1 + (cut is not None), threads, 4 * experts)
    launch(*ids, *(part.data.ptr for part in result), *_group_list(groups, cut))


def make_groups(site: Site, offsets: Array, groups: Array, cut: Plan, ys: list[Array]) -> None:
    """Bad offsets make NaN of the one or two results `ys`."""
    experts, results = len(offsets) - 1, (ys[0].data.ptr, ys[-1].data.ptr, ys[0].size // 4)
    launch = _launch("make_groups", site, 1, min(1024, round_up(max(experts, 128), 32)))
    launch(*indices(offsets), *_group_list(groups, cut), experts, len(ys[0]), *results)


def weighted_sum(
    site: Site, results: Array, ids: tuple[int, ...], weights: int, rows: Array, y: int
) -> None:
    *_, slots, top_k, _, _ = ids
    quads = results.shape[1] // 4
    launch = _launch("weighted_sum", site, (slots // top_k, ceil_div(quads, 128)), 128)
    launch(results.data.ptr, y, *ids, weights, indices(rows)[0], quads)


def output(
    stack: Stack, y: int, width: int, x_scale: Scale, clamp: float | None = None, gates: int = 0
) -> tuple[float, ...]:
    """The fields of the kernels' QuadOutput."""
    limit = np.inf if clamp is None else clamp
    return y, gates, stack.pointers[1], *x_scale, stack.divides, width, stack.strips, limit


def project(
    site: Site,
    cut: Plan,
    outcome: str,
    stack: Stack,
    x: Array,
    rows: Rows,
    fields: tuple[float, ...],
) -> None:
    """One projection. `outcome` names a value of the kernels' Outcome."""
    shape = _product(site, stack, len(x)), outcome, stack.side_count == 2, stack.strips
    if isinstance(cut, ManyRows):
        run = _many_rows(*shape, cut, len(rows.groups), rows.token_ids is not None)
    else:
        groups = rows.ids[2] if rows.groups is None else len(rows.groups)
        run = _few_rows(*shape, cut, groups, rows.groups is not None)
    run(x.data.ptr, stack.pointers[0], rows, fields)


def _product(site: Site, stack: Stack, x_rows: int) -> Product:
    return Product(
        x_rows, stack.rows, stack.columns, site.dtype, stack.dtype, site.device, site.gpu
    )


def few_rows_defines(
    product: Product, cut: FewRows, outcome: str, is_gated: bool, is_listed: bool, room: int
) -> dict[str, object]:
    return product.defines | {
        "PLAN_TOKENS": cut.tokens,
        "PLAN_STRIPS": cut.strips,
        "PLAN_WAYS": cut.ways,
        "PLAN_OUTCOME": outcome,
        "PLAN_IS_GATED": int(is_gated),
        "PLAN_IS_LISTED": int(is_listed),
        "SHARED_BYTES": room,
    }


@lru_cache(maxsize=4096)
def _few_rows(
    product: Product,
    outcome: str,
    is_gated: bool,
    strips: int,
    cut: FewRows,
    groups: int,
    is_listed: bool,
) -> _Run:
    room, jobs, gpu = few_rows.room_on(product), groups * ceil_div(strips, cut.strips), product.gpu
    parameters = f"{few_rows.SOURCES} P{_INDICES}{_EXPERT_IDS}4i {_OUTPUT}"
    defines = few_rows_defines(product, cut, outcome, is_gated, is_listed, room)
    launch = runtime.Launch(
        runtime.kernel(
            "moe/few_rows.cu", "experts_few_rows", parameters, product.device, **defines
        ),
        min(jobs, gpu.sms * (2 if gpu.is_hopper else 1)),
        (cut.strips * cut.ways + 2) * 32,
        shared_bytes=room,
        dependent=True,
    )
    sizes = product.m, product.n, product.k, *few_rows.Timing(0, 0, 0)
    w_map = few_rows.weight_maps(product, cut)
    return lambda x, w, rows, fields: launch(
        *(b"", w_map(w), x, w, *sizes),
        *(indices(rows.groups)[0], *indices(rows.token_ids), *rows.ids, groups, product.m),
        *(rows.x_is_by_token, rows.routing_is_earlier, *fields),
    )


def many_rows_defines(
    product: Product, cut: ManyRows, outcome: str, is_gated: bool, gathers: bool
) -> dict[str, object]:
    flags = {"PLAN_IS_GATED": int(is_gated), "PLAN_GATHERS": int(gathers)}
    return product.defines | {"PLAN_TOKENS": cut.tokens, "PLAN_OUTCOME": outcome} | flags


@lru_cache(maxsize=4096)
def _many_rows(
    product: Product,
    outcome: str,
    is_gated: bool,
    strips: int,
    cut: ManyRows,
    groups: int,
    gathers: bool,
) -> _Run:
    m, n, k, gpu = product.m, product.n, product.k, product.gpu
    widths = range(_WIDTH_STEP, cut.tokens + 1, _WIDTH_STEP)
    parameters = f"{'128s' * (1 + len(widths))} {_OUTPUT} P P {_INDICES} i i i i i"
    defines = many_rows_defines(product, cut, outcome, is_gated, gathers)
    launch = runtime.Launch(
        runtime.kernel(
            "moe/many_rows.cu", "experts_many_rows", parameters, product.device, **defines
        ),
        min(gpu.sms, groups * ceil_div(strips * STRIP_ROWS, cut.rows)),
        (cut.groups + 1) * 128,
        shared_bytes=gpu.shared_bytes(1),
        dependent=True,
    )
    w_map = runtime.tma_descriptors_of(
        (boxes.of_tiles if product.is_tiled else boxes.of_rows)(n, k, cut.rows)
    )
    x_maps = [runtime.tma_descriptors_of(boxes.of_rows(m, k, width)) for width in widths]
    stages = many_rows.stages_within(gpu.shared_bytes(1), product, cut)
    experts = n // (strips * STRIP_ROWS)
    is_read_once = groups <= 2 * experts  # the average expert has one group; see most_groups
    sizes = m, groups, k, stages, is_read_once
    return lambda x, w, rows, fields: launch(
        *(w_map(w), *(x_map(x) for x_map in x_maps), *fields),
        *(rows.groups.data.ptr, x, *indices(rows.token_ids), *sizes),
    )
