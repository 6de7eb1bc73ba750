"""Weights that are an `nvfp4.Tensor`."""

from collections.abc import Sequence

import numpy as np

from ... import runtime
from ...common import arrays
from ...common.arrays import Array, Device
from ...nvfp4.tensor import Tensor, code_and_scale_bytes, concatenate, from_parts
from ...nvfp4.tiles import Tiles
from ...reference.floats import E2M1_VALUES, E4M3_VALUES, F32, U8
from ...reference.formats.weights import NVFP4
from ...reference.nvfp4 import BLOCK
from ..global_scale import GlobalScale
from .interface import Places, WeightFormat, WeightStack
from .layouts import Packed


class Nvfp4(WeightFormat):
    """Nothing is worth prefetching, since it is decoded little faster than memory gives it."""

    name = Tensor.format
    tensor_type = Tensor
    twin = NVFP4
    cuda_type = "weights::Nvfp4<Element>"
    layout = Packed(NVFP4.chunk_bytes)

    def describe(self, w: Tensor) -> str:
        return f"NVFP4 with a global scale that {'divides' if w.divides else 'multiplies'}"

    def recipe_of(self, w: Tensor) -> str | None:
        return w.recipe

    def bound(self, w: Tensor) -> float:
        scale = w.global_scale.astype(float)
        unit = float(E4M3_VALUES[w.scales.max()]) * (1 / scale if w.divides else scale).max()
        return float(E2M1_VALUES.max() * unit)

    def memory(self, values: int, nbytes: int) -> dict[str, int]:
        parts = code_and_scale_bytes(values)
        return parts | {"global scales and padding": nbytes - sum(parts.values())}

    def device_of(self, w: Tensor) -> Device:
        return w.device_index

    def moved(self, w: Tensor, device: Device) -> Tensor:
        return w.to(arrays.device_name(device))

    def frozen_copy(self, w: Tensor) -> Tensor:
        codes, scales = (arrays.read_only(arrays.copied(part)) for part in w.parts())
        copy = from_parts(codes, scales, w.global_scale, w.divides, w.recipe)
        copy.global_scale.flags.writeable = False
        return copy

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return concatenate(parts)

    def take(self, w: Tensor, key: int | slice | np.ndarray) -> Tensor:
        scale = w.global_scale[key] if w.global_scale.ndim else w.global_scale
        return Tensor(w.codes[key], w.scales[key], scale, divides=w.divides)

    def dequantize(self, w: Tensor, dtype: np.dtype) -> Array:
        return w.dequantize(dtype=dtype)

    def operand(self, w: Tensor) -> tuple[Array, int, GlobalScale]:
        return None, w.storage.pointer, w.scale_argument

    def stack(self, like: Tensor, shape: tuple[int, int, int], device: int) -> WeightStack:
        return _Stack(like.divides, *shape, device)


class _Stack(WeightStack):
    def __init__(self, divides: bool, parts: int, rows: int, columns: int, device: int) -> None:
        self._tiles, self._rows = Tiles(parts * rows, columns, device), rows
        self._global_scales = runtime.cupy().ones((parts, rows), F32)
        self.address, self.scales_address = self._tiles.pointer, self._global_scales.data.ptr
        self.nbytes, self.divides = self._tiles.memory.nbytes + self._global_scales.nbytes, divides

    def write(self, part: int, matrices: Sequence[Tensor], places: Sequence[Places]) -> None:
        columns, device = self._tiles.columns, self._tiles.device
        codes, scales = (arrays.zeros((self._rows, columns // n), U8, device) for n in (2, BLOCK))
        for w, own in zip(matrices, places, strict=True):
            codes[own.rows], scales[own.rows] = (arrays.moved(a, device) for a in w.parts())
            self._global_scales[part][own.global_scales] = arrays.moved(w.global_scale, device)
        self._tiles.pack(codes, scales, part * self._rows)

    def read(self, part: int, places: Places) -> Tensor:
        codes, scales = self._tiles.unpack(part * self._rows, (part + 1) * self._rows)
        global_scale = self._global_scales[part][places.global_scales]
        if (global_scale == global_scale[0]).all():
            global_scale = global_scale[0]
        return from_parts(codes[places.rows], scales[places.rows], global_scale, self.divides)
