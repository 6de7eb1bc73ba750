"""Which tokens a query sees: the twin of kernels/attention/mask.cuh, with the same fields."""

from typing import NamedTuple

import numpy as np


class Mask(NamedTuple):
    is_causal: bool
    """Whether a request's queries are its new tokens, each of which sees those up to its own."""

    def ends(self, before: int, length: int, most: int) -> np.ndarray:
        """For each of a request's queries, the position past the last that it sees."""
        return np.arange(before, length) + 1 if self.is_causal else np.full(most, length)

    def is_visible(self, positions: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """[queries, positions]"""
        return positions < ends[:, None]


CAUSAL, FULL = Mask(is_causal=True), Mask(is_causal=False)
