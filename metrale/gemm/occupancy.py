"""What a block of the small-M kernel takes of an SM. It changes no result."""

from typing import NamedTuple

from ..reference.gemm import SmallM
from ..reference.gemm.plans import NARROW_TOKENS
from ..reference.gpu import ceil_div, round_up
from .fusion import NO_PROLOGUE, STORE
from .problem import Problem

_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 512  # for each lane of the warps that share one
_WORKING_REGISTERS = 224  # of those, the most for the warps that stay
# Spare warps delay the next launch. Up to this N x K, that costs over 8 tokens 0.1 to 0.4 us.
_FEW_WEIGHTS = 20_000_000


class Occupancy(NamedTuple):
    warps: int
    registers: int
    """The most that a thread may have."""
    has_spare_warps: bool = False


def occupancy(problem: Problem, plan: SmallM) -> Occupancy:
    """On Hopper a block takes half an SM, so that the next kernel's block can move in beside it.

    But an SM that is free first would get two blocks of one kernel, and another none. That cost a
    layer of Llama-3.1-8B 18 us. So a block starts with over half of the registers, and gives some
    back when all blocks have their SMs: a spare warp for each scheduler exits after `pdl_wait`.
    """
    gpu, warps = problem.gpu, plan.warps
    blocks, has_few_weights = plan.blocks(problem.n), problem.n * problem.k <= _FEW_WEIGHTS
    # A wide tile needs the registers more, unless several SMs are free for blocks to pair up on.
    may_pair_up = problem.m <= plan.tokens and blocks < gpu.sms * 0.95 and not has_few_weights
    if not gpu.is_hopper or blocks > gpu.sms or (plan.tokens > NARROW_TOKENS and not may_pair_up):
        return Occupancy(warps, _share(_SCHEDULER_REGISTERS, warps * (1 + gpu.is_hopper)))
    padded = round_up(warps, _SCHEDULERS) + _SCHEDULERS
    at_start = _share(_SCHEDULER_REGISTERS - _WORKING_REGISTERS, padded)
    registers = min(at_start, _share(_WORKING_REGISTERS, warps))
    is_plain = (problem.prologue, problem.epilogue) == (NO_PROLOGUE, STORE)
    if is_plain and plan.tokens > 8 and has_few_weights:
        return Occupancy(warps, registers)
    return Occupancy(padded, registers, True)


def _share(registers: int, warps: int) -> int:
    """Of a thread. They are allotted in eights."""
    return min(registers // ceil_div(warps, _SCHEDULERS) // 8 * 8, 255)
