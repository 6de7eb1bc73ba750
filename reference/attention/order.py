"""The order of attention's sums. It is the specification, which every kernel follows.

Tokens are cut into tiles by their position, and tile t belongs to chain t % chains. A chain is one
online softmax over its tiles, and the chains are merged in order. Tokens that a query does not see
change none of its sums.
"""

import numpy as np

from ..gpu import Gpu, ceil_div
from ..sums import is_exact
from .softmax import Partial, empty_chain, gathered, merged, updated

TILE_TOKENS = 128


def chains_of(kv_heads: int) -> int:
    """Enough for one request to fill a large GPU."""
    return 32 if kv_heads >= 4 else 64 if kv_heads >= 2 else 128


def in_order(
    scores: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray | None,
    dtype: np.dtype,
    gpu: Gpu,
    first_tile: int = 0,
    chains: int = 1,
) -> Partial:
    """Attention over whole tiles, from `first_tile` on. The operands are those of `updated`.

    With "blas" arithmetic no order holds, so all the tokens are one tile.
    """
    tiles = ceil_div(scores.shape[-1], TILE_TOKENS) if is_exact() else 1
    scores = np.moveaxis(scores.reshape(*scores.shape[:-1], tiles, -1), -2, 0)
    values = np.moveaxis(values.reshape(*values.shape[:-2], tiles, -1, values.shape[-1]), -3, 0)
    if scales is not None:
        scales = np.moveaxis(scales.reshape(*scales.shape[:-1], tiles, -1), -2, 0)

    each = empty_chain((min(tiles, chains), *scores.shape[1:-1], values.shape[-1]))
    for first in range(0, tiles, chains):
        some, busy = slice(first, first + chains), slice(tiles - first)
        own_scales = None if scales is None else scales[some]
        each.put(busy, updated(each.at(busy), scores[some], values[some], dtype, gpu, own_scales))
    each = gathered(each)
    first_chain, *others = np.argsort((first_tile + np.arange(len(each.max))) % chains)
    whole = each.at(first_chain)
    for chain in others:
        whole = merged(whole, each.at(chain))
    return whole
