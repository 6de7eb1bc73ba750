"""The workspace of partial results, and the launch of kernels/attention/merge_partials.cu."""

from .. import runtime
from ..common.arrays import Array
from ..common.divisor import FastDivisor, fast_divisor
from ..kv.view import Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import PREFILL_ROWS, Workload
from ..reference.floats import F32
from ..reference.gpu import ceil_div, round_up
from ..reference.kv import Format
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, U32, Pointer, Struct, zeroed
from .inputs import Inputs
from .output import Output

_HEADER_FLOATS, _WARPS_PER_SM = 4, 32


class Partials(Struct):
    stored: Pointer
    queries: U32
    first_area: U32
    area_size: U32
    areas_are_by_query: U32
    splits: FastDivisor


class L2Prefetch(Struct):
    start: Pointer
    bytes: U32


class MergePartialsParams(Struct):
    inputs: Inputs
    partials: Partials
    output: Output
    upcoming: L2Prefetch
    gqa_ratio: I32


MERGE_PARTIALS = Kernel(
    "attention/merge_partials.cu", "attention::merge_partials", MergePartialsParams
)


def partial_tiles(form: Format, rows: int) -> float:
    """What so many queries' partials cost, in tiles. They are written, read and waited for."""
    return 8 * rows * form.width * F32.itemsize / (TILE_TOKENS * form.token_bytes())


def _block(target: Target, has_few_queries: bool) -> tuple[int, int]:
    """Its queries, and the threads of each."""
    return (1, round_up(target.geometry.format.width, 32)) if has_few_queries else (4, 32)


def variant(target: Target, has_few_queries: bool) -> Variant[MergePartialsParams]:
    """Few queries have many partials each, so more threads load more of them at once."""
    queries, threads = _block(target, has_few_queries)
    ahead = 32 // ceil_div(target.geometry.format.width, threads)
    return target.variant(MERGE_PARTIALS, QUERIES=queries, THREADS=threads, AHEAD=ahead)


class Merge:
    """For kernels whose blocks, all together, take so many rows at once."""

    def __init__(self, target: Target, work: Workload, splits: int, *rows: int) -> None:
        (form, _, _, kv_heads, _), _, device, gpu = target
        heads = kv_heads * work.gqa_ratio
        queries = work.tokens * heads
        # A unit's queries end at different tokens, and a window starts anywhere in a tile.
        area_size = min(chains_of(kv_heads), ceil_div(work.reach + PREFILL_ROWS, TILE_TOKENS) + 1)
        are_by_query, first = queries <= sum(rows), queries * (1 + form.has_ring)
        self._layouts = [
            (
                queries,
                first + sum(rows[:i]) * area_size * (not are_by_query),
                area_size,
                are_by_query,
                fast_divisor(splits) if splits else zeroed(FastDivisor),
            )
            for i in range(len(rows))
        ]
        count = first + min(queries, sum(rows)) * area_size
        self._shape, self._device = (count, _HEADER_FLOATS + form.width), device
        self._ratio, has_few = work.gqa_ratio, queries <= 2 * gpu.sms
        at_once, threads = _block(target, has_few)
        resident = _WARPS_PER_SM * gpu.sms // at_once
        grid = work.tokens, min(ceil_div(heads, at_once), max(resident // work.tokens, 1))
        self._merge = Launch(
            variant(target, has_few), device, grid, at_once * threads, shared_bytes=1, pdl=True
        )

    def workspace(self) -> tuple[Array, list[Partials]]:
        """And each kernel's view of it."""
        memory = runtime.empty(self._shape, F32, self._device, workspace="partials")
        return memory, [Partials(memory.data.ptr, *layout) for layout in self._layouts]

    def __call__(
        self, inputs: Inputs, partials: Partials, output: Output, upcoming: tuple[int, int]
    ) -> None:
        self._merge(
            MergePartialsParams(inputs, partials, output, L2Prefetch(*upcoming), self._ratio)
        )
