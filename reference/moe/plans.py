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
_FEW_ROWS_PER_EXPERT = 12
_BLOCK_BYTES = 96 * 1024


class Sizes(NamedTuple):
    """Of a layer's local experts."""

    experts: int
    hidden: int
    intermediate: int
    is_gated: bool
    is_nvfp4: bool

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
    sum_splits: int
    """If not zero, one kernel does down and the weighted sum, in clusters of so many blocks."""
    workspace_bytes: int
    """Without the 16-bit copy of a slab of x that W4A4 makes."""


@lru_cache(maxsize=4096)
def plan(tokens: int, top_k: int, sizes: Sizes, *, gpu: Gpu = H100) -> Plan:
    """For at least one token and one slot."""
    slot_bytes = 6 * sizes.padded_hidden + 2 * sizes.padded_intermediate + 16  # with W4A4's x
    most_slots = min(_MOST_SLOTS, (WORKSPACE_BYTES - 20 * sizes.experts - 4) // slot_bytes)
    tokens = even_part(tokens, max(1, most_slots // top_k))
    slots = tokens * top_k
    up, down = up_cut(slots, sizes, gpu, tokens), down_cut(slots, sizes, gpu, tokens)
    sorts = slots > _UNSORTED_SLOTS or isinstance(up, ManyRows)

    sum_splits = 0
    if tokens == 1 and top_k <= 16:
        splits = 2 if gpu.is_hopper and top_k > 1 and sizes.down_strips * 4 <= gpu.sms * 3 else 1
        ways = _ways_for_one_strip(ceil_div(sizes.padded_intermediate, CHUNK), sizes.is_nvfp4)
        if ceil_div(top_k, splits) <= ways:
            sum_splits, down = splits, FewRows(1, 1, ways, 1)

    workspace = 2 * slots * sizes.padded_intermediate
    workspace += 0 if sum_splits else 4 * slots * sizes.padded_hidden
    if sorts:
        workspace += 8 * slots + 4 * (sizes.experts + 1) + 16 * most_groups(slots, sizes, up)
    return Plan(tokens, sorts, up, down, sum_splits, workspace)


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
    if tokens == 1:
        width = 1
    else:
        width = (
            8 if tokens <= 8 or per_expert <= 4 else 16 if gpu.is_hopper or per_expert <= 16 else 32
        )
    if not sizes.is_nvfp4:
        return FewRows(width, 1, 4, 1)

    # If all blocks can be resident at once, they are as narrow as that allows.
    groups = min(rows, max(sizes.experts, rows // width))
    across = ceil_div(strips, max(1, gpu.sms // groups))
    if groups <= gpu.sms and across < 8 and width <= 16:
        return FewRows(width, across, 4 if across <= 3 else 2, 1)
    # Otherwise they are just large enough to outweigh their start and end.
    strip_bytes = STRIP_ROWS * ceil_div(k, CHUNK) * TILED_CHUNK_BYTES
    across = next((count for count in (2, 4) if count * strip_bytes >= _BLOCK_BYTES), 8)
    return FewRows(width, across, 8 // across, 1)


def _ways_for_one_strip(chunks: int, is_nvfp4: bool) -> int:
    """The count that wastes the least on a last, partial stage."""
    return min((12, 10, 8), key=lambda ways: round_up(chunks, ways)) if is_nvfp4 else 8
