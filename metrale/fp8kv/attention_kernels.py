"""The variants and launches of the kernels in kernels/fp8kv/attend."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import runtime
RESULTS = ""
from ..common.arrays import KERNEL_TYPE
from ..reference.fp8kv.plans import SLICE, TILE_ROWS, Plan, plan
from ..reference.gpu import Gpu, ceil_div, round_up
from .pool import Format
from .selections import INTS_FIELDS, SELECTION_BYTES

_CALL = f"{SELECTION_BYTES}s{SELECTION_BYTES}sPi3If"
_ENDING = f"{RESULTS}3P{INTS_FIELDS}i"


class Block(NamedTuple):
    warps: int
    stages: int
    """The stored tiles that a team has in shared memory."""
    shared_bytes: int
    """No less than the size of the kernel's Shared."""


class Variant(NamedTuple):
    row_format: Format
    finders: tuple[str, ...]
    dtype: np.dtype
    position_type: str | None
    """None if there is no inverse RoPE."""
    gpu: Gpu

    def block(self, cut: Plan) -> Block:
        room = self.gpu.shared_bytes(1)
        if cut.has_many_heads:
            return Block(20, 3, room)
        code_dims, rope_dims = self.row_format[:2]
        slices = ceil_div(code_dims, SLICE) + ceil_div(rope_dims, SLICE)
        stage = TILE_ROWS * (SLICE * (slices + ceil_div(rope_dims, SLICE)) + 13)
        scores, ending = 2560 * slices + 1152, 4 * rope_dims + 128
        stages = min(((room - ending) // cut.teams - scores) // stage, 3)
        outgoing = cut.heads * (4 * round_up(code_dims + rope_dims, 4) + 96)
        team = max(stages * stage + scores, outgoing)
        return Block(cut.teams * slices, stages, cut.teams * team + ending)

    def attend(self, cut: Plan) -> tuple[str, dict[str, object]]:
        block = self.block(cut)
        defines = {
            "HAS_FIRST": int(len(self.finders) > 1),
            "FIRST_FINDER": self.finders[0],
            "LAST_FINDER": self.finders[-1],
            "HEADS": cut.heads,
            "TEAMS": cut.teams,
            "SPLITS": cut.splits,
            "STAGES": block.stages,
            "REGISTERS": min(512 // ceil_div(block.warps, 4) // 8 * 8, 255),
            "SHARED_BYTES": block.shared_bytes,
            "OUTPUT": KERNEL_TYPE[self.dtype],
            "TURNS_BACK": int(self.position_type is not None),
            "POSITION": self.position_type or "Absent",
        }
        source = f"fp8kv/attend/{'many' if cut.has_many_heads else 'few'}_heads.cu"
        return source, self.row_format.defines((), self.gpu) | defines


@lru_cache(maxsize=4096)
def launch_for(
    variant: Variant, queries: int, heads: int, rows: tuple[int, ...], device: int
) -> tuple[runtime.Launch, int]:
    """Also returns the number of clusters that share a query's heads."""
    cut = plan(queries, heads, rows, variant.row_format[:2], gpu=variant.gpu)
    (source, defines), block = variant.attend(cut), variant.block(cut)
    head_blocks = ceil_div(heads, cut.heads)
    launch = runtime.Launch(
        runtime.kernel(source, "attend", f"{_CALL} {_ENDING}", device, **defines),
        queries * head_blocks * cut.splits,
        32 * block.warps,
        shared_bytes=block.shared_bytes,
        cluster=cut.splits,
        dependent=True,
    )
    return launch, head_blocks
