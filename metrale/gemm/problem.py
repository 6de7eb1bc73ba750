"""What the GEMM's kernels have in common on the host."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..formats.global_scale import GlobalScale
from ..formats.weights import WeightFormat
from ..reference import Gpu
from ..runtime.structs import I32, Pointer, Struct
from .fusion import NO_PROLOGUE, STORE, Epilogue, Prologue


class Output(Struct):
    y: Pointer
    weight_scale: GlobalScale
    x_scale: GlobalScale
    bias: Pointer
    bias_is_float32: I32


Multiply = Callable[..., None]
"""Takes the addresses of x and of the weights, and the Output.

For the small-M kernel, the parameters of its prologue and of its epilogue may follow.
"""


class Problem(NamedTuple):
    """x [m, k] of `dtype`, times weights [n, k]."""

    m: int
    n: int
    k: int
    dtype: np.dtype
    weights: WeightFormat
    device: int
    gpu: Gpu
    prologue: Prologue = NO_PROLOGUE
    epilogue: Epilogue = STORE

    @property
    def traits(self) -> dict[str, object]:
        return {"Element": self.dtype, "Weights": self.weights.cuda_type}


@lru_cache(maxsize=4096)
def remembered(pack: Callable[[int, int], Any], x: int, w: int) -> Any:
    """The parameters that depend only on the addresses of x and of the weights, which recur."""
    return pack(x, w)
