"""What a block of the small-M kernel takes of an SM. It changes no result."""

from typing import NamedTuple

from ..reference.gemm.plans import NARROW_TOKENS, SmallM
from ..reference.gpu import ceil_div, round_up
from .problem import Problem

_UNEVEN_BYTES = 256  # the kernel leaves this much of its room unused
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 512  # for each lane of the warps that share one
_LEFT_REGISTERS = 224  # by any block that claims them
_FEWEST_REGISTERS = 56


class Occupancy(NamedTuple):
    warps: int
    registers: int
    """The most that a thread may have."""
    extra_bytes: int = 0
    """Of shared memory, beyond an even share."""
    claims_registers: bool = False
    """Whether a thread takes them all, needed or not."""


def occupancy(problem: Problem, plan: SmallM) -> Occupancy:
    """On Hopper a block takes half an SM, so that the next kernel's block can move in beside it.

    But after a kernel of another shape, an SM that is free first gets two blocks of the next, and
    another gets none. That cost a layer of Llama-3.1-8B 20 us. A decoder's projections widen and
    narrow in turn, so the narrowing ones claim just over half of the shared memory, and the
    widening ones of the registers. No SM then has room for two blocks of one GEMM, and each has
    room for one of the next.
    """
    gpu, warps = problem.gpu, plan.warps
    is_one_wave = gpu.is_hopper and plan.blocks(problem.n) <= gpu.sms
    if not (problem.fusion.is_in_decoder and is_one_wave and plan.tokens <= NARROW_TOKENS):
        return Occupancy(warps, _share(_SCHEDULER_REGISTERS, warps * (1 + gpu.is_hopper)))
    if problem.n <= problem.k:
        registers = max(_share(_LEFT_REGISTERS, warps), _FEWEST_REGISTERS)
        return Occupancy(warps, registers, _UNEVEN_BYTES)
    over_half = min(_share(_SCHEDULER_REGISTERS // 2, warps) + 8, 248)
    return Occupancy(round_up(warps, _SCHEDULERS), over_half, -_UNEVEN_BYTES, True)


def _share(registers: int, warps: int) -> int:
    """Of a thread. They are allotted in eights."""
    return min(registers // ceil_div(warps, _SCHEDULERS) // 8 * 8, 255)
