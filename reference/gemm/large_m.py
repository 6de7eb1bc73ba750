"""The plans of kernels/gemm/large_m."""

from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ..formats.weights.interface import CHUNK
from ..gpu import Gpu, ceil_div
from . import order
from .estimates import X_CHUNK_BYTES, Shape, overlapped
from .order import GROUP_CHAINS

_MOST_TOKENS = {(2, 1): 256, (1, 1): 192, (3, 1): 192, (2, 2): 128}
"""By warpgroups and warp_tiles."""
_WIDTHS = (32, 64, 96, 128, 160, 176, 192, 224, 256)
_SHARED_BYTES = 220 * 1024  # of a block on Hopper, less its barriers and padding

_LANE_REGISTERS = 512  # for each lane of the warps that share a scheduler: one of each warpgroup
_PRODUCER_REGISTERS = (56, 32)  # enough, and the least that they run well with
_STEP_REGISTERS = 8  # for each of a warp's tiles and each step in flight
_OTHER_REGISTERS = 24  # for addresses and counters
_SPARE_REGISTERS = 8  # with fewer to spare, the compiler waits for each wgmma


class Decomposition(IntEnum):
    """As in kernels/gemm/large_m/problem.cuh."""

    DATA_PARALLEL = 0
    MULTICAST = 1
    CLUSTER_SPLIT_K = 2
    WORKSPACE_SPLIT_K = 3


class Registers(NamedTuple):
    """How a consumer thread holds its sums."""

    allotted: int
    blocks_per_sm: int
    """That the registers leave room for."""
    steps_in_flight: int
    spilled: int
    """The fragments of four sums of a running total that are in shared memory."""


class LargeM(NamedTuple):
    """A block takes tiles of `tokens` by `rows`, and 1 / `splits` of their chains."""

    tokens: int
    warpgroups: int
    warp_tiles: int
    splits: int = 1
    decomposition: Decomposition = Decomposition.DATA_PARALLEL
    chain_count: int = 1

    def chains(self, k: int) -> list[range]:
        return order.chains(k, self.chain_count)

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.warp_tiles

    @property
    def threads(self) -> int:
        """With the producers' warpgroup."""
        return 128 * (self.warpgroups + 1)

    @property
    def sums(self) -> int:
        """Of a consumer thread."""
        return self.tokens * self.warp_tiles // 2

    @property
    def rounds(self) -> int:
        """The parts of the sum that a block makes in turn: two, if a cluster shares four."""
        is_paired = self.decomposition == Decomposition.CLUSTER_SPLIT_K
        return 2 if is_paired and self.chain_count in (GROUP_CHAINS, 4 * GROUP_CHAINS) else 1

    @property
    def part_chains(self) -> int:
        return self.chain_count // (self.splits * self.rounds)

    @property
    @cache  # noqa: B019 (there are only a few hundred plans)
    def registers(self) -> Registers:
        totals = (self.part_chains > 1) + (self.part_chains > GROUP_CHAINS)
        held = self.sums * (1 + totals) + self.sums // 2 * (self.rounds - 1)
        needed = held + _OTHER_REGISTERS + 2 * _STEP_REGISTERS * self.warp_tiles
        is_small = self.warp_tiles == 1 and self.warpgroups <= 2 and held <= 64
        for blocks in (2, 1) if is_small else (1,):
            even = _LANE_REGISTERS // blocks // (self.warpgroups + 1) // 8 * 8
            if self.sums <= 64 and needed + _SPARE_REGISTERS <= even:
                return Registers(even, blocks, 2, 0)
        # The producers give up some of theirs.
        for left in _PRODUCER_REGISTERS:
            allotted = min(even + (even - left) // self.warpgroups // 8 * 8, 256)
            if needed <= allotted:
                return Registers(allotted, 1, 2, 0)
        lacking = needed - _STEP_REGISTERS * self.warp_tiles - allotted
        return Registers(allotted, 1, 1, ceil_div(max(0, lacking), 4))

    @property
    def fits(self) -> bool:
        """Whether shared memory holds what the registers do not, beside a deep enough pipeline."""
        # The results' staging can lend room for half a running total, unless K is split.
        may_spill = self.splits == 1 and self.part_chains > 1
        # Two rounds bring two halves of the peer's float32 sums. 16-bit weights need the most room.
        inbox_bytes = self.tokens * self.rows * 4
        stage_bytes = (self.tokens + self.rows) * X_CHUNK_BYTES
        has_stages = self.rounds == 1 or inbox_bytes + 3 * stage_bytes <= _SHARED_BYTES
        return has_stages and self.registers.spilled <= may_spill * self.sums // 8

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.rows)

    def workspace_bytes(self, m: int, n: int) -> int:
        if self.decomposition != Decomposition.WORKSPACE_SPLIT_K:
            return 0
        return self.splits * ceil_div(m, 8) * 8 * ceil_div(n, 16) * 16 * 4

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        waves = ceil_div(self.tiles(shape.tokens, shape.rows) * self.splits, gpu.sms)
        chains = self.chain_count // self.splits
        columns = min(shape.columns, chains * order.chain_columns(shape.columns, self.chain_count))
        chunks = waves * ceil_div(columns, CHUNK)
        tile_ns = max(35 + self.tokens, shape.weights.large_m_chunk_ns(self.tokens))
        multiply = chunks * max(self.warpgroups * self.warp_tiles * tile_ns, 147)
        # Weights come from further away than x, which stays in L2.
        weight_bytes = self.rows * shape.weights.chunk_bytes
        copy = chunks * (self.tokens * X_CHUNK_BYTES * 4 + weight_bytes * 5) // 385
        add_chain = self.warpgroups * (self.sums * 3 // 5 + self.registers.spilled * 30)
        epilogue = self.tokens * self.rows // 22
        if self.decomposition == Decomposition.CLUSTER_SPLIT_K:
            epilogue = epilogue * 5 // 2
        elif self.decomposition == Decomposition.WORKSPACE_SPLIT_K:
            epilogue += 1300 + self.workspace_bytes(shape.tokens, shape.rows) // 2100
        each_wave = 1650 + (chains - 1) * add_chain
        return overlapped(multiply, copy, shape.read_ns) + 300 + waves * each_wave + epilogue


def candidates(shape: Shape, gpu: Gpu) -> Iterator[LargeM]:
    for plan in _fitting(order.chain_count(shape.rows, shape.columns)):
        if plan.splits == 1 or plan.splits * plan.tiles(shape.tokens, shape.rows) <= gpu.sms:
            yield plan


@cache
def _fitting(count: int) -> list[LargeM]:
    splittings = [(1, Decomposition.DATA_PARALLEL)]
    splittings += [(2, Decomposition.CLUSTER_SPLIT_K)] * (count > 1)
    splittings += [(s, Decomposition.WORKSPACE_SPLIT_K) for s in order.part_counts(count) if s > 2]
    tiles = [(t, *shape) for shape, most in _MOST_TOKENS.items() for t in _WIDTHS if t <= most]
    plans = (LargeM(*tile, *splitting, count) for tile in tiles for splitting in splittings)
    return [plan for plan in plans if plan.fits]


def multicast_if_free(best: LargeM, shape: Shape, gpu: Gpu) -> LargeM:
    """A multicast saves power in a long product, unless pairing the blocks costs another wave."""
    waves = ceil_div(best.tiles(shape.tokens, shape.rows), gpu.sms)
    pairs = ceil_div(shape.tokens, best.tokens) * ceil_div(shape.rows, 2 * best.rows)
    is_long = waves > 2 or (best.splits == 1 and best.tokens > 128 and shape.tokens >= 1024)
    is_free = is_long and gpu.sms > 1 and ceil_div(pairs, gpu.sms // 2) == waves
    is_worth_it = best.tokens * X_CHUNK_BYTES >= 2 * best.rows * shape.weights.chunk_bytes
    return best._replace(decomposition=Decomposition.MULTICAST) if is_free and is_worth_it else best
