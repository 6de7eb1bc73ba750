"""A block's linear layers: several fused into one, and the stage after each done in its kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, gemm, nvfp4
from ..arrays import FLOATS, HALVES, Array, Device
from ..gemm import on_gpu
from ..gemm.product import GATED_RUN, Ending
from ..nvfp4 import Tensor
from ..reference.floats import F32
from . import stages

Matrix = Array | Tensor

UNEVEN_BYTES = 2048
"""A block's first product takes so much more than half an SM, and its last so much less."""


def moved(value: Matrix, device: Device) -> Matrix:
    if isinstance(value, Tensor):
        return value.to(arrays.device_name(device))
    return None if value is None else arrays.moved(value, device)


def vector(name: str, value: object, size: int) -> Array:
    """As float32 on the host, or None."""
    if value is None:
        return None
    found = arrays.array(name, value, FLOATS)
    arrays.require_shape(name, found.shape, (size,))
    return arrays.moved(found, None).astype(F32)


class Projection(NamedTuple):
    weight: Matrix
    bias: Array
    extra_bytes: int = 0

    @classmethod
    def fused(cls, operation: str, parts: Mapping[str, tuple[Matrix, Array]]) -> "Projection":
        """On the host, the rows of checked matrices, with their biases."""
        weights: list[Any] = [moved(weight, None) for weight, _ in parts.values()]
        if len({"NVFP4" if isinstance(w, Tensor) else w.dtype for w in weights}) > 1:
            raise TypeError(f"{operation}: {', '.join(parts)} must have the same format")
        biases = [vector(f"{operation}: {n}_bias", b, len(w)) for n, (w, b) in parts.items()]
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(weights, biases, strict=True)
            bias = np.concatenate([np.zeros(len(w), F32) if b is None else b for w, b in pairs])
        if len(weights) == 1:
            return cls(weights[0], bias)
        join = nvfp4.concatenate if isinstance(weights[0], Tensor) else np.concatenate
        return cls(join(weights), bias)

    def interleaved(self) -> "Projection":
        """From all gates and then all ups, to the runs that `gated` takes."""
        w, run = self.weight, self._run
        order = np.arange(len(w)).reshape(2, -1, run).swapaxes(0, 1).ravel()
        if isinstance(w, Tensor):
            w = Tensor(w.codes[order], w.scales[order], w.global_scale[order], divides=w.divides)
        bias = None if self.bias is None else self.bias[order]
        return Projection(w if isinstance(w, Tensor) else w[order], bias, self.extra_bytes)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self[:2] if part is not None)

    def to(self, device: Device) -> "Projection":
        return Projection(moved(self.weight, device), moved(self.bias, device), self.extra_bytes)

    def __call__(self, x: Array) -> Array:
        if on_gpu.takes_endings(x, self.weight):
            return self._ended(x, Ending(extra_bytes=self.extra_bytes), len(self.weight))
        return gemm.linear(x, self.weight, bias=self.bias)

    def added(self, x: Array, residual: Array, factor: float, out: Array) -> Array:
        if on_gpu.takes_endings(x, self.weight):
            ending = Ending("ADDED", self.extra_bytes, residual, factor)
            return self._ended(x, ending, len(self.weight), out)
        return stages.add(self(x), residual, factor=factor, out=out)

    def gated(self, x: Array) -> Array:
        if self._run == GATED_RUN and on_gpu.takes_endings(x, self.weight):
            return self._ended(x, Ending("GATED", self.extra_bytes), len(self.weight) // 2)
        return stages.gate(self(x), run=self._run)

    @property
    def _run(self) -> int:
        width = len(self.weight) // 2
        return width if width % GATED_RUN else GATED_RUN

    def _ended(self, x: Array, ending: Ending, width: int, out: Array = None) -> Array:
        device, shape = x.data.device_id, (*x.shape[:-1], width)
        y = on_gpu.linear(x, self.weight, self.bias, None, out, shape, x.dtype, device, ending)
        return arrays.deliver(y, out)


def matrix(name: str, value: object, shape: tuple[int, ...] | None = None) -> Matrix:
    found = value if isinstance(value, Tensor) else arrays.array(name, value, HALVES)
    if len(found.shape) != 2 or 0 in found.shape:
        raise ValueError(f"{name} has shape {found.shape}; it must be a matrix, and not empty")
    arrays.require_shape(name, found.shape, shape or found.shape)
    return found
