"""The limits of a KV cache, and the checks that pools and caches share."""

import numpy as np

from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..reference.floats import BF16, F16

MAX_REQUESTS, MAX_HEADS = 1 << 16, 1 << 10
LEAST_HEAD_DIM, MAX_HEAD_DIM = 32, 256
MAX_ROWS = 1 << 28
"""Of the queries, or the keys, of one call."""
MAX_SEED = (1 << 64) - 1

PACKED, PADDED = ("tokens", "heads", "head_dim"), ("batch", "tokens", "heads", "head_dim")


def tokens(
    name: str, value: object, held: np.dtype | None, device: Device, axes: tuple[str, ...]
) -> Array:
    """An array with these axes that a cache of dtype `held` can take."""
    found = arrays.array(name, value, FLOATS)
    arrays.require_device(name, arrays.device_of(found), device)
    require_safe(name, found.dtype, held)
    if found.ndim != len(axes):
        raise ValueError(f"{name} has shape {found.shape}; it must be [{', '.join(axes)}]")
    if found.size > MAX_ROWS * found.shape[-1]:
        raise ValueError(f"{name} has shape {found.shape}; the limit is 2^28 rows in one call")
    return found


def require_safe(name: str, given: np.dtype, held: np.dtype | None) -> None:
    if held is not None and held == F16 and given != F16:
        raise TypeError(f"{name} has dtype {given}, which a float16 cache cannot hold safely")


def half_for(tokens: Array) -> np.dtype:
    """The 16-bit type that holds these tokens safely."""
    return F16 if tokens.dtype == F16 else BF16


def require_gqa(name: str, heads: int, kv_heads: int) -> None:
    if not heads or heads % kv_heads:
        raise ValueError(
            f"{name} has {heads} heads; it needs a multiple of the {kv_heads} KV heads"
        )
