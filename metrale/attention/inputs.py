"""Attention's options, and the structs of kernels/attention that hold what it reads."""

from functools import lru_cache
from typing import NamedTuple

from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..kv.view import PackedBatch, PackedTokens, PackedView
from ..reference.attention.mask import CAUSAL, NO_WINDOW, Mask, SoftCap
from ..reference.attention.softmax import factor_of
from ..runtime.structs import I32, Float, Pointer, Struct
from .output import checked_scale

LEAST_SOFTCAP, MAX_SOFTCAP = 1e-30, 1e30


class Options(NamedTuple):
    scale: float
    mask: Mask = CAUSAL
    softcap: float | None = None
    sinks: Array = None
    """Dense float32."""


def checked_options(
    operation: str,
    shape: tuple[int, ...],
    device: Device,
    scale: object,
    window: object,
    softcap: object,
    sinks: object,
) -> Options:
    """For queries of this shape, [heads, head_dim]."""
    mask, cap, (heads, head_dim) = CAUSAL, None, shape
    if window is not None:
        size = arrays.integer(f"{operation}: window", window, 1, (1 << 63) - 1)
        mask = Mask(window=min(size, NO_WINDOW))
    if softcap is not None:
        cap = arrays.positive(f"{operation}: softcap", softcap)
        if not LEAST_SOFTCAP <= cap <= MAX_SOFTCAP:
            raise ValueError(
                f"{operation}: softcap is {cap}; it must be from {LEAST_SOFTCAP} to {MAX_SOFTCAP}"
            )
    if sinks is not None:
        sinks = arrays.checked(f"{operation}: sinks", sinks, FLOATS, (heads,), device)
        sinks = arrays.float32s(f"{operation}: sinks", sinks, device)
        sinks = sinks if device is None else arrays.dense(sinks)
    return Options(checked_scale(operation, scale, head_dim), mask, cap, sinks)


class PackedMask(Struct):
    is_causal: I32
    window: I32


class PackedCap(Struct):
    limit: Float
    inverse: Float


class PackedRouting(Struct):
    least_split_rows: I32
    least_whole_rows: I32
    short_tiles: I32


class Inputs(Struct):
    view: PackedView
    batch: PackedBatch
    fresh: PackedTokens
    queries: Pointer
    sinks: Pointer
    mask: PackedMask
    cap: PackedCap
    factor: Float
    routing: PackedRouting


@lru_cache(maxsize=1024)
def scoring(scale: float, mask: Mask, softcap: float | None) -> tuple[PackedMask, PackedCap, float]:
    """Those fields of Inputs."""
    limit, inverse = map(float, SoftCap.of(softcap)) if softcap else (0, 0)
    return PackedMask(*mask), PackedCap(limit, inverse), float(factor_of(scale))
