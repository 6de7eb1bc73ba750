"""Launches kernels/gemm/large_m."""

import math

from .. import runtime
from ..formats.weights.layouts import ROW_MAJOR
from ..reference.floats import U8
from ..reference.formats.weights.interface import CHUNK
from ..reference.gemm import Decomposition, LargeM
from ..reference.gemm.estimates import X_CHUNK_BYTES
from ..reference.gemm.order import chain_columns
from ..reference.gpu import ceil_div, round_up
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, U32, Pointer, Struct, TmaDescriptor
from .problem import Multiply, Output, Problem, remembered

_BARRIER_BYTES = 1024
_MOST_STAGES = 12
_SHORT_K = 4096
_REDUCE_WARPS = 4


class Descriptors(Struct):
    x: TmaDescriptor
    weights: TmaDescriptor
    last_x: TmaDescriptor
    last_weights: TmaDescriptor
    last_x_bytes: U32
    last_weight_bytes: U32


class ProblemParams(Struct):
    output: Output
    workspace: Pointer
    tokens: I32
    rows: I32
    columns: I32
    chain_chunks: I32
    decomposition: I32


class Params(Struct):
    tma: Descriptors
    problem: ProblemParams
    stages: I32
    band: I32
    reads_weights_once: I32


GEMM = Kernel("gemm/large_m/kernel.cu", "gemm::gemm_large_m", Params)
REDUCE = Kernel("gemm/large_m/split_k_reduce.cu", "gemm::gemm_split_k_reduce", ProblemParams)


def mainloop_traits(problem: Problem, plan: LargeM) -> dict[str, object]:
    tile = {"TOKENS": plan.tokens, "WARPGROUPS": plan.warpgroups, "WARP_TILES": plan.warp_tiles}
    sizes = {"STAGE_BYTES": _stage_bytes(problem, plan), "BARRIER_BYTES": _BARRIER_BYTES}
    parts = {"ROUNDS": plan.rounds, "PART_CHAINS": plan.part_chains}
    names = "REGISTERS", "BLOCKS_PER_SM", "IN_FLIGHT", "SPILLED"
    return problem.traits | tile | sizes | parts | dict(zip(names, plan.registers, strict=True))


def variant(problem: Problem, plan: LargeM) -> Variant[Params]:
    traits = mainloop_traits(problem, plan)
    return GEMM.variant(problem.gpu, **traits, EPILOGUE_BYTES=_epilogue_bytes(plan))


def reduce_variant(problem: Problem, plan: LargeM) -> Variant[ProblemParams]:
    parts = {"SPLITS": plan.splits, "PART_CHAINS": plan.part_chains}
    return REDUCE.variant(problem.gpu, **problem.traits, **parts)


def prepare(problem: Problem, plan: LargeM) -> Multiply:
    m, n, k, device, gpu = problem.m, problem.n, problem.k, problem.device, problem.gpu
    layout, chunk_bytes = problem.weights.layout, problem.weights.twin.chunk_bytes
    sharers = 2 if plan.decomposition == Decomposition.MULTICAST else 1
    token_blocks = ceil_div(m, plan.tokens)
    stages, shared_bytes = pipeline(problem, plan)
    resident = gpu.sms * (gpu.shared_bytes(1) // shared_bytes)
    persistent = min(token_blocks * ceil_div(n, plan.rows * sharers), resident // sharers)
    launch = Launch(
        variant(problem, plan),
        device,
        (sharers * plan.splits, persistent),
        plan.threads,
        shared_bytes=shared_bytes,
        cluster=2 if plan.decomposition == Decomposition.CLUSTER_SPLIT_K else sharers,
        pdl=True,
    )
    # The blocks of a multicast each load half of a tile of x, so they cannot use a shorter one.
    last_tokens = plan.tokens if sharers > 1 else (m - 1) % plan.tokens + 1
    last_rows = layout.loaded_rows((n - 1) % plan.rows + 1)
    x_tma, last_x_tma, w_tma, last_w_tma = map(
        runtime.tma_descriptors_of,
        [ROW_MAJOR.tma_of_chunk(m, k, tokens // sharers) for tokens in (plan.tokens, last_tokens)]
        + [layout.tma_of_chunk(n, k, rows) for rows in (plan.rows, last_rows)],
    )
    last_bytes = last_tokens * X_CHUNK_BYTES, last_rows * chunk_bytes
    # The band that makes a wave of tiles read the fewest bytes.
    band = max(1, math.isqrt(resident * plan.rows * chunk_bytes // (plan.tokens * X_CHUNK_BYTES)))
    is_read_once = token_blocks <= 2  # two blocks read it at the same moment
    sizes = m, n, k, chain_columns(k, plan.chain_count) // CHUNK, plan.decomposition

    def descriptors(x: int, w: int) -> Descriptors:
        return Descriptors(x_tma(x), w_tma(w), last_x_tma(x), last_w_tma(w), *last_bytes)

    def multiply(x: int, w: int, output: Output, workspace: int = 0) -> None:
        tma = remembered(descriptors, x, w)
        launch(Params(tma, ProblemParams(output, workspace, *sizes), stages, band, is_read_once))

    if plan.decomposition != Decomposition.WORKSPACE_SPLIT_K:
        return multiply

    reduce = Launch(
        reduce_variant(problem, plan),
        device,
        ceil_div(ceil_div(m, 8) * ceil_div(n, 16), _REDUCE_WARPS),
        _REDUCE_WARPS * 32,
        shared_bytes=1,  # keeps the SM set up for much shared memory, as the next GEMM needs
        pdl=True,
    )
    workspace_shape = (plan.workspace_bytes(m, n),)

    def multiply_and_reduce(x: int, w: int, output: Output) -> None:
        workspace = runtime.empty(workspace_shape, U8, device, workspace="partial sums")
        multiply(x, w, output, workspace.data.ptr)
        reduce(ProblemParams(output, workspace.data.ptr, *sizes))

    return multiply_and_reduce


def stages_within(room: int, problem: Problem, plan: LargeM) -> int:
    return min((room - _BARRIER_BYTES) // _stage_bytes(problem, plan), _MOST_STAGES)


def _stage_bytes(problem: Problem, plan: LargeM) -> int:
    weight_bytes = plan.rows * problem.weights.twin.chunk_bytes
    return round_up(plan.tokens * X_CHUNK_BYTES + weight_bytes, 1024)


def _epilogue_bytes(plan: LargeM) -> int:
    """For staging the results, or for half of the other block's sums in each round."""
    return plan.tokens * (plan.rows + 8) * 2 * plan.rounds


def pipeline(problem: Problem, plan: LargeM) -> tuple[int, int]:
    """The number of stages, and the shared memory of a block."""
    staging = 0 if plan.decomposition == Decomposition.WORKSPACE_SPLIT_K else _epilogue_bytes(plan)
    whole, half = (problem.gpu.shared_bytes(blocks) for blocks in (1, 2))
    alone, beside_next = (stages_within(room - staging, problem, plan) for room in (whole, half))
    # A short kernel gains from leaving room for the next one to start, if its pipeline stays deep.
    # With several waves, a second block of its own hides the first one's waits, and saves up to 6%.
    is_short = problem.k <= _SHORT_K * plan.splits
    has_waves = plan.tiles(problem.m, problem.n) > problem.gpu.sms
    fits_twice = plan.registers.blocks_per_sm == 2
    if fits_twice and (is_short or has_waves) and beside_next >= 5 and staging:
        return beside_next, half
    return alone, whole
