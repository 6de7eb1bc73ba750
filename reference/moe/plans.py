"""Which kernels run a mixture of experts. A slot is one of a token's top-k choices."""

from functools import lru_cache
from typing import NamedTuple

from ..gemm.plans import CHUNK, STRIP_ROWS, TILED_CHUNK_BYTES, FewRows, ManyRows
from ..gemm.plans import Plan as Cut
from ..gpu import H100, Gpu, ceil_div, even_part, round_up

MANY_ROWS = ManyRows(tokens=128, groups=2, warp_tiles=2)
WORKSPACE_BYTES = 1 << 30
"""More tokens than fit in this are run in slabs."""

_UNSORTED_SLOTS = 64  # as many as one warp can search
_MOST_SLOTS = 1 << 17  # in a slab; the sort's work is slots times experts
_FEW_ROWS_PER_EXPERT = 8  # above this, the popular experts of a skewed routing need wgmma
_JOB_BYTES = 48 * 1024


class Sizes(NamedTuple):
    """Of a layer's local experts."""

    experts: int
    hidden: int
    intermediate: int
    is_gated: bool
    is_nvfp4: bool
    layer_size: int | None = None
    """The number of experts in the whole layer, if these are a shard of it."""

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, 8)

    @property
    def padded_intermediate(self) -> int:
        return round_up(self.intermediate, 16)

    @property
    def up_strips(self) -> int:
        return ceil_div(self.padded_intermediate * (1 + self.is_gated), STRIP_ROWS)

    @property
    def down_strips(self) -> int:
        return ceil_div(self.padded_hidden, STRIP_ROWS)


class Plan(NamedTuple):
    slab_tokens: int
    sorts: bool
    up: Cut
    down: Cut
    workspace_bytes: int
    """Without the 16-bit copy of a slab of x that W4A4 makes."""


@lru_cache(maxsize=4096)
def plan(tokens: int, top_k: int, sizes: Sizes, *, gpu: Gpu = H100) -> Plan:
    """For at least one token and one slot."""
    slot_bytes = 6 * sizes.padded_hidden + 2 * sizes.padded_intermediate + 16  # with W4A4's x
    most_slots = min(_MOST_SLOTS, (WORKSPACE_BYTES - 20 * sizes.experts - 4) // slot_bytes)
    tokens = even_part(tokens, max(1, most_slots // top_k))
    slots = tokens * top_k
    local = ceil_div(slots * sizes.experts, sizes.layer_size or sizes.experts)
    up, down = up_cut(local, sizes, gpu, tokens), down_cut(local, sizes, gpu, tokens)
    sorts = slots > _UNSORTED_SLOTS or isinstance(up, ManyRows)
    workspace = slots * (2 * sizes.padded_intermediate + 4 * sizes.padded_hidden)
    if sorts:
        workspace += 8 * slots + 4 * (sizes.experts + 1) + 16 * most_groups(slots, sizes, up)
    return Plan(tokens, sorts, up, down, workspace)


def up_cut(rows: int, sizes: Sizes, gpu: Gpu, tokens: int | None = None) -> Cut:
    return _cut(rows, tokens or rows, sizes, sizes.up_strips, sizes.padded_hidden, gpu)


def down_cut(rows: int, sizes: Sizes, gpu: Gpu, tokens: int | None = None) -> Cut:
    return _cut(rows, tokens or rows, sizes, sizes.down_strips, sizes.padded_intermediate, gpu)


def most_groups(rows: int, sizes: Sizes, cut: Cut) -> int:
    """A group is up to `cut.tokens` rows of one expert."""
    return min(rows, min(rows, sizes.experts) + rows // cut.tokens)


def _cut(rows: int, tokens: int, sizes: Sizes, strips: int, k: int, gpu: Gpu) -> Cut:
    per_expert = ceil_div(rows, sizes.experts)
    if gpu.is_hopper and per_expert > _FEW_ROWS_PER_EXPERT and tokens > 16:
        return MANY_ROWS
    width = _group_tokens(tokens, per_expert)
    if not sizes.is_nvfp4:
        return FewRows(width, 1, 4, 1)

    # If every block can have just one job, with one or two blocks to an SM, jobs are that narrow.
    groups = min(rows, max(sizes.experts, rows // width))
    for blocks in (gpu.sms, 2 * gpu.sms)[: 1 + gpu.is_hopper]:
        across = ceil_div(strips, max(1, blocks // groups))
        if groups <= blocks and across <= 4 and width <= 16:
            return FewRows(width, across, min(8, 12 // across), 1)
    # Otherwise they are small, to end together, but outweigh their own start and end.
    chunks = ceil_div(k, CHUNK)
    if 2 * STRIP_ROWS * chunks * TILED_CHUNK_BYTES < _JOB_BYTES or width > 16:
        return FewRows(width, 4, 2, 1)
    return FewRows(width, 2, min((6, 4), key=lambda ways: round_up(chunks, ways)), 1)


def _group_tokens(tokens: int, per_expert: int) -> int:
    """Enough for most experts to need one group, so that their weights are read once."""
    if tokens == 1:
        return 1
    if tokens <= 8 or per_expert <= 4:
        return 8
    return 16 if tokens <= 16 or per_expert <= 16 else 32
