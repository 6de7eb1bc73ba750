"""Launches kernels/gemm/many_rows."""

import math

from .. import runtime
from ..reference.floats import U8
from ..reference.gemm.plans import PLAIN_CHUNK_BYTES, STRIP_ROWS, ManyRows, Teamwork
from ..reference.gpu import ceil_div, round_up
from . import boxes
from .product import OUTPUT, Multiply, Product

SOURCE = "gemm/many_rows/kernel.cu"
ADD_SOURCE = "gemm/many_rows/add_splits.cu"

_PARAMETERS = f"128s128s128s128sii {OUTPUT}P5i i i i"
_ADD_PARAMETERS = f"{OUTPUT} P i i i"
_CONTROL_BYTES = 1024
_MOST_STAGES = 12
_SHORT_K = 4096
_ADD_WARPS = 4


def defines(product: Product, plan: ManyRows) -> dict[str, object]:
    return product.defines | {
        "PLAN_TOKENS": plan.tokens,
        "PLAN_GROUPS": plan.groups,
        "PLAN_WARP_TILES": plan.warp_tiles,
        "BLOCKS_PER_SM": 2 if _is_small(plan) else 1,
    }


def prepare(product: Product, plan: ManyRows) -> Multiply:
    m, n, k, device, gpu = product.m, product.n, product.k, product.device, product.gpu
    sharers = 2 if plan.teamwork == Teamwork.SHARE_X else 1
    token_blocks = ceil_div(m, plan.tokens)
    stages, shared_bytes = _ring(product, plan)
    resident = gpu.sms * (gpu.shared_bytes(1) // shared_bytes)
    teams = min(token_blocks * ceil_div(n, plan.rows * sharers), resident // sharers)
    launch = runtime.Launch(
        runtime.kernel(SOURCE, "many_rows", _PARAMETERS, device, **defines(product, plan)),
        (sharers * plan.splits, teams),
        (plan.groups + 1) * 128,
        shared_bytes=shared_bytes,
        cluster=2 if plan.teamwork in (Teamwork.SHARE_X, Teamwork.HALVE_K) else 1,
        dependent=True,
    )
    # Blocks that share x each copy half a box, so they cannot use a shorter one.
    last_tokens = plan.tokens if sharers > 1 else (m - 1) % plan.tokens + 1
    last_rows = (n - 1) % plan.rows + 1
    if product.is_tiled:
        last_rows = ceil_div(last_rows, STRIP_ROWS) * STRIP_ROWS
    weight_boxes = boxes.of_tiles if product.is_tiled else boxes.of_rows
    x_map, last_x_map, w_map, last_w_map = map(
        runtime.tma_descriptors_of,
        [boxes.of_rows(m, k, tokens // sharers) for tokens in (plan.tokens, last_tokens)]
        + [weight_boxes(n, k, rows) for rows in (plan.rows, last_rows)],
    )
    # The band that makes a wave of patches read the fewest bytes.
    band = math.isqrt(
        resident * plan.rows * product.chunk_bytes // (plan.tokens * PLAIN_CHUNK_BYTES)
    )
    last_bytes = last_tokens * PLAIN_CHUNK_BYTES, last_rows * product.chunk_bytes
    is_read_once = token_blocks <= 2  # two blocks read it at the same moment
    sizes = m, n, k, plan.splits, plan.teamwork, stages, max(band, 1), is_read_once

    def multiply(x: int, w: int, output: tuple[int, ...], workspace: int = 0) -> None:
        maps = x_map(x), w_map(w), last_x_map(x), last_w_map(w)
        launch(*maps, *last_bytes, *output, workspace, *sizes)

    if plan.teamwork != Teamwork.WORKSPACE:
        return multiply

    add = runtime.Launch(
        runtime.kernel(ADD_SOURCE, "add_splits", _ADD_PARAMETERS, device, **product.defines),
        ceil_div(ceil_div(m, 8) * ceil_div(n, 16), _ADD_WARPS),
        _ADD_WARPS * 32,
        shared_bytes=1,  # keeps the SM set up for much shared memory, as the next GEMM needs
        dependent=True,
    )
    workspace_shape = (plan.workspace_bytes(m, n),)

    def multiply_and_add(x: int, w: int, output: tuple[int, ...]) -> None:
        workspace = runtime.empty(workspace_shape, U8, device, workspace="partial sums")
        address = workspace.data.ptr
        multiply(x, w, output, address)
        add(*output, address, m, n, plan.splits)

    return multiply_and_add


def _is_small(plan: ManyRows) -> bool:
    """Whether two blocks' registers fit on an SM."""
    return plan.warp_tiles == 1 and plan.groups <= 2 and plan.tokens * plan.groups <= 128


def stages_within(room: int, product: Product, plan: ManyRows) -> int:
    stage = round_up(plan.tokens * PLAIN_CHUNK_BYTES + plan.rows * product.chunk_bytes, 1024)
    return min((room - _CONTROL_BYTES) // stage, _MOST_STAGES)


def _ring(product: Product, plan: ManyRows) -> tuple[int, int]:
    """The number of stages, and the shared memory of a block."""
    patch = 0 if plan.teamwork == Teamwork.WORKSPACE else plan.tokens * (plan.rows + 8) * 2
    whole, half = (product.gpu.shared_bytes(blocks) for blocks in (1, 2))
    alone, beside_next = (stages_within(room - patch, product, plan) for room in (whole, half))
    # A short kernel gains from leaving room for the next one to start, if its ring stays deep.
    # With more patches than SMs, a second block of its own hides the first one's waits.
    is_short = product.k <= _SHORT_K * plan.splits
    has_rounds = plan.patches(product.m, product.n) > product.gpu.sms
    if _is_small(plan) and (is_short or has_rounds) and beside_next >= 5 and patch:
        return beside_next, half
    return alone, whole
