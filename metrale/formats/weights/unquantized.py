"""Weights that are plain arrays."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from ml_dtypes import finfo

from ... import runtime
from ...common import arrays
from ...common.arrays import Array, Device
from ...reference.floats import BF16
from ...reference.formats.weights import UNQUANTIZED
from ..global_scale import NO_SCALE, GlobalScale
from .interface import Places, WeightFormat, WeightStack
from .layouts import ROW_MAJOR

_MOST_PREFETCHED_BYTES = 9 << 20


class Unquantized(WeightFormat):
    twin = UNQUANTIZED
    layout = ROW_MAJOR
    is_quantized = False

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.name = dtype, dtype.name
        self.cuda_type = f"weights::Unquantized<{runtime.type_name(dtype)}, Element>"

    def accepts(self, dtype: np.dtype) -> bool:
        return self.dtype in (dtype, BF16)

    def bound(self, w: Array) -> float:
        return float(finfo(w.dtype).max)

    def memory(self, values: int, nbytes: int) -> dict[str, int]:
        return {"weights": 2 * values, "padding": nbytes - 2 * values}

    def device_of(self, w: Array) -> Device:
        return arrays.device_of(w)

    def moved(self, w: Array, device: Device) -> Array:
        return arrays.moved(w, device)

    def frozen_copy(self, w: Array) -> Array:
        return arrays.read_only(arrays.copied(w))

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def take(self, w: Array, key: int | slice | np.ndarray) -> Array:
        return w[key]

    def dequantize(self, w: Array, dtype: np.dtype) -> Array:
        return w if w.dtype == dtype else w.astype(dtype)

    def operand(self, w: Array) -> tuple[Array, int, GlobalScale]:
        w = arrays.dense(w)
        return w, w.data.ptr, NO_SCALE

    def worth_prefetching(self, w: Array) -> tuple[int, int]:
        if arrays.device_of(w) is None:
            return 0, 0
        return w.data.ptr, min(w.nbytes * 3 // 4, _MOST_PREFETCHED_BYTES)

    def stack(self, like: Array, shape: tuple[int, int, int], device: int) -> WeightStack:
        return _Stack(like, shape, device)


@cache
def unquantized(dtype: np.dtype) -> Unquantized:
    return Unquantized(dtype)


class _Stack(WeightStack):
    def __init__(self, like: Array, shape: tuple[int, int, int], device: int) -> None:
        bits = arrays.zeros(shape, np.dtype(np.uint16), device)
        self._bits, self._dtype, self._device = bits[..., : like.shape[1]], like.dtype, device
        self.address, self.nbytes = bits.data.ptr, bits.nbytes

    def write(self, part: int, matrices: Sequence[Array], places: Sequence[Places]) -> None:
        for matrix, own in zip(matrices, places, strict=True):
            self._bits[part][own.rows] = arrays.moved(matrix, self._device).view(np.uint16)

    def read(self, part: int, places: Places) -> Array:
        return self._bits[part][places.rows].view(self._dtype)
