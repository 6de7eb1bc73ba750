"""Launches kernels/gemm/few_rows."""

from collections.abc import Callable
from typing import NamedTuple

from .. import runtime
from ..common import arrays
from ..common.arrays import Array
from ..reference import Gpu
from ..reference.decode import norm_warps
from ..reference.gemm.plans import (
    CHUNK,
    NARROW_TOKENS,
    PLAIN_CHUNK_BYTES,
    STRIP_ROWS,
    FewRows,
    Plan,
)
from ..reference.gpu import ceil_div
from . import boxes
from .claims import Claim, claims, next_turn
from .product import OUTPUT, Multiply, Product

SOURCE = "gemm/few_rows/kernel.cu"
SOURCES = "128s128sPP7i"
"""The kernels' Sources."""
_PARAMETERS = f"{SOURCES} {OUTPUT} PPff2Pi3P4iPfi"
_MOST_HELD_COLUMNS = 8192  # more would not fit in registers for the norm
_KIB = 1024


class Operands(NamedTuple):
    """Of the stages around a product: the kernel's Fused."""

    gains: Array = None
    """Float32, and no kernel may write them."""
    residual: Array = None
    eps: float = 0.0
    factor: float = 1.0
    appending: tuple[int, ...] = (0,) * 10
    x_scale: tuple[float, ...] = (0,) * 3

    def fields(self) -> tuple:
        addresses = arrays.address(self.gains), arrays.address(self.residual)
        return *addresses, self.eps, self.factor, *self.appending, *self.x_scale


_NOTHING_FUSED = Operands().fields()


def can_hold_x(m: int, n: int, k: int, cut: Plan, gpu: Gpu) -> bool:
    """Whether the kernel can norm or quantise x. Each further round of blocks would pay again."""
    is_one_round = isinstance(cut, FewRows) and cut.blocks(n) <= gpu.sms
    return m == 1 and gpu.is_hopper and is_one_round and k <= _MOST_HELD_COLUMNS


class Timing(NamedTuple):
    """Keeps memory busy from one kernel into the next. docs/kernels.md has the measurements."""

    head: int
    """Stages fetched while earlier kernels run. More would delay their end, and our first x."""
    look_ahead: int
    """Stages drawn into L2 once the ring is full, to bridge the wait for the first free slot."""
    lead: int
    """Stages left to copy when the next kernel may start."""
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


def defines(product: Product, plan: FewRows, claim: Claim, room: int) -> dict[str, object]:
    fusion = product.fusion
    held = product.k if fusion.is_normed or fusion.recipe else 0
    found = product.defines | {
        "HELD_COLUMNS": held,
        "NORM_SHARES": norm_warps(held),
        "ENDING": fusion.ending,
        "PLAN_IS_WIDE": int(plan.tokens > NARROW_TOKENS),
        "PLAN_STRIPS": plan.strips,
        "PLAN_WAYS": plan.ways,
        "PLAN_SPLITS": plan.splits,
        "BLOCK_WARPS": claim.warps,
        "REGISTERS": claim.registers,
        "TAKES_ALL_REGISTERS": int(claim.takes_all_registers),
        "SHARED_BYTES": room,
    }
    return found | {"RECIPE": fusion.recipe} if fusion.recipe else found


def prepare(product: Product, plan: FewRows) -> Multiply:
    m, n, k, device, gpu = product.m, product.n, product.k, product.device, product.gpu
    launches = [_launch(product, plan, claim) for claim in claims(plan, plan.blocks(n), gpu)]
    sizes = m, n, k, *_timing(product, plan)
    x_map = _maps(gpu, boxes.of_chunks(m, k, plan.tokens, plan.ways))
    w_map = weight_maps(product, plan)

    def multiply(x: int, w: int, output: tuple, fused: tuple = _NOTHING_FUSED) -> None:
        launch = launches[len(launches) > 1 and next_turn(device)]
        launch(x_map(x), w_map(w), x, w, *sizes, *output, *fused)

    return multiply


def _launch(product: Product, plan: FewRows, claim: Claim) -> runtime.Launch:
    name, room = f"few_rows_{plan.tokens}", room_on(product)
    options = defines(product, plan, claim, room)
    return runtime.Launch(
        runtime.kernel(SOURCE, name, _PARAMETERS, product.device, **options),
        (plan.blocks(product.n), ceil_div(product.m, plan.tokens)),
        claim.warps * 32,
        shared_bytes=room + claim.extra_bytes,
        cluster=plan.splits,
        dependent=True,
    )


def _maps(gpu: Gpu, cut: runtime.TmaLayout) -> Callable[[int], bytes]:
    return runtime.tma_descriptors_of(cut) if gpu.is_hopper else lambda _address: b""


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
    head = max(1, head_bytes // weight_bytes)
    is_brief = product.fusion.ending == "ADDED" and stages <= head  # a long product comes next
    return Timing(head, round(24 * _KIB / stage_bytes), lead, is_brief)
