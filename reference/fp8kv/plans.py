"""Launch plans for attention over the FP8 cache. They share the work out, and change no byte."""

from functools import lru_cache
from typing import NamedTuple

from ..gpu import H100, Gpu, ceil_div, next_power_of_two, round_up
from .attention import SLICE, TILE_ROWS

USUAL_ENTRIES = 1024
"""Stands for the rows of a whole table, which only the GPU knows."""
FUSED_HEADS = 64
"""Of a block of wgmma.cu, or a cluster of cluster.cu."""
SCORE_TILES = 4
"""A query's tiles of scores are padded to a multiple of this."""

_V4_DIMS = (448, 64)
# Fitted on an H100, in microseconds, by the blocks of a cluster: each tile, and all the rest.
_FUSED_COSTS = {1: (1.35, 7.0), 2: (0.72, 5.7), 4: (0.58, 4.2)}

Dims = tuple[int, int]
"""Of a row's codes, and of its RoPE values."""


class ScoresPlan(NamedTuple):
    """A block of scores.cu takes `tiles` at a time for its `heads`, in turn with other `blocks`."""

    heads: int
    tiles: int
    blocks: int

    def shared_bytes(self, dims: Dims) -> int:
        codes, rope = (round_up(count, SLICE) for count in dims)
        tile = TILE_ROWS * (codes + 2 * rope + 32)
        return round_up(2 * self.heads * (codes + rope) + self.tiles * tile, 1024)


class ValuesPlan(NamedTuple):
    """A block of values.cu has `slices` of its `heads`, and `stages` of `tiles` each."""

    heads: int
    slices: int
    tiles: int
    stages: int

    @property
    def warps(self) -> int:
        return 4 * self.slices + min(self.heads // 4, 4) + self.stages

    def shared_bytes(self, dims: Dims) -> int:
        row = SLICE * (self.slices + min(self.slices, ceil_div(dims[1], SLICE))) + 16
        tile = TILE_ROWS * (row + 4 * self.slices) + 16 + 196 * self.heads
        return round_up(self.stages * self.tiles * tile + 16 * self.heads + 4 * dims[1] + 272, 1024)


# With the share of the SMs that their blocks may take.
_VALUES_SHAPES = {
    ValuesPlan(8, 1, 4, 8): 0.5,
    ValuesPlan(16, 1, 4, 6): 0.5,
    ValuesPlan(32, 1, 2, 6): 1.0,
    ValuesPlan(32, 2, 2, 4): 1.0,
    ValuesPlan(32, 4, 2, 4): 1.0,
}


class Plan(NamedTuple):
    """One fused kernel, or else one for the scores and one for the values."""

    fused_blocks: int = 0
    """That share 64 heads of a query: 1 in wgmma.cu, and 2 or 4 in cluster.cu."""
    scores: ScoresPlan | None = None
    values: ValuesPlan | None = None


def slices_of(dims: Dims) -> int:
    return sum(ceil_div(count, SLICE) for count in dims)


@lru_cache(maxsize=4096)
def plan(queries: int, heads: int, rows: tuple[int, ...], dims: Dims, *, gpu: Gpu = H100) -> Plan:
    """For queries with so many rows from each selection."""
    tiles = max(sum(ceil_div(count, TILE_ROWS) for count in rows), 1)
    tasks = queries * ceil_div(heads, FUSED_HEADS)

    def fused_us(blocks: int) -> float:
        tile_us, rest_us = _FUSED_COSTS[blocks]
        return ceil_div(tasks, gpu.clusters(blocks)) * (rest_us + tiles * tile_us)

    if gpu.is_hopper and dims == _V4_DIMS:
        blocks = min((size for size in _FUSED_COSTS if size <= gpu.sms), key=fused_us)
        two_kernels_us = 5.5 + tiles * (0.12 + 3.8 * tasks / gpu.sms)
        if fused_us(blocks) < two_kernels_us:
            return Plan(blocks)
    return Plan(
        scores=_scores_plan(queries, heads, round_up(tiles, SCORE_TILES), dims, gpu),
        values=_values_plan(queries, heads, dims, gpu),
    )


def _block_heads(heads: int, most: int) -> int:
    return min(max(next_power_of_two(heads), 8), most)


def _scores_plan(queries: int, heads: int, tiles: int, dims: Dims, gpu: Gpu) -> ScoresPlan:
    """Small blocks end soonest, as long as they leave SMs on which values.cu can start."""
    for most in (16, 32, 64) if gpu.is_hopper else (16, 32):
        own_heads = _block_heads(heads, most)
        blocks = max(gpu.sms // (queries * ceil_div(heads, own_heads)), 1)
        if blocks >= tiles:
            break
    own_tiles = 2 if 2 * blocks >= tiles else 4
    shapes = (own_heads, own_tiles), (own_heads, 2), (8, 2)
    plans = (ScoresPlan(*shape, min(blocks, tiles // shape[1])) for shape in shapes)
    return next(each for each in plans if each.shared_bytes(dims) <= gpu.shared_bytes(1))


def _values_plan(queries: int, heads: int, dims: Dims, gpu: Gpu) -> ValuesPlan:
    """The smallest block of which there are few enough, or else the largest."""
    for shape, share in _VALUES_SHAPES.items():
        each = shape._replace(heads=_block_heads(heads, shape.heads))
        while each.shared_bytes(dims) > gpu.shared_bytes(1):
            each = each._replace(stages=each.stages - 1)
        blocks, remainder = divmod(slices_of(dims), each.slices)
        if remainder or each.stages < 2:
            break
        chosen = each
        if queries * ceil_div(heads, each.heads) * blocks <= share * gpu.sms:
            break
    return chosen
