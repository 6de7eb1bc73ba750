"""What the two GEMM kernels have in common on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import KERNEL_TYPE, Array
from ..reference import Gpu
from ..reference.gemm.plans import PLAIN_CHUNK_BYTES, TILED_CHUNK_BYTES

OUTPUT = "PPiiPiiPi"
"""The kernels' Output: y, the weights' global scale, x's, the bias, and whether that is float32."""

GATED_RUN = 16

Multiply = Callable[[int, int, tuple[Any, ...]], None]
"""Takes the addresses of x and of the weights, and the fields of the Output.

For the few-rows kernel, the fields of the Residual may follow.
"""


class Ending(NamedTuple):
    """What the few-rows kernel does with its results, and how it shares an SM with the next."""

    name: str = "AS_IT_IS"
    """As in kernels/gemm/endings.cuh."""
    extra_bytes: int = 0
    """Of shared memory, beyond half an SM's. With any, no SM is given two of the blocks."""
    residual: Array = None
    factor: float = 1.0


NO_ENDING = Ending()


class Product(NamedTuple):
    m: int
    n: int
    k: int
    dtype: np.dtype
    weight_dtype: np.dtype | None
    """None for NVFP4."""
    device: int
    gpu: Gpu
    ending: str = NO_ENDING.name
    extra_bytes: int = 0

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
