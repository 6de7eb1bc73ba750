"""The parameters, variants and launches of the kernels in kernels/fp8kv/attention."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..attention.output import Output
from ..common.arrays import Array
from ..common.index_array import IndexArray, index_array
from ..reference.fp8kv.plans import SLICE, TILE_ROWS, Plan, plan
from ..reference.gpu import Gpu, ceil_div, round_up
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, U32, Float, Pointer, Struct
from .pool import Format, PoolView


class FastDivisor(Struct):
    value: U32
    multiplier: U32
    shift: U32


class PerQuery(Struct):
    array: IndexArray
    sharers: FastDivisor


class SelectionView(Struct):
    pool: PoolView
    block_table: PerQuery
    indices: PerQuery
    entry_counts: PerQuery
    block_lens: PerQuery
    slots: PerQuery
    positions: PerQuery
    held_positions: IndexArray
    rows: U32


class AttentionParams(Struct):
    first: SelectionView
    last: SelectionView
    queries: Pointer
    heads: I32
    head_clusters: FastDivisor
    factor: Float
    output: Output
    sinks: Pointer
    cosines: Pointer
    sines: Pointer
    rope_positions: PerQuery
    angle_rows: I32


MMA = Kernel("fp8kv/attention/mma.cu", "fp8kv::fp8_attention_mma", AttentionParams)
WGMMA = Kernel("fp8kv/attention/wgmma.cu", "fp8kv::fp8_attention_wgmma", AttentionParams)


@lru_cache(maxsize=1024)
def fast_divisor(value: int) -> FastDivisor:
    shift = 31 + (value - 1).bit_length()
    return FastDivisor(value, ceil_div(1 << shift, value), shift)


_ABSENT = PerQuery(IndexArray(), fast_divisor(1))


def per_query(array: Array, sharers: int, has_columns: bool = False) -> PerQuery:
    if array is None:
        return _ABSENT
    indices = index_array(array) if has_columns else IndexArray(array.data.ptr, 1)
    return PerQuery(indices, fast_divisor(sharers))


class SelectionKind(NamedTuple):
    """A selection's traits."""

    ENTRIES: int
    WINDOW: int
    Block: str
    Index: str
    Count: str
    BlockLen: str
    Slot: str
    Position: str
    Held: str


class Problem(NamedTuple):
    """All that chooses a variant, but for the plan."""

    row_format: Format
    kinds: tuple[SelectionKind, ...]
    dtype: np.dtype
    position_type: str | None
    """None if there is no inverse RoPE."""
    gpu: Gpu

    def resources(self, chosen: Plan) -> tuple[int, int, int]:
        """A block's warps, the stages of each of its splits, and its shared memory."""
        room = self.gpu.shared_bytes(1)
        if chosen.uses_wgmma:
            return 20, 3, room
        (code_dims, rope_dims), splits = self.row_format[:2], chosen.block_splits
        slices = ceil_div(code_dims, SLICE) + ceil_div(rope_dims, SLICE)
        stage = TILE_ROWS * (SLICE * (slices + ceil_div(rope_dims, SLICE)) + 13)
        scores, epilogue = 2560 * slices + 1152, 4 * rope_dims + 128
        stages = min(((room - epilogue) // splits - scores) // stage, 3)
        partials = chosen.heads * (4 * round_up(code_dims + rope_dims, 4) + 96)
        return splits * slices, stages, splits * max(stages * stage + scores, partials) + epilogue

    def variant(self, chosen: Plan) -> Variant[AttentionParams]:
        warps, stages, shared_bytes = self.resources(chosen)
        return (WGMMA if chosen.uses_wgmma else MMA).variant(
            self.gpu,
            Format=self.row_format,
            First=self.kinds[0]._asdict(),
            Last=self.kinds[-1]._asdict(),
            HAS_FIRST=len(self.kinds) > 1,
            Element=self.dtype,
            HAS_INVERSE_ROPE=self.position_type is not None,
            Position=self.position_type or "Absent",
            HEADS=chosen.heads,
            BLOCK_SPLITS=chosen.block_splits,
            CLUSTER_SPLITS=chosen.cluster_splits,
            STAGES=stages,
            REGISTERS=min(512 // ceil_div(warps, 4) // 8 * 8, 255),
            SHARED_BYTES=shared_bytes,
        )


@lru_cache(maxsize=4096)
def launch_for(
    problem: Problem, queries: int, heads: int, rows: tuple[int, ...], device: int
) -> tuple[Launch[AttentionParams], FastDivisor]:
    """Also returns the number of clusters that share a query's heads."""
    chosen = plan(queries, heads, rows, problem.row_format[:2], gpu=problem.gpu)
    (warps, _, shared_bytes), clusters = problem.resources(chosen), ceil_div(heads, chosen.heads)
    launch = Launch(
        problem.variant(chosen),
        device,
        queries * clusters * chosen.cluster_splits,
        32 * warps,
        shared_bytes=shared_bytes,
        cluster=chosen.cluster_splits,
        pdl=True,
    )
    return launch, fast_divisor(clusters)
