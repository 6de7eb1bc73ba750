"""The order of a product's sums along K. It depends on the weight's shape, and on nothing else.

K is cut into a few chains, each a run of tensor-core steps from zero. The chains are
added in float32, in order within groups of four, and then the groups in order.
kernels/gemm/order.cuh follows this. Users record the bytes that it gives, so it is never tuned.
"""

from functools import reduce

import numpy as np

from ..formats.weights.interface import CHUNK
from ..gpu import ceil_div, round_up

GROUP_CHAINS = 4

# Few tokens need rows x chains to fill the GPU, while many tokens pay for each further chain.
_MOST_CHAINS = ((16384, 1), (8192, 2), (2048, 4), (1024, 8), (0, 16))  # from so many rows on
_SHORT_CHAIN = 512  # columns
_CHAIN_UNIT = 128  # columns; no format's block of scales is longer, so none lies in two chains


def chain_count(n: int, k: int) -> int:
    """For a dense weight [n, k]; none is empty. An expert's matrix always has one chain."""
    count, most = 1, next(most for rows, most in _MOST_CHAINS if n >= rows)
    if n >= 1024 and k <= 4096:  # a second group would cost many tokens more than it gives few
        most = min(most, GROUP_CHAINS)
    while count < most and k > count * _SHORT_CHAIN and all(chains(k, 2 * count)):
        count *= 2
    return count


def chain_columns(k: int, count: int) -> int:
    """Of each chain but the last, which ends with K."""
    return round_up(ceil_div(k, count), _CHAIN_UNIT)


def chains(k: int, count: int) -> list[range]:
    """The chunks of 64 columns that each chain runs over."""
    chunks, length = range(ceil_div(k, CHUNK)), chain_columns(k, count) // CHUNK
    return [chunks[chain * length : (chain + 1) * length] for chain in range(count)]


def part_counts(count: int) -> list[int]:
    """How many parts a plan may cut the sum into: a part is the whole, a group or a chain."""
    return sorted({1, ceil_div(count, GROUP_CHAINS), count})


def add_chains(sums: np.ndarray) -> np.ndarray:
    """The total of float32 sums [chain, ...]."""
    firsts = range(0, len(sums), GROUP_CHAINS)
    return reduce(np.add, [reduce(np.add, sums[first : first + GROUP_CHAINS]) for first in firsts])
