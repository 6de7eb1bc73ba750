"""What a block of the few-rows kernel takes of an SM.

On Hopper it takes half, so that the next kernel's block can move in beside it. But after a kernel
of another shape, the SMs that are free first would get two blocks and others none. So a stream's
products take turns at claiming a little more than half the shared memory or the registers. Then
no SM has room for two blocks of one product, and each has room for one of the next.
"""

from typing import NamedTuple

from .. import runtime
from ..reference import Gpu
from ..reference.gemm.plans import NARROW_TOKENS, FewRows
from ..reference.gpu import ceil_div

_UNEVEN_BYTES = 256  # the kernel leaves this much of its room unused
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 512  # for each lane of the warps that share one
_LEFT_REGISTERS = 224  # by any block that claims them
_FEWEST_REGISTERS = 56

_turns: dict[tuple[int, int], int] = {}  # by device and stream


class Claim(NamedTuple):
    warps: int
    registers: int
    """The most that a thread may have."""
    extra_bytes: int = 0
    takes_all_registers: bool = False


def claims(plan: FewRows, blocks: int, gpu: Gpu) -> list[Claim]:
    """Those that launches of this plan take turns at."""
    warps = plan.strips * plan.ways + 2
    if not gpu.is_hopper or blocks > gpu.sms or plan.tokens > NARROW_TOKENS:
        return [Claim(warps, _share(_SCHEDULER_REGISTERS, warps * (1 + gpu.is_hopper)))]
    over_half = min(_share(_SCHEDULER_REGISTERS // 2, warps) + 8, 248)
    return [
        Claim(warps, max(_share(_LEFT_REGISTERS, warps), _FEWEST_REGISTERS), _UNEVEN_BYTES),
        Claim(ceil_div(warps, _SCHEDULERS) * _SCHEDULERS, over_half, -_UNEVEN_BYTES, True),
    ]


def next_turn(device: int) -> int:
    key = device, runtime.cupy().cuda.get_current_stream(device).ptr
    turn = _turns[key] = 1 - _turns.get(key, 1)
    return turn


def _share(registers: int, warps: int) -> int:
    """Of a thread. They are allotted in eights."""
    return min(registers // ceil_div(warps, _SCHEDULERS) // 8 * 8, 255)
