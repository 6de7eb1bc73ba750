"""Launches kernels/gemm/few_rows."""

from collections.abc import Callable
from typing import NamedTuple

from .. import runtime
from ..reference import Gpu
from ..reference.decode import norm_warps
from ..reference.gemm.plans import CHUNK, NARROW_TOKENS, PLAIN_CHUNK_BYTES, STRIP_ROWS, FewRows
from ..reference.gpu import ceil_div
from . import boxes
from .product import OUTPUT, Claim, Multiply, Product

SOURCE = "gemm/few_rows/kernel.cu"
SOURCES = "128s128sPP9i"
"""The kernels' Sources."""
_PARAMETERS = f"{SOURCES} {OUTPUT} PPff"
_NOTHING_FUSED = 0, 0, 0, 0
_KIB = 1024
_UNEVEN_BYTES = 2 * _KIB
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 512  # for each lane of the warps that share one
_LESSER_REGISTERS = 224  # what any block that claims the registers leaves of those
_FEWEST_REGISTERS = 56
_LAUNCH_NS = 900  # from the last block's signal until the next kernel has its places


class Timing(NamedTuple):
    """Keeps memory busy from one kernel into the next. docs/kernels.md has the measurements."""

    head: int
    """Stages fetched while earlier kernels run. More would delay their end, and our first x."""
    look_ahead: int
    """Stages drawn into L2 once the ring is full, to bridge the wait for the first free slot."""
    lead: int
    """Stages left to copy when the next kernel may start."""
    stage_ns: int = 0
    """If set, no block runs faster than a stage in this time, its share of the peak bandwidth."""
    deadline_ns: int = 0
    """With stage_ns: the time at which even a slow block lets the next kernel start."""
    is_brief: bool = False
    """The head is all the weights, so the next kernel may start even before our wait."""


def shared_bytes(gpu: Gpu) -> int:
    """On Hopper a block takes half an SM, so that the next kernel's block can move in early."""
    return gpu.shared_bytes(2 if gpu.is_hopper else 1)


def room_on(product: Product) -> int:
    """The GPU that is planned for may have more than the real one."""
    return min(shared_bytes(product.gpu), runtime.real_gpu(product.device).shared_bytes(1))


def weight_maps(product: Product, plan: FewRows) -> Callable[[int], bytes]:
    cut = boxes.of_tiles if product.is_tiled else boxes.of_chunks
    return _maps(product.gpu, cut(product.n, product.k, plan.strips * STRIP_ROWS, plan.ways))


class Block(NamedTuple):
    warps: int
    registers: int
    """The most that a thread may have."""
    used_bytes: int
    """Of shared memory."""
    spare_bytes: int = 0
    takes_all_registers: bool = False


def block_for(product: Product, plan: FewRows, room: int) -> Block:
    gpu, claim, warps = product.gpu, product.fusion.claim, plan.strips * plan.ways + 2
    sharers = ceil_div(warps * (1 + gpu.is_hopper), _SCHEDULERS)
    usual = Block(warps, min(_SCHEDULER_REGISTERS // sharers // 8 * 8, 255), room)
    can_claim = gpu.is_hopper and plan.blocks(product.n) <= gpu.sms and plan.tokens <= NARROW_TOKENS
    if claim is Claim.HALF or not can_claim:
        return usual
    sharers = ceil_div(warps, _SCHEDULERS)
    if claim is Claim.SHARED_MEMORY:
        registers = max(_LESSER_REGISTERS // sharers // 8 * 8, _FEWEST_REGISTERS)
        return Block(warps, registers, room, spare_bytes=_UNEVEN_BYTES)
    registers = min(_SCHEDULER_REGISTERS // 2 // sharers // 8 * 8 + 8, 248)
    return Block(sharers * _SCHEDULERS, registers, room - _UNEVEN_BYTES, takes_all_registers=True)


def defines(product: Product, plan: FewRows, room: int) -> dict[str, object]:
    normed, block = product.k * product.fusion.is_normed, block_for(product, plan, room)
    return product.defines | {
        "NORM_COLUMNS": normed,
        "NORM_SHARES": norm_warps(normed),
        "ENDING": product.fusion.ending,
        "PLAN_IS_WIDE": int(plan.tokens > NARROW_TOKENS),
        "PLAN_STRIPS": plan.strips,
        "PLAN_WAYS": plan.ways,
        "PLAN_SPLITS": plan.splits,
        "BLOCK_WARPS": block.warps,
        "REGISTERS": block.registers,
        "TAKES_ALL_REGISTERS": int(block.takes_all_registers),
        "SHARED_BYTES": block.used_bytes,
    }


def prepare(product: Product, plan: FewRows) -> Multiply:
    m, n, k, device, gpu = product.m, product.n, product.k, product.device, product.gpu
    room = room_on(product)
    block = block_for(product, plan, room)
    name = f"few_rows_{plan.tokens}"
    launch = runtime.Launch(
        runtime.kernel(SOURCE, name, _PARAMETERS, device, **defines(product, plan, room)),
        (plan.blocks(n), ceil_div(m, plan.tokens)),
        block.warps * 32,
        shared_bytes=block.used_bytes + block.spare_bytes,
        cluster=plan.splits,
        dependent=True,
    )
    sizes = m, n, k, *_timing(product, plan)
    x_map = _maps(gpu, boxes.of_chunks(m, k, plan.tokens, plan.ways))
    w_map = weight_maps(product, plan)

    def multiply(x: int, w: int, output: tuple, fused: tuple = _NOTHING_FUSED) -> None:
        launch(x_map(x), w_map(w), x, w, *sizes, *output, *fused)

    return multiply


def _maps(gpu: Gpu, cut: runtime.Boxes) -> Callable[[int], bytes]:
    return runtime.tensor_maps_of(cut) if gpu.is_hopper else lambda _address: b""


def _timing(product: Product, plan: FewRows) -> Timing:
    weight_bytes = plan.ways * plan.strips * STRIP_ROWS * product.chunk_bytes
    stage_bytes = weight_bytes + plan.ways * plan.tokens * PLAIN_CHUNK_BYTES
    blocks, stages = plan.blocks(product.n), plan.stages(ceil_div(product.k, CHUNK))
    if blocks > product.gpu.sms and not product.is_tiled:  # blocks overlap each other anyway
        return Timing(head=1, look_ahead=0, lead=1)

    block_bytes = stages * weight_bytes
    is_memory_bound = plan.tokens <= 8 or not product.is_tiled
    if product.is_tiled:
        head_bytes = min(max(block_bytes // 2, 48 * _KIB), 84 * _KIB)
        lead = round((40 if is_memory_bound else 24) * _KIB / stage_bytes) + stages // 28
        if is_memory_bound and block_bytes <= 150 * _KIB:
            lead = stages
    else:
        head_bytes, lead = 32 * _KIB, 0
    timing = Timing(max(1, head_bytes // weight_bytes), round(24 * _KIB / stage_bytes), lead)

    if product.fusion.claim is Claim.REGISTERS and stages <= timing.head:
        return timing._replace(is_brief=True)

    # Some SMs get more bandwidth than others. If one runs empty before the next kernel starts, it
    # is given two of that kernel's blocks, which then takes a quarter longer. Where arithmetic
    # does not already hold the fast blocks back, a clock does.
    if blocks > product.gpu.sms or not is_memory_bound or block_bytes < 350 * _KIB:
        return timing
    stage_ns = int(blocks * weight_bytes / runtime.peak_bandwidth(product.device))
    first_exit_ns = (stages - timing.head) * stage_ns
    return timing._replace(stage_ns=stage_ns, deadline_ns=min(first_exit_ns - _LAUNCH_NS, 1 << 30))
