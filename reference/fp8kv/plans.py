"""How attention over the FP8 cache is shared out, which fixes the order of its sums."""

from functools import lru_cache
from typing import NamedTuple

from ..gpu import H100, Gpu, ceil_div

TILE_ROWS = 32
SLICE = 64
"""The dimensions that one warp of mma.cu owns."""
USUAL_ENTRIES = 1024
"""Stands for the width of a block table, on which no result may depend."""

_V4_DIMS = (448, 64)


class Plan(NamedTuple):
    heads: int
    """Of a block: 16 in mma.cu, and 64 in wgmma.cu."""
    block_splits: int
    """The sets of warps in a block."""
    cluster_splits: int = 1
    """The blocks of a cluster. All their splits take a query's tiles in turn."""

    @property
    def uses_wgmma(self) -> bool:
        return self.heads == 64


# Fitted on an H100, in microseconds: a split's tile, each block of a cluster, and all the rest.
_COSTS = {
    Plan(16, 1): (1.35, 0.03, 4.6),
    Plan(16, 2): (2.1, 0.25, 5.3),
    Plan(64, 1): (1.27, 0.15, 9.2),
}


@lru_cache(maxsize=4096)
def plan(
    queries: int, heads: int, rows: tuple[int, ...], dims: tuple[int, int], *, gpu: Gpu = H100
) -> Plan:
    """For queries with so many rows from each selection, of these code and RoPE dimensions."""
    tiles = sum(ceil_div(count, TILE_ROWS) for count in rows)

    def microseconds(each: Plan) -> float:
        tile_us, split_us, block_us = _COSTS[each._replace(cluster_splits=1)]
        waves = ceil_div(queries * ceil_div(heads, each.heads), gpu.clusters(each.cluster_splits))
        own_tiles = ceil_div(tiles, each.cluster_splits * each.block_splits)
        return waves * (block_us + split_us * each.cluster_splits + tile_us * own_tiles)

    blocks = _COSTS if gpu.is_hopper and dims == _V4_DIMS else [Plan(16, 1)]
    sizes = [size for size in range(1, 17) if gpu.clusters(size)]
    return min(
        (each._replace(cluster_splits=size) for each in blocks for size in sizes), key=microseconds
    )
