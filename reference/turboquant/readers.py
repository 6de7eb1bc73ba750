"""Each format's tokens as attention takes them: scores, values and the values' scales."""

from collections.abc import Sequence

import numpy as np

from ..floats import BF16, F32, fma
from ..sums import tensor_core_dot
from . import pages, qjl
from .layout import PAGE_TOKENS, Storage
from .rotation import step_order, transform


def _rotated_queries(q: np.ndarray, flips: np.ndarray, factor: np.float32) -> np.ndarray:
    return (transform(q.astype(F32) * flips) * factor).astype(BF16)


class Reader:
    """Of some KV heads of one request."""

    dtype = BF16
    """Of the weights."""
    values: np.ndarray
    """[heads, tokens, width]"""
    scales: np.ndarray
    """[heads, tokens]"""

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int) -> np.ndarray:
        """[heads, queries, tokens], for queries [heads, queries, width] and the first tokens."""
        raise NotImplementedError

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return sums


class ExactReader(Reader):
    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.dtype, self.order = rows[0].dtype, step_order(rows[0].shape[-1])
        self.keys, self.values = rows[0][..., self.order].astype(F32), rows[1].astype(F32)
        self.scales = np.ones(self.values.shape[:-1], F32)

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int) -> np.ndarray:
        return tensor_core_dot(q[..., self.order], self.keys[:, :tokens]) * factor


class PageReader(Reader):
    def __init__(self, stored: Storage, bits: int, flips: np.ndarray) -> None:
        heads, count, width = stored["means"].shape
        self.flips, self.order = flips[0], step_order(width)
        self.means, self.steps = stored["means"][..., self.order], stored["mean_steps"]
        shape = heads, count * PAGE_TOKENS
        (self.keys, self.key_scales), (self.values, self.scales) = (
            (side.levels.reshape(*shape, width), side.scales.reshape(shape))
            for side in pages.sides_of(stored["pages"], bits, width)
        )

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int) -> np.ndarray:
        q, count = q[..., self.order], tokens // PAGE_TOKENS
        biases = tensor_core_dot(q, self.means[:, :count]) * self.steps[:, None, :count] * factor
        rotated = _rotated_queries(q, self.flips[self.order], factor)
        products = tensor_core_dot(rotated, self.keys[:, :tokens])
        return fma(products, self.key_scales[:, None, :tokens], biases.repeat(PAGE_TOKENS, axis=-1))

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return pages.unflipped(transform(sums), self.flips)


class RegionReader(Reader):
    def __init__(self, stored: Storage, flips: np.ndarray) -> None:
        self.flips, self.constants = flips, qjl.constants(flips.shape[-1])
        self.order = step_order(flips.shape[-1], in_quarters=True)
        inner, outer = self.constants.magnitudes
        levels = np.array([-outer, -inner, inner, outer], F32)
        self.keys = levels[qjl.unpack(stored["keys.codes"], 2)[..., self.order]]
        self.signs = qjl.unpack(stored["keys.signs"], 1)[..., self.order].astype(F32) * 2 - 1
        self.norms, self.residual_norms = qjl.norms_of(stored["keys.norms"][:, None])
        self.values = levels[qjl.unpack(stored["values.codes"], 2)]
        self.scales = qjl.norms_of(stored["values.norms"])[0] * self.constants.level_gain

    def scores(self, q: np.ndarray, factor: np.float32, tokens: int) -> np.ndarray:
        rotated = _rotated_queries(q, self.flips[0], factor * self.constants.level_gain)
        twice = _rotated_queries(rotated, self.flips[1], self.constants.sign_gain)
        coarse = tensor_core_dot(rotated[..., self.order], self.keys[:, :tokens])
        residual = tensor_core_dot(twice[..., self.order], self.signs[:, :tokens])
        return fma(residual, self.residual_norms[..., :tokens], coarse) * self.norms[..., :tokens]

    def rotated_back(self, sums: np.ndarray) -> np.ndarray:
        return transform(sums) * self.flips[0]
