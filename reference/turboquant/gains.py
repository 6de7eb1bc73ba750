"""The powers of two that divide outlier key channels: the twin of kernels/turboquant/gains.cuh."""

import numpy as np

from ..floats import F32
from ..kv.ring import GROUP_TOKENS

# A float32's bits rise with its logarithm, by 2^23 an octave.
_HALF_OCTAVE, _MEDIAN_BITS = 1 << 22, 0x7FF8_0000
_LARGEST_EXPONENT = 10


@np.errstate(all="ignore")
def gain_exponents(keys: np.ndarray, head_dim: int) -> np.ndarray:
    """[heads, width], from the first group's keys [heads, 32, width]."""
    shares = keys.astype(F32) / GROUP_TOKENS
    sums = (np.abs(each).cumsum(axis=1)[:, -1] for each in (np.diff(shares, axis=1), shares))
    changes, sizes = (np.where(np.isfinite(each), each, 0).view(np.int32) for each in sums)
    median = np.sort(sizes[:, :head_dim])[:, head_dim // 2, None] & _MEDIAN_BITS
    excess = changes.astype(np.int64) - median - _HALF_OCTAVE
    return (excess >> 23).clip(0, _LARGEST_EXPONENT) * (median > 0)
