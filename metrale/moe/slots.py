"""Launches kernels/moe/sort.cu. Functions take checked, dense GPU arrays."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import runtime
from ..common.arrays import INT32, Array, address
from ..common.index_array import IndexArray, index_array, index_type
from ..reference import Gpu
from ..reference.gemm import LargeM, Plan
from ..reference.gpu import ceil_div, round_up
from ..reference.moe import Sorted
from ..reference.moe.plans import WIDTH_STEP, Sizes, most_groups
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, I64, Pointer, Struct


class ExpertIds(Struct):
    ids: IndexArray
    slots: I32
    first_id: I32
    experts: I32


class GroupList(Struct):
    groups: Pointer = 0
    capacity: I32 = 0
    most: I32 = 0
    granule: I32 = 0


class SortParams(Struct):
    ids: ExpertIds
    offsets: Pointer
    token_ids: Pointer
    rows: Pointer
    list: GroupList


class GroupParams(Struct):
    offsets: IndexArray
    list: GroupList
    experts: I32
    rows: I32
    gates: Pointer
    ups: Pointer
    quads: I64


class SumParams(Struct):
    results: Pointer
    y: Pointer
    ids: ExpertIds
    weights: Pointer
    rows: Pointer
    quads: I32


SORT = Kernel("moe/sort.cu", "moe::sort_slots", SortParams)
LIST_GROUPS = Kernel("moe/sort.cu", "moe::list_groups", GroupParams)
SUM = Kernel("moe/sort.cu", "moe::sum_slots", SumParams)


class Site(NamedTuple):
    """What every launch of a call has in common."""

    dtype: np.dtype
    device: int
    gpu: Gpu


class Slots(NamedTuple):
    """Expert ids [tokens, top_k], of which `experts` are local."""

    ids: Array
    experts: int
    packed: ExpertIds

    @classmethod
    def of(cls, ids: Array, first_id: int, experts: int) -> "Slots":
        return cls(ids, experts, ExpertIds(index_array(ids), ids.size, first_id, experts))


def new_groups(site: Site, rows: int, sizes: Sizes, plan: Plan) -> Array:
    shape = most_groups(rows, sizes, plan), 4
    return runtime.empty(shape, INT32, site.device, workspace="groups")


def sort(
    site: Site, slots: Slots, result: Sorted, groups: Array = None, plan: Plan | None = None
) -> None:
    """Also fills `groups` for `plan`, if they are given."""
    ids, experts, packed = slots
    blocks = experts + 1 + (plan is not None)
    threads = min(1024, round_up(max(ceil_div(ids.size, 4), experts), 32))
    launch = _launch(SORT, site, index_type(ids), blocks, threads, 4 * experts)
    offsets, token_ids, rows = (part.data.ptr for part in result)
    launch(SortParams(packed, offsets, token_ids, rows, _group_list(groups, plan)))


def list_groups(site: Site, offsets: Array, groups: Array, plan: Plan, ys: list[Array]) -> None:
    """Bad offsets make NaN of the one or two results `ys`."""
    experts, gates, ups = len(offsets) - 1, ys[0].data.ptr, ys[-1].data.ptr
    threads = min(1024, round_up(max(experts, 128), 32))
    launch = _launch(LIST_GROUPS, site, index_type(offsets), 1, threads)
    listed, quads = _group_list(groups, plan), ys[0].size // 4
    launch(GroupParams(index_array(offsets), listed, experts, len(ys[0]), gates, ups, quads))


def weighted_sum(
    site: Site, results: Array, slots: Slots, weights: int, rows: Array, y: int
) -> None:
    """`weights` and `y` are addresses."""
    ids, quads = slots.ids, results.shape[1] // 4
    blocks = ids.size // ids.shape[-1], ceil_div(quads, 128)
    launch = _launch(SUM, site, index_type(ids), blocks, 128)
    launch(SumParams(results.data.ptr, y, slots.packed, weights, address(rows), quads))


def _group_list(groups: Array, plan: Plan | None) -> GroupList:
    if plan is None:
        return GroupList()
    granule = WIDTH_STEP if isinstance(plan, LargeM) else plan.tokens
    return GroupList(groups.data.ptr, len(groups), plan.tokens, granule)


@lru_cache(maxsize=4096)
def _launch(
    kernel: Kernel,
    site: Site,
    index: str,
    blocks: int | tuple[int, int],
    threads: int,
    shared_bytes: int = 1,
) -> Launch:
    variant = kernel.variant(site.gpu, Element=site.dtype, Index=index)
    return Launch(variant, site.device, blocks, threads, shared_bytes=shared_bytes, pdl=True)
