"""Which tokens a query sees, and its scores' cap: the twin of kernels/attention/mask.cuh."""

from typing import NamedTuple

import numpy as np

from ..elementary import LOG2_E, reciprocal
from ..ex2 import ex2
from ..floats import fma
from ..kv.batch import Request

NO_WINDOW = 1 << 30


class Mask(NamedTuple):
    is_causal: bool = True
    """If not, every query is at the request's last token."""
    window: int = NO_WINDOW
    """The most tokens that a query sees, with its own."""

    def visible_to(self, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the first position that it sees and the one past the last."""
        own_ends = np.arange(request.before, request.length) + 1
        ends = own_ends if self.is_causal else np.full(request.count, request.length)
        return np.maximum(ends - self.window, 0), ends

    def shortest(self, request: Request) -> int:
        """The shortest length whose exact tokens a slot must have."""
        return request.before if self.is_causal else request.length


CAUSAL, FULL = Mask(is_causal=True), Mask(is_causal=False)


class SoftCap(NamedTuple):
    """cap * tanh(score / cap). Scores, and `limit`, are in units of log 2."""

    limit: np.float32
    inverse: np.float32

    @classmethod
    def of(cls, cap: float) -> "SoftCap":
        limit = np.float32(cap) * LOG2_E
        return cls(limit, 1 / limit)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        x = scores * self.inverse
        far = fma(reciprocal(1 + ex2(x * (2 * LOG2_E))), -2 * self.limit, self.limit)
        return np.where(x * x < 2**-6, scores * fma(fma(x * x, 2 / 15, -1 / 3), x * x, 1), far)
