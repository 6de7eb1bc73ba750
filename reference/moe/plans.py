"""Which kernels run a mixture of experts. A slot is one of a token's top-k choices."""

from functools import lru_cache
from typing import NamedTuple

from ..formats.weights.interface import CHUNK, STRIP_ROWS
from ..gemm import LargeM, SmallM
from ..gemm.plans import Plan as GemmPlan
from ..gpu import H100, Gpu, ceil_div, round_up
from .sizes import Sizes

LARGE_M = LargeM(tokens=128, warpgroups=2, warp_tiles=2)
WIDTH_STEP = 16
"""A large-M group of fewer tokens is a multiple of this."""

_UNSORTED_SLOTS = 64  # as many as one warp can search
_SMALL_M_PER_EXPERT = 8  # above this, the popular experts of a skewed routing need wgmma
_TILE_BYTES = 48 * 1024


class Plan(NamedTuple):
    slab_tokens: int
    sorts: bool
    up: GemmPlan
    down: GemmPlan
    workspace_bytes: int
    """Without the 16-bit copy of a slab of x that W4A4 makes."""


@lru_cache(maxsize=4096)
def plan(tokens: int, top_k: int, sizes: Sizes, *, gpu: Gpu = H100) -> Plan:
    """For at least one token and one slot."""
    tokens = sizes.slab_tokens(tokens, top_k)
    slots = tokens * top_k
    local = ceil_div(slots * sizes.experts, sizes.layer_size or sizes.experts)
    up, down = up_plan(local, sizes, gpu, tokens), down_plan(local, sizes, gpu, tokens)
    sorts = slots > _UNSORTED_SLOTS or isinstance(up, LargeM)
    workspace = slots * (2 * sizes.padded_intermediate + 4 * sizes.padded_hidden)
    if sorts:
        workspace += 8 * slots + 4 * (sizes.experts + 1) + 16 * most_groups(slots, sizes, up)
    return Plan(tokens, sorts, up, down, workspace)


def up_plan(rows: int, sizes: Sizes, gpu: Gpu, tokens: int | None = None) -> GemmPlan:
    return _gemm_plan(rows, tokens or rows, sizes, sizes.up_strips, sizes.padded_hidden, gpu)


def down_plan(rows: int, sizes: Sizes, gpu: Gpu, tokens: int | None = None) -> GemmPlan:
    return _gemm_plan(
        rows, tokens or rows, sizes, sizes.down_strips, sizes.padded_intermediate, gpu
    )


def most_groups(rows: int, sizes: Sizes, gemm: GemmPlan) -> int:
    """A group is up to `gemm.tokens` rows of one expert."""
    return min(rows, min(rows, sizes.experts) + rows // gemm.tokens)


def _gemm_plan(rows: int, tokens: int, sizes: Sizes, strips: int, k: int, gpu: Gpu) -> GemmPlan:
    per_expert = ceil_div(rows, sizes.experts)
    if gpu.is_hopper and per_expert > _SMALL_M_PER_EXPERT and tokens > 16:
        return LARGE_M
    width = _group_tokens(tokens, per_expert)
    chunks, is_row_major = ceil_div(k, CHUNK), sizes.weights.is_row_major
    if width > 16:
        return SmallM(width, strips=4 if is_row_major else 8, warp_tiles=2, depth=1)
    depth = min((4, 3), key=lambda each: round_up(chunks, each))  # the TMA is slow to make zeros
    if is_row_major:
        return SmallM(width, strips=1, warp_tiles=1, depth=depth)

    # If every block can have just one tile, with one or two blocks to an SM, tiles are that narrow.
    groups = min(rows, max(sizes.experts, rows // width))
    for blocks in (gpu.sms, 2 * gpu.sms)[: 1 + gpu.is_hopper]:
        across = ceil_div(strips, max(1, blocks // groups))
        if groups <= blocks and across <= 4:
            return SmallM(width, across, warp_tiles=1, depth=depth)
    # Otherwise they are small, to end together, but outweigh their own start and end.
    is_short = 2 * STRIP_ROWS * chunks * sizes.weights.chunk_bytes < _TILE_BYTES
    return SmallM(width, strips=4 if is_short else 2, warp_tiles=1, depth=depth)


def _group_tokens(tokens: int, per_expert: int) -> int:
    """Enough for most experts to need one group, so that their weights are read once."""
    if tokens == 1:
        return 1
    if tokens <= 8 or per_expert <= 4:
        return 8
    return 16 if tokens <= 16 or per_expert <= 16 else 32
