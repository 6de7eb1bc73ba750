"""A divisor as kernels/common/divisor.cuh takes it."""

from functools import lru_cache

from ..reference.gpu import ceil_div
from ..runtime.structs import U32, Struct


class FastDivisor(Struct):
    value: U32
    multiplier: U32
    shift: U32


@lru_cache(maxsize=1024)
def fast_divisor(value: int) -> FastDivisor:
    shift = 31 + (value - 1).bit_length()
    return FastDivisor(value, ceil_div(1 << shift, value), shift)
