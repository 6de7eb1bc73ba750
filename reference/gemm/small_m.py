"""The plans of kernels/gemm/small_m."""

from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from ..formats.weights.interface import CHUNK, STRIP_ROWS
from ..gpu import Gpu, ceil_div, round_up
from . import order
from .estimates import X_CHUNK_BYTES, Shape, overlapped

MOST_RESIDENT_COLUMNS = 8192
"""Of a token that a prologue keeps in shared memory. More would not fit the norm's registers."""

_MOST_TOKENS, _MOST_STRIPS, _MOST_K_WARPS = 32, 8, 4
# The most weights in a pipeline's stage, and the same where K takes three stages or fewer.
_STAGE_WEIGHT_BYTES, _SHORT_STAGE_WEIGHT_BYTES = 16 * 1024, 18 * 1024


class SmallM(NamedTuple):
    """A block takes `strips` strips for up to `tokens` tokens.

    The sum's `chain_count` chains make a part for each of `splits` blocks and `k_warps` warps.
    A warp makes its part for `warp_tiles` tiles of 16 rows, `depth` chunks from each stage.
    """

    tokens: int
    strips: int
    warp_tiles: int
    depth: int
    k_warps: int = 1
    splits: int = 1
    chain_count: int = 1

    def chains(self, k: int) -> list[range]:
        return order.chains(k, self.chain_count)

    @property
    def warps(self) -> int:
        """With the two producers."""
        return self.strips * self.k_warps * 2 // self.warp_tiles + 2

    @property
    def inbox_bytes(self) -> int:
        own_tokens = ceil_div(self.tokens, self.splits)
        return self.splits * self.k_warps * own_tokens * self.strips * STRIP_ROWS * 4

    def blocks(self, n: int) -> int:
        """For each tile of tokens."""
        return ceil_div(n, self.strips * STRIP_ROWS) * self.splits

    def chain_stages(self, k: int) -> int:
        """`depth` divides a chain, unless that is the only one."""
        columns = k if self.chain_count == 1 else order.chain_columns(k, self.chain_count)
        return ceil_div(columns, self.depth * CHUNK)

    def stages(self, k: int) -> int:
        return self.chain_stages(k) * self.chain_count // (self.k_warps * self.splits)

    def stage_bytes(self, chunk_bytes: int) -> tuple[int, int]:
        """Of the weights, whose rows have chunks of that size, and in all."""
        chunks = self.k_warps * self.depth
        weight_bytes = chunks * self.strips * STRIP_ROWS * chunk_bytes
        return weight_bytes, weight_bytes + chunks * self.tokens * X_CHUNK_BYTES

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        token_tiles = ceil_div(shape.tokens, self.tokens)
        waves = ceil_div(self.blocks(shape.rows) * token_tiles, gpu.sms)
        stages = waves * self.stages(shape.columns)
        # An SM has four schedulers, and a lone warp cannot keep one busy.
        tile_ns = (shape.weights.small_m_chunk_ns + 23 * ceil_div(self.tokens, 8)) // 2
        chunk_ns = max(ceil_div(self.warps - 2, 4) * self.warp_tiles * tile_ns, tile_ns + 24)
        multiply = stages * (self.depth * chunk_ns + 55)
        _, stage_bytes = self.stage_bytes(shape.weights.chunk_bytes)
        copy = stages * stage_bytes // (100 if gpu.is_hopper else 45)  # the second is a guess
        read = shape.read_ns * (token_tiles + 1) // 2  # further tiles of tokens read from L2
        return overlapped(multiply, copy, read) + 1360 + self.inbox_bytes // 29


def candidates(shape: Shape, gpu: Gpu) -> Iterator[SmallM]:
    tokens = 1 if shape.tokens == 1 else min(round_up(shape.tokens, 8), _MOST_TOKENS)
    count, is_row_major = order.chain_count(shape.rows, shape.columns), shape.weights.is_row_major
    all_strips, token_tiles = ceil_div(shape.rows, STRIP_ROWS), ceil_div(shape.tokens, tokens)
    for parts, splits in product(order.part_counts(count), (1, 2, 4, 8) if gpu.is_hopper else (1,)):
        k_warps = parts // splits
        # An H100 fits 66 clusters of two, but only 30 of four, so those serve only short matrices.
        is_short = all_strips * token_tiles * splits <= gpu.sms * 7 // 8
        if not 1 <= k_warps <= _MOST_K_WARPS or (splits > 2 and not is_short):
            continue
        if gpu.is_hopper and splits == token_tiles == 1 < count:  # a cluster reads less of x
            continue

        # The fewest strips to a block that need no more waves of blocks.
        most = _MOST_STRIPS // k_warps
        if is_row_major:  # one token can fuse its norm only in a single wave
            most = min(most, 6 if tokens == 1 else 6 // k_warps)
        clusters = max(1, gpu.sms // splits // token_tiles)
        waves = ceil_div(all_strips, most * clusters)
        strips = ceil_div(all_strips, waves * clusters)
        if is_row_major and token_tiles == 1 and (waves > 1 or (strips > 3 and tokens > 1)):
            strips = 1  # memory is read best in long runs of a row, so blocks are narrow and deep
        warp_tiles = 1 if strips * k_warps <= 6 else 2  # 8 or 12 warps are best
        plans = (SmallM(tokens, strips, warp_tiles, d, k_warps, splits, count) for d in (4, 2, 1))
        yield from islice((plan for plan in plans if _has_good_stages(plan, shape, gpu)), 1)


def _has_good_stages(plan: SmallM, shape: Shape, gpu: Gpu) -> bool:
    """Each stage costs a warp a wait, but large ones are slow to start on, and few of them fit."""
    count, k = plan.chain_count, shape.columns
    chain_columns = order.chain_columns(k, count)
    if count > 1 and chain_columns % (plan.depth * CHUNK):
        return False
    weight_bytes, stage_bytes = plan.stage_bytes(shape.weights.chunk_bytes)
    if shape.weights.is_row_major:
        stage_bytes = round_up(stage_bytes, 1024)  # for the swizzle
    may_be_resident = plan.tokens == 1 and k <= MOST_RESIDENT_COLUMNS
    resident_bytes = may_be_resident * 2 * count * round_up(chain_columns, plan.depth * CHUNK)
    room = gpu.shared_bytes(1 + gpu.is_hopper) - plan.inbox_bytes - resident_bytes - 1024
    # 16-bit rows are read 4% more slowly in runs of one chunk.
    least_depth = 2 if shape.weights.is_row_major and plan.tokens <= 8 else 1
    if plan.depth <= least_depth:
        return 2 * stage_bytes <= room
    most = _SHORT_STAGE_WEIGHT_BYTES if plan.stages(k) <= 3 else _STAGE_WEIGHT_BYTES
    return weight_bytes <= most and 3 * stage_bytes <= room
