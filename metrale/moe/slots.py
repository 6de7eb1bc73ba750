"""Launches kernels/moe/sort.cu. Functions take checked, dense GPU arrays."""

from typing import NamedTuple

from .. import runtime
from ..common.arrays import INT32, Array, address
from ..common.index_array import IndexArray, index_array, index_type
from ..reference.gemm import LargeM, Plan
from ..reference.gpu import ceil_div, round_up
from ..reference.moe import Sorted
from ..reference.moe.plans import WIDTH_STEP, most_groups
from ..reference.moe.sizes import Sizes
from ..runtime import Kernel, launch_of
from ..runtime.structs import I32, I64, Pointer, Struct

_FRAGMENT = 4  # the neighbouring results that a thread takes at once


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
    fragments: I64


class SumParams(Struct):
    results: Pointer
    y: Pointer
    ids: ExpertIds
    weights: Pointer
    rows: Pointer
    fragments: I32


SORT = Kernel("moe/sort.cu", "moe::sort_slots", SortParams)
LIST_GROUPS = Kernel("moe/sort.cu", "moe::list_groups", GroupParams)
SUM = Kernel("moe/sort.cu", "moe::sum_slots", SumParams)


class Slots(NamedTuple):
    """Expert ids [tokens, top_k], of which `experts` are local."""

    ids: Array
    experts: int
    packed: ExpertIds

    @classmethod
    def of(cls, ids: Array, first_id: int, experts: int) -> "Slots":
        return cls(ids, experts, ExpertIds(index_array(ids), ids.size, first_id, experts))


def new_groups(rows: int, sizes: Sizes, plan: Plan, device: int) -> Array:
    return runtime.empty((most_groups(rows, sizes, plan), 4), INT32, device, workspace="groups")


def sort(slots: Slots, result: Sorted, groups: Array = None, plan: Plan | None = None) -> None:
    """Also fills `groups` for `plan`, if they are given."""
    ids, experts, packed = slots
    device, blocks = result.offsets.data.device_id, experts + 1 + (plan is not None)
    threads = min(1024, round_up(max(ceil_div(ids.size, 4), experts), 32))
    gpu = runtime.gpu_of(device)
    launch = launch_of(SORT, device, gpu, blocks, threads, 4 * experts, Index=index_type(ids))
    offsets, token_ids, rows = (part.data.ptr for part in result)
    launch(SortParams(packed, offsets, token_ids, rows, _group_list(groups, plan)))


def list_groups(offsets: Array, groups: Array, plan: Plan, ys: list[Array]) -> None:
    """Bad offsets make NaN of the one or two results `ys`."""
    experts, gates, ups = len(offsets) - 1, ys[0].data.ptr, ys[-1].data.ptr
    device, threads = groups.data.device_id, min(1024, round_up(max(experts, 128), 32))
    gpu = runtime.gpu_of(device)
    launch = launch_of(LIST_GROUPS, device, gpu, 1, threads, Index=index_type(offsets))
    listed, fragments = _group_list(groups, plan), ys[0].size // _FRAGMENT
    launch(GroupParams(index_array(offsets), listed, experts, len(ys[0]), gates, ups, fragments))


def weighted_sum(results: Array, slots: Slots, weights: Array, rows: Array, y: Array) -> None:
    ids, fragments, device = slots.ids, results.shape[1] // _FRAGMENT, y.data.device_id
    gpu, blocks = runtime.gpu_of(device), (ids.size // ids.shape[-1], ceil_div(fragments, 128))
    launch = launch_of(SUM, device, gpu, blocks, 128, Element=y.dtype, Index=index_type(ids))
    source, target = results.data.ptr, y.data.ptr
    launch(SumParams(source, target, slots.packed, weights.data.ptr, address(rows), fragments))


def _group_list(groups: Array, plan: Plan | None) -> GroupList:
    if plan is None:
        return GroupList()
    granule = WIDTH_STEP if isinstance(plan, LargeM) else plan.tokens
    return GroupList(groups.data.ptr, len(groups), plan.tokens, granule)
