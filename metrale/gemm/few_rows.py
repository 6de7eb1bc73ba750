"""Launches kernels/gemm/few_rows."""

from collections.abc import Callable
from typing import NamedTuple

from .. import runtime
from ..reference import Gpu
from ..reference.gemm.plans import CHUNK, NARROW_TOKENS, PLAIN_CHUNK_BYTES, STRIP_ROWS, FewRows
from ..reference.gpu import ceil_div
from . import boxes
from .product import NO_ENDING, OUTPUT, Multiply, Product

SOURCE = "gemm/few_rows/kernel.cu"
SOURCES = "128s128sPP8i"
"""The kernels' Sources."""
_PARAMETERS = f"{SOURCES} {OUTPUT} Pf"
_KIB = 1024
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


def shared_bytes(gpu: Gpu) -> int:
    """On Hopper a block takes half an SM, so that the next kernel's block can move in early."""
    return gpu.shared_bytes(2 if gpu.is_hopper else 1)


def room_on(product: Product) -> int:
    """The GPU that is planned for may have more than the real one."""
    return min(shared_bytes(product.gpu), runtime.real_gpu(product.device).shared_bytes(1))


def weight_maps(product: Product, plan: FewRows) -> Callable[[int], bytes]:
    cut = boxes.of_tiles if product.is_tiled else boxes.of_chunks
    return runtime.tensor_maps_of(cut(product.n, product.k, plan.strips * STRIP_ROWS, plan.ways))


def defines(product: Product, plan: FewRows, room: int) -> dict[str, object]:
    return product.defines | {
        "ENDING": product.ending,
        "PLAN_IS_WIDE": int(plan.tokens > NARROW_TOKENS),
        "PLAN_STRIPS": plan.strips,
        "PLAN_WAYS": plan.ways,
        "PLAN_SPLITS": plan.splits,
        "SHARED_BYTES": room,
    }


def prepare(product: Product, plan: FewRows) -> Multiply:
    m, n, k, device, gpu = product.m, product.n, product.k, product.device, product.gpu
    extra = product.extra_bytes if gpu.is_hopper and plan.blocks(n) <= gpu.sms else 0
    room = room_on(product) + min(extra, 0)
    name = f"few_rows_{plan.tokens}"
    launch = runtime.Launch(
        runtime.kernel(SOURCE, name, _PARAMETERS, device, **defines(product, plan, room)),
        (plan.blocks(n), ceil_div(m, plan.tokens)),
        (plan.strips * plan.ways + 2) * 32,
        shared_bytes=room + max(extra, 0),
        cluster=plan.splits,
        dependent=True,
    )
    sizes = m, n, k, *_timing(product, plan)
    no_residual = (0, 0) if product.ending == NO_ENDING.name else ()
    if not gpu.is_hopper:
        return lambda x, w, output: launch(b"", b"", x, w, *sizes, *output, *no_residual)
    w_map = weight_maps(product, plan)
    x_map = runtime.tensor_maps_of(boxes.of_chunks(m, k, plan.tokens, plan.ways))
    return lambda x, w, output: launch(x_map(x), w_map(w), x, w, *sizes, *output, *no_residual)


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

    # Some SMs get more bandwidth than others. If one runs empty before the next kernel starts, it
    # is given two of that kernel's blocks, which then takes a quarter longer. Where arithmetic
    # does not already hold the fast blocks back, a clock does.
    if blocks > product.gpu.sms or not is_memory_bound or block_bytes < 350 * _KIB:
        return timing
    stage_ns = int(blocks * weight_bytes / runtime.peak_bandwidth(product.device))
    first_exit_ns = (stages - timing.head) * stage_ns
    return timing._replace(stage_ns=stage_ns, deadline_ns=min(first_exit_ns - _LAUNCH_NS, 1 << 30))
