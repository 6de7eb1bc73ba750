"""Which kernel runs a GEMM, and who makes which part of it. A plan changes no result."""

from functools import lru_cache

from ..formats.weights import NVFP4, UNQUANTIZED, WeightFormat
from ..gpu import H100, Gpu
from . import large_m, small_m
from .estimates import Shape
from .large_m import LargeM
from .small_m import SmallM

NARROW_TOKENS = 16
"""Up to this many tokens share the plans of the NARROW_TILES, so a decode batch has few kernels."""
NARROW_TILES = (1, 8, NARROW_TOKENS)

Plan = SmallM | LargeM


def plan(m: int, n: int, k: int, *, nvfp4: bool = True, gpu: Gpu = H100) -> Plan:
    """For x [m, k] times NVFP4 or 16-bit weights [n, k]. No size may be zero."""
    return plan_for(NVFP4 if nvfp4 else UNQUANTIZED, m, n, k, gpu)


@lru_cache(maxsize=4096)
def plan_for(weights: WeightFormat, m: int, n: int, k: int, gpu: Gpu) -> Plan:
    shape = Shape(next((tokens for tokens in NARROW_TILES if tokens >= m), m), n, k, weights)
    choices: list[Plan] = [*small_m.candidates(shape, gpu)]
    if gpu.is_hopper and m > NARROW_TOKENS:
        choices += large_m.candidates(shape, gpu)
    best = min(choices, key=lambda choice: choice.estimate_ns(shape, gpu))
    return large_m.multicast_if_free(best, shape, gpu) if isinstance(best, LargeM) else best
