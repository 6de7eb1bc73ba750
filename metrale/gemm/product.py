"""What the two GEMM kernels have in common on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common.arrays import KERNEL_TYPE
from ..reference import Gpu
from ..reference.gemm.plans import PLAIN_CHUNK_BYTES, TILED_CHUNK_BYTES

OUTPUT = "PPiiPiiPi"
"""The kernels' Output: y, the weights' global scale, x's, the bias, and whether that is float32."""

Multiply = Callable[..., None]
"""Takes the addresses of x and of the weights, and the fields of the Output.

For the few-rows kernel, the fields of its Fused may follow.
"""


class Fusion(NamedTuple):
    """The stages that the few-rows kernel does around its product."""

    is_normed: bool = False
    ending: str = "AS_IT_IS"
    """As in kernels/gemm/endings.cuh."""
    recipe: str | None = None
    """The kernels' name for one that quantises x, instead of the norm."""


class Product(NamedTuple):
    m: int
    n: int
    k: int
    dtype: np.dtype
    weight_dtype: np.dtype | None
    """None for NVFP4."""
    device: int
    gpu: Gpu
    fusion: Fusion = Fusion()

    @property
    def is_tiled(self) -> bool:
        return self.weight_dtype is None

    @property
    def defines(self) -> dict[str, object]:
        return {
            "ELEMENT": KERNEL_TYPE[self.dtype],
            "WEIGHTS": "NVFP4" if self.weight_dtype is None else KERNEL_TYPE[self.weight_dtype],
            "HOPPER": int(self.gpu.is_hopper),
        }

    @property
    def chunk_bytes(self) -> int:
        """Of one row of weights."""
        return TILED_CHUNK_BYTES if self.is_tiled else PLAIN_CHUNK_BYTES
