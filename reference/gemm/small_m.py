"""The plans of kernels/gemm/small_m."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..formats.weights.interface import CHUNK, STRIP_ROWS
from ..gpu import Gpu, ceil_div, round_up
from . import order
from .estimates import X_CHUNK_BYTES, Shape, overlapped

_MOST_TOKENS, _MOST_STRIPS, _MOST_K_WARPS = 32, 8, 4
_STAGE_WEIGHT_BYTES, _SHORT_STAGE_WEIGHT_BYTES, _LEAST_STAGES = 16 * 1024, 18 * 1024, 3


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
        blocks = self.blocks(shape.rows) * ceil_div(shape.tokens, self.tokens)
        waves, token_tiles = ceil_div(blocks, gpu.sms), ceil_div(self.tokens, 8)
        stages = waves * self.stages(shape.columns)
        # An SM has four schedulers, and a lone warp cannot keep one busy.
        tile_ns = (shape.weights.small_m_chunk_ns + C[0] * token_tiles) // 2
        tiles = ceil_div(self.warps - 2, 4) * self.warp_tiles
        multiply = stages * (self.depth * max(tiles * tile_ns, tile_ns + C[1]) + C[2])
        copy = stages * self.stage_bytes(shape.weights.chunk_bytes)[1] // C[3]
        finish = waves * (C[4] * token_tiles + self.inbox_bytes // C[5])
        return overlapped(multiply, copy, shape.read_ns) + C[6] + finish


C = [30, 23, 39, 100, 66, 40, 1400]


def candidates(shape: Shape, gpu: Gpu) -> Iterator[SmallM]:
    tokens = 1 if shape.tokens == 1 else min(round_up(shape.tokens, 8), _MOST_TOKENS)
    count, all_strips = (
        order.chain_count(shape.rows, shape.columns),
        ceil_div(shape.rows, STRIP_ROWS),
    )
    token_tiles = ceil_div(shape.tokens, tokens)
    for parts, splits in product(order.part_counts(count), (1, 2, 4, 8) if gpu.is_hopper else (1,)):
        k_warps = parts // splits
        # An H100 fits 66 clusters of two, but only 30 of four, so those serve only short matrices.
        is_short = all_strips * token_tiles * splits <= gpu.sms * 7 // 8
        if not 1 <= k_warps <= _MOST_K_WARPS or (splits > 2 and not is_short):
            continue
        if gpu.is_hopper and splits == token_tiles == 1 < count:  # a cluster reads less of x
            continue

        # The fewest strips to a block that need no more waves of blocks.
        most = (6 if shape.weights.is_row_major else _MOST_STRIPS) // k_warps
        clusters = max(1, gpu.sms // splits // token_tiles)
        waves = ceil_div(all_strips, most * clusters)
        strips = ceil_div(all_strips, waves * clusters)
        if shape.weights.is_row_major and token_tiles == 1 and (waves > 1 or strips > 3):
            strips = 1  # memory is read best in long runs of a row, so blocks are narrow and deep
        warp_tiles = 1 if strips * k_warps <= 6 else 2  # 8 or 12 warps are best
        yield from _deepest(
            SmallM(tokens, strips, warp_tiles, 1, k_warps, splits, count), shape, gpu
        )


def _deepest(plan: SmallM, shape: Shape, gpu: Gpu) -> Iterator[SmallM]:
    """Each stage costs a warp a wait, but large ones are slow to start on. None may fit."""
    room = gpu.shared_bytes(2 if gpu.is_hopper else 1) - plan.inbox_bytes - 1024
    chain_chunks = order.chain_columns(shape.columns, plan.chain_count) // CHUNK
    for deep in (plan._replace(depth=depth) for depth in (4, 2)):
        weight_bytes, stage_bytes = deep.stage_bytes(shape.weights.chunk_bytes)
        is_short = deep.stages(shape.columns) <= _LEAST_STAGES
        most = _SHORT_STAGE_WEIGHT_BYTES if is_short else _STAGE_WEIGHT_BYTES
        divides = plan.chain_count == 1 or chain_chunks % deep.depth == 0
        if divides and weight_bytes <= most and _LEAST_STAGES * stage_bytes <= room:
            yield deep
            return
    if 2 * plan.stage_bytes(shape.weights.chunk_bytes)[1] <= room:
        yield plan
