"""Launches kernels/gemm/few_rows."""

from .. import runtime
from ..reference import Gpu
from ..reference.gemm.plans import CHUNK, NARROW_TOKENS, PLAIN_CHUNK_BYTES, STRIP_ROWS, FewRows
from ..reference.gpu import ceil_div
from . import boxes
from .product import OUTPUT, Multiply, Product

SOURCE = "gemm/few_rows/kernel.cu"
_PARAMETERS = f"128s128sPP8i {OUTPUT}"
KNOBS = dict(head=48, ahead=36, lead=48, pace=1.0, gate=1, cap=24)


def shared_bytes(gpu: Gpu) -> int:
    """On Hopper a block takes half an SM, so that the next kernel's block can move in early."""
    return gpu.shared_bytes(2 if gpu.is_hopper else 1)


def defines(product: Product, plan: FewRows, room: int) -> dict[str, object]:
    return product.defines | {
        "PLAN_IS_WIDE": int(plan.tokens > NARROW_TOKENS),
        "PLAN_STRIPS": plan.strips,
        "PLAN_WAYS": plan.ways,
        "PLAN_SPLITS": plan.splits,
        "SHARED_BYTES": room,
        "CAP": KNOBS["cap"],
    }


def prepare(product: Product, plan: FewRows) -> Multiply:
    m, n, k, *_, device, gpu = product
    room = min(shared_bytes(gpu), runtime.real_gpu(device).shared_bytes(1))
    name = f"few_rows_{plan.tokens}"
    launch = runtime.Launch(
        runtime.kernel(SOURCE, name, _PARAMETERS, device, **defines(product, plan, room)),
        (plan.blocks(n), ceil_div(m, plan.tokens)),
        (plan.strips * plan.ways + 2) * 32,
        shared_bytes=room,
        cluster=plan.splits,
        dependent=True,
    )
    sizes = m, n, k, *_timing(product, plan)
    if not gpu.is_hopper:
        return lambda x, w, output: launch(b"", b"", x, w, *sizes, *output)
    weight_boxes = boxes.of_tiles if product.is_tiled else boxes.of_chunks
    w_map = runtime.tensor_maps_of(weight_boxes(n, k, plan.strips * STRIP_ROWS, plan.ways))
    x_map = runtime.tensor_maps_of(boxes.of_chunks(m, k, plan.tokens, plan.ways))
    return lambda x, w, output: launch(x_map(x), w_map(w), x, w, *sizes, *output)


def _timing(product: Product, plan: FewRows) -> tuple[int, ...]:
    weight_bytes = plan.ways * plan.strips * STRIP_ROWS * product.chunk_bytes
    stage_bytes = weight_bytes + plan.ways * plan.tokens * PLAIN_CHUNK_BYTES
    blocks = plan.blocks(product.n)
    stages = plan.stages(ceil_div(product.k, CHUNK))
    is_paced = blocks <= product.gpu.sms and stages * weight_bytes > 200 * 1024
    return (
        max(1, round(KNOBS["head"] * 1024 / weight_bytes)),
        round(KNOBS["ahead"] * 1024 / weight_bytes),
        round(KNOBS["lead"] * 1024 / stage_bytes),
        int(
            KNOBS["pace"]
            * is_paced
            * blocks
            * weight_bytes
            / runtime.peak_bandwidth(product.device)
        ),
        KNOBS["gate"],
    )
