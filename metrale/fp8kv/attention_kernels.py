"""The parameters, variants and launches of the kernels in kernels/fp8kv/attention."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..attention.output import Output
from ..common.arrays import Array
from ..common.divisor import FastDivisor, fast_divisor
from ..common.index_array import IndexArray, index_array
from ..reference.fp8kv.plans import FUSED_HEADS, Plan, slices_of
from ..reference.gpu import Gpu, ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, U32, Float, Pointer, Struct
from .pool import Format, PoolView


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
    factor: Float
    output: Output
    sinks: Pointer
    cosines: Pointer
    sines: Pointer
    rope_positions: PerQuery
    angle_rows: I32
    first_query: U32
    scores: Pointer
    score_tiles: U32


SCORES = Kernel("fp8kv/attention/scores.cu", "fp8kv::fp8_attention_scores", AttentionParams)
VALUES = Kernel("fp8kv/attention/values.cu", "fp8kv::fp8_attention_values", AttentionParams)
WGMMA = Kernel("fp8kv/attention/wgmma.cu", "fp8kv::fp8_attention_wgmma", AttentionParams)
CLUSTER = Kernel("fp8kv/attention/cluster.cu", "fp8kv::fp8_attention_cluster", AttentionParams)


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


class Step(NamedTuple):
    """A kernel of a plan, which has `blocks` for each `heads` of a query."""

    variant: Variant[AttentionParams]
    heads: int
    blocks: int
    warps: int
    shared_bytes: int


class Problem(NamedTuple):
    """All that chooses a variant, but for the plan."""

    row_format: Format
    kinds: tuple[SelectionKind, ...]
    dtype: np.dtype
    position_type: str | None
    """None if there is no inverse RoPE."""
    gpu: Gpu

    def steps(self, chosen: Plan) -> list[Step]:
        blocks, scores, values = chosen
        dims, room = self.row_format[:2], self.gpu.shared_bytes(1)
        if blocks == 1:
            return [self._step(WGMMA, FUSED_HEADS, 1, 20, room, STAGES=3)]
        if scores is None or values is None:
            stages, stored = (5, 6) if blocks == 2 else (8, 8)
            traits = {"BLOCKS": blocks, "STAGES": stages, "STORED_STAGES": stored}
            return [self._step(CLUSTER, FUSED_HEADS, blocks, 24, room, **traits)]
        of_scores = scores.heads, scores.blocks, 2 * scores.tiles, scores.shared_bytes(dims)
        blocks = slices_of(dims) // values.slices
        of_values = values.heads, blocks, values.warps, values.shared_bytes(dims)
        traits = {"SLICES": values.slices, "TILES": values.tiles, "STAGES": values.stages}
        return [
            self._step(SCORES, *of_scores, TILES=scores.tiles),
            self._step(VALUES, *of_values, **traits),
        ]

    def _step(
        self,
        kernel: Kernel[AttentionParams],
        heads: int,
        blocks: int,
        warps: int,
        shared_bytes: int,
        **traits: int,
    ) -> Step:
        variant = kernel.variant(
            self.gpu,
            Format=self.row_format,
            First=self.kinds[0]._asdict(),
            Last=self.kinds[-1]._asdict(),
            HAS_FIRST=len(self.kinds) > 1,
            Element=self.dtype,
            HAS_INVERSE_ROPE=self.position_type is not None,
            Position=self.position_type or "Absent",
            HEADS=heads,
            SHARED_BYTES=shared_bytes,
            **traits,
        )
        return Step(variant, heads, blocks, warps, shared_bytes)


@lru_cache(maxsize=4096)
def launches_for(
    problem: Problem, chosen: Plan, queries: int, heads: int, device: int
) -> tuple[Launch[AttentionParams], ...]:
    cluster = chosen.fused_blocks or 1
    return tuple(
        Launch(
            step.variant,
            device,
            (queries * ceil_div(heads, step.heads) * cluster, step.blocks // cluster),
            32 * step.warps,
            shared_bytes=step.shared_bytes,
            cluster=cluster,
            pdl=True,
        )
        for step in problem.steps(chosen)
    )
