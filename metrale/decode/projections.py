"""A block's linear layers: several fused into one, with the stages around it in its kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import gemm, nvfp4
from ..common import arrays
from ..common.arrays import FLOATS, HALVES, Array, Device
from ..gemm import fused
from ..gemm.few_rows import Operands
from ..gemm.fused import RUN
from ..gemm.product import Fusion
from ..nvfp4.tensor import Tensor, frozen_copy
from ..reference.floats import F32
from . import stages

Matrix = Array | Tensor

_MOST_UPCOMING_BYTES = 9 << 20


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


class Norm(NamedTuple):
    gains: Array
    eps: float


class Projection(NamedTuple):
    weight: Matrix
    bias: Array

    @classmethod
    def fused(cls, operation: str, parts: Mapping[str, tuple[Matrix, Array]]) -> "Projection":
        """On the host, a copy of the rows of checked matrices, with their biases."""
        weights: list[Any] = [moved(weight, None) for weight, _ in parts.values()]
        if len({"NVFP4" if isinstance(w, Tensor) else w.dtype for w in weights}) > 1:
            raise TypeError(f"{operation}: {', '.join(parts)} must have the same format")
        biases = [vector(f"{operation}: {n}_bias", b, len(w)) for n, (w, b) in parts.items()]
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(weights, biases, strict=True)
            bias = np.concatenate([np.zeros(len(w), F32) if b is None else b for w, b in pairs])
        if len(weights) == 1:
            return cls(frozen_copy(weights[0]), bias)
        join = nvfp4.concatenate if isinstance(weights[0], Tensor) else np.concatenate
        return cls(join(weights), bias)

    def interleaved(self, period: int) -> "Projection":
        """The two halves of each `period` rows become runs of each in turn."""
        w, run = self.weight, run_of(period)
        order = np.arange(len(w)).reshape(-1, 2, period // 2 // run, run).swapaxes(1, 2).ravel()
        if isinstance(w, Tensor):
            w = Tensor(w.codes[order], w.scales[order], w.global_scale[order], divides=w.divides)
        bias = None if self.bias is None else self.bias[order]
        return Projection(w if isinstance(w, Tensor) else w[order], bias)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    @property
    def upcoming(self) -> tuple[int, int]:
        """The address and the bytes that are worth drawing into the L2 cache during attention.

        NVFP4 weights gain nothing, since they are decoded little faster than memory gives them.
        """
        w = self.weight
        if isinstance(w, Tensor) or arrays.device_of(w) is None:
            return 0, 0
        return w.data.ptr, min(w.nbytes * 3 // 4, _MOST_UPCOMING_BYTES)

    def to(self, device: Device) -> "Projection":
        return Projection(moved(self.weight, device), moved(self.bias, device))

    def __call__(self, x: Array, norm: Norm | None = None, *, is_gated: bool = False) -> Array:
        """The product of x or of its norm, and then the gate, for `interleaved` rows."""
        can, run = fused.abilities(x, self.weight), run_of(len(self.weight))
        if norm is not None and not can.norms:
            x, norm = stages.rms_norm(x, norm.gains, eps=norm.eps), None
        ending = "GATED" if is_gated and can.ends and run == RUN else "AS_IT_IS"
        if can.ends:
            fusion = Fusion(norm is not None, ending)
            operands = Operands(gains=norm.gains, eps=norm.eps) if norm else Operands()
            y = fused.linear(x, self.weight, self.bias, fusion, operands)
        else:
            y = gemm.linear(x, self.weight, bias=self.bias)
        return stages.gate(y, run=run) if is_gated and ending != "GATED" else y

    def added(self, x: Array, residual: Array, factor: float, out: Array) -> Array:
        if not fused.abilities(x, self.weight).ends:
            return stages.add(self(x), residual, factor=factor, out=out)
        fusion = Fusion(ending="ADDED")
        operands = Operands(residual=residual, factor=factor)
        return fused.linear(x, self.weight, self.bias, fusion, operands, out)

    def appended(self, x: Array, norm: Norm, appending: tuple[int, ...]) -> Array:
        """The product that ends with RoPE and the append. Its result starts with the queries."""
        operands = Operands(norm.gains, eps=norm.eps, appending=appending)
        return fused.linear(x, self.weight, self.bias, Fusion(True, "APPENDED"), operands)


def run_of(period: int) -> int:
    return period // 2 if period % (2 * RUN) else RUN


def matrix(name: str, value: object, shape: tuple[int, ...] | None = None) -> Matrix:
    found = value if isinstance(value, Tensor) else arrays.array(name, value, HALVES)
    if len(found.shape) != 2 or 0 in found.shape:
        raise ValueError(f"{name} has shape {found.shape}; it must be a matrix, and not empty")
    arrays.require_shape(name, found.shape, shape or found.shape)
    return found
