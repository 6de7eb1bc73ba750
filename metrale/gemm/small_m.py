"""Launches kernels/gemm/small_m."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .. import runtime
from ..formats.weights.layouts import ROW_MAJOR
from ..reference import Gpu
from ..reference.formats.weights.interface import STRIP_ROWS
from ..reference.gemm import Plan, SmallM, plan_for
from ..reference.gemm.plans import NARROW_TILES
from ..reference.gemm.small_m import MOST_RESIDENT_COLUMNS
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, Pointer, Struct, TmaDescriptor
from .fusion import NO_PARAMS, NO_PROLOGUE
from .occupancy import occupancy
from .problem import Multiply, Output, Problem, remembered

_KIB = 1024


class Timing(Struct):
    """Keeps memory busy from one kernel into the next. A trigger lets the next kernel start."""

    early_stages: I32 = 0
    """Fetched while earlier kernels run. An SM's loads queue in order, so more would delay the end
    of those kernels, and our first x."""
    prefetched_stages: I32 = 0
    """Drawn into L2 once the pipeline is full, to bridge the wait for the first empty stage."""
    stages_after_trigger: I32 = 0
    """A kernel that starts sooner competes with ours for memory."""
    triggers_at_start: I32 = False
    """Even before our pdl_wait. That pays if we have nothing left to fetch, and the next much."""


class Operands(Struct):
    x_tma: TmaDescriptor
    weights_tma: TmaDescriptor
    x: Pointer
    weights: Pointer
    tokens: I32
    rows: I32
    columns: I32
    chain_stages: I32
    timing: Timing


@cache
def _kernel(prologue_params: Any, epilogue_params: Any) -> Kernel:
    class Params(Struct):
        operands: Operands
        output: Output
        prologue: prologue_params
        epilogue: epilogue_params

    return Kernel("gemm/small_m/kernel.cu", "gemm::gemm_small_m", Params)


def allows_prologue(m: int, n: int, k: int, plan: Plan, gpu: Gpu) -> bool:
    """Each further wave of blocks would pay for it again."""
    is_one_wave = isinstance(plan, SmallM) and plan.blocks(n) <= gpu.sms
    return m == 1 and gpu.is_hopper and is_one_wave and k <= MOST_RESIDENT_COLUMNS


def room(gpu: Gpu, real_gpu: Gpu) -> int:
    """A block's even share of shared memory. The real GPU may have less than the planned one."""
    return min(gpu.shared_bytes(2 if gpu.is_hopper else 1), real_gpu.shared_bytes(1))


def mainloop_traits(problem: Problem, plan: SmallM, room: int) -> dict[str, object]:
    tile = {"TOKENS": plan.tokens, "STRIPS": plan.strips, "WARP_TILES": plan.warp_tiles}
    parts = {"CHAINS": plan.chain_count, "SPLITS": plan.splits, "K_WARPS": plan.k_warps}
    return problem.traits | tile | parts | {"DEPTH": plan.depth, "SHARED_BYTES": room}


def variant(problem: Problem, plan: SmallM, room: int) -> Variant:
    prologue, epilogue, share = problem.prologue, problem.epilogue, occupancy(problem, plan)
    return _kernel(prologue.params, epilogue.params).variant(
        problem.gpu,
        **mainloop_traits(problem, plan, room),
        Prologue=prologue.cuda_type,
        Epilogue=epilogue.cuda_type,
        WARPS=share.warps,
        REGISTERS=share.registers,
        HAS_SPARE_WARPS=share.has_spare_warps,
    )


def operands_at(
    problem: Problem, plan: SmallM, timing: Timing, *, gathers_x: bool = False
) -> Callable[[int, int], Operands]:
    """A function of the addresses of x and of the weights."""
    m, n, k, layout = problem.m, problem.n, problem.k, problem.weights.layout
    x_layout = ROW_MAJOR.tma_of_chunks(m, k, plan.tokens, plan.depth)
    w_layout = layout.tma_of_chunks(n, k, plan.strips * STRIP_ROWS, plan.depth)

    def operands(x: int, w: int) -> Operands:
        has_tma = problem.gpu.is_hopper
        x_tma = runtime.tma_descriptors_of(x_layout)(x) if has_tma and not gathers_x else b""
        w_tma = runtime.tma_descriptors_of(w_layout)(w) if has_tma else b""
        return Operands(x_tma, w_tma, x, w, m, n, k, plan.chain_stages(k), timing)

    return partial(remembered, operands)


def prepare(problem: Problem, plan: SmallM) -> Multiply:
    m, n, device = problem.m, problem.n, problem.device
    own_room, share = room(problem.gpu, runtime.real_gpu(device)), occupancy(problem, plan)
    if plan.tokens in NARROW_TILES and problem.prologue == NO_PROLOGUE:
        for tokens in NARROW_TILES:  # so that a decode batch can change its size with no compile
            narrow = plan_for(problem.weights.twin, tokens, n, problem.k, problem.gpu)
            assert isinstance(narrow, SmallM)
            runtime.load(variant(problem, narrow, own_room), device)
    chosen = variant(problem, plan, own_room)
    launch = Launch(
        chosen,
        device,
        (plan.blocks(n), ceil_div(m, plan.tokens)),
        share.warps * 32,
        shared_bytes=own_room,
        cluster=plan.splits,
        pdl=True,
    )
    operands, params = operands_at(problem, plan, _timing(problem, plan)), chosen.kernel.params

    def multiply(
        x: int, w: int, output: Output, prologue: Struct = NO_PARAMS, epilogue: Struct = NO_PARAMS
    ) -> None:
        launch(params(operands(x, w), output, prologue, epilogue))

    return multiply


def _timing(problem: Problem, plan: SmallM) -> Timing:
    weight_bytes, stage_bytes = plan.stage_bytes(problem.weights.twin.chunk_bytes)
    stages = plan.stages(problem.k)
    if problem.weights.layout.is_library_owned:
        block_bytes, is_memory_bound = stages * weight_bytes, plan.tokens <= 8
        early_bytes = min(max(block_bytes // 2, 48 * _KIB), 84 * _KIB)
        after_trigger = round((40 if is_memory_bound else 24) * _KIB / stage_bytes) + stages // 28
        # Without clusters, so early a trigger costs 10% at 144 KiB.
        if is_memory_bound and block_bytes <= (150 if plan.splits > 1 else 128) * _KIB:
            after_trigger = stages
    elif plan.blocks(problem.n) > problem.gpu.sms:  # blocks overlap each other anyway
        return Timing(early_stages=1, stages_after_trigger=1)
    else:
        early_bytes, after_trigger = 32 * _KIB, 0
    early = max(1, early_bytes // weight_bytes)
    return Timing(
        early_stages=early,
        prefetched_stages=round(24 * _KIB / stage_bytes),
        stages_after_trigger=after_trigger,
        triggers_at_start=stages <= early and problem.epilogue.precedes_long_gemm,
    )
