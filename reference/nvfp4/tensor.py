"""An NVFP4 tensor as checkpoints hold it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ..floats import E2M1_VALUES, E4M3_VALUES, F32, round_to
from ..slabs import slabs

BLOCK = 16
"""The values that share one scale."""

_BYTES = np.arange(256)
_PAIR_OF_BYTE = np.stack([E2M1_VALUES[_BYTES & 15], E2M1_VALUES[_BYTES >> 4]], -1).view(np.uint64)


@dataclass(frozen=True, eq=False)
class Tensor:
    codes: np.ndarray
    """uint8 [..., K/2]: two E2M1 codes a byte, the even column in the low nibble."""
    scales: np.ndarray
    """uint8 [..., K/16]: an E4M3 byte for each block."""
    global_scale: np.ndarray
    """float32: one number, or one for each row."""
    divides: bool = False
    """Whether the global scale is a divisor, as in compressed-tensors."""
    format: ClassVar[str] = "nvfp4"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 2)

    @np.errstate(all="ignore")
    def dequantize(self, dtype: DTypeLike = F32) -> np.ndarray:
        """code * (scale * global scale), or code * (scale / global scale), in float32."""
        combine = np.divide if self.divides else np.multiply
        units = combine(E4M3_VALUES[self.scales], self.global_scale[..., None]).reshape(-1, 1)
        codes = self.codes.reshape(-1, BLOCK // 2)
        values = np.empty((len(codes), BLOCK), dtype)
        for part in slabs(len(codes), BLOCK):
            values[part] = round_to(decode_blocks(codes[part], units[part]), dtype)
        return values.reshape(self.shape)


def globally_scaled(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return (np.divide if tensor.divides else np.multiply)(values, tensor.global_scale)


def decode_blocks(codes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Each code of [..., K/2] times its block's float32 unit, from [..., K/16]."""
    values = _PAIR_OF_BYTE.take(codes).view(F32)
    values *= units.repeat(BLOCK, axis=-1)
    return values
