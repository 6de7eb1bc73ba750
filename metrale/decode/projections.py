"""A block's linear layers: several fused into one, with the stages around it in its kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .. import gemm
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..formats.weights import Weight, checked_weight, format_of
from ..gemm import fused, fusion
from ..gemm.fused import RUN, Norm
from ..reference.floats import F32
from . import stages


def moved(value: Weight, device: Device) -> Weight:
    """A weight or a vector, or None."""
    return None if value is None else format_of(value).moved(value, device)


def vector(name: str, value: object, size: int) -> Array:
    """As float32 on the host, or None."""
    if value is None:
        return None
    found = arrays.array(name, value, FLOATS)
    arrays.require_shape(name, found.shape, (size,))
    return arrays.moved(found, None).astype(F32)


class Projection(NamedTuple):
    weight: Weight
    bias: Array

    @classmethod
    def fused(cls, operation: str, parts: Mapping[str, tuple[Weight, Array]]) -> "Projection":
        """On the host, a copy of the rows of checked matrices, with their biases."""
        weights = [moved(weight, None) for weight, _ in parts.values()]
        if len(formats := set(map(format_of, weights))) > 1:
            raise TypeError(f"{operation}: {', '.join(parts)} must have the same format")
        biases = [vector(f"{operation}: {n}_bias", b, len(w)) for n, (w, b) in parts.items()]
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(weights, biases, strict=True)
            bias = np.concatenate([np.zeros(len(w), F32) if b is None else b for w, b in pairs])
        own = formats.pop()
        return cls(own.concatenate(weights) if weights[1:] else own.frozen_copy(weights[0]), bias)

    def interleaved(self, period: int) -> "Projection":
        """The two halves of each `period` rows become runs of each in turn."""
        w, run = self.weight, run_of(period)
        order = np.arange(len(w)).reshape(-1, 2, period // 2 // run, run).swapaxes(1, 2).ravel()
        bias = None if self.bias is None else self.bias[order]
        return Projection(format_of(w).take(w, order), bias)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    @property
    def upcoming(self) -> tuple[int, int]:
        """The address and the bytes to draw into the L2 cache during attention.

        Over 1,024 tokens that is 4.5 us of dependent loads, with memory mostly idle.
        """
        return format_of(self.weight).worth_prefetching(self.weight)

    def to(self, device: Device) -> "Projection":
        return Projection(moved(self.weight, device), moved(self.bias, device))

    def __call__(self, x: Array, norm: Norm | None = None, *, is_gated: bool = False) -> Array:
        """The product of x or of its norm, and then the gate, for `interleaved` rows."""
        can, run = fused.abilities(x, self.weight), run_of(len(self.weight))
        if norm is not None and not can.norms:
            x, norm = stages.rms_norm(x, norm.gains, eps=norm.eps), None
        fuses_gate = is_gated and can.has_epilogue and run == RUN
        if can.has_epilogue:
            epilogue = fusion.SWIGLU if fuses_gate else fusion.STORE
            y = fused.linear(x, self.weight, self.bias, norm, epilogue)
        else:
            y = gemm.linear(x, self.weight, bias=self.bias)
        return stages.gate(y, run=run) if is_gated and not fuses_gate else y

    def added(self, x: Array, residual: Array, factor: float, out: Array) -> Array:
        if not fused.abilities(x, self.weight).has_epilogue:
            return stages.add(self(x), residual, factor=factor, out=out)
        params = fusion.ResidualParams(residual.data.ptr, factor)
        return fused.linear(x, self.weight, self.bias, None, fusion.RESIDUAL, params, residual, out)

    def appended(self, x: Array, norm: Norm, params: fusion.RopeAppendParams) -> Array:
        """The product that ends with RoPE and the append. Its result starts with the queries."""
        return fused.linear(x, self.weight, self.bias, norm, fusion.ROPE_APPEND, params)


def run_of(period: int) -> int:
    return period // 2 if period % (2 * RUN) else RUN


def matrix(name: str, value: object, shape: tuple[int, ...] | None = None) -> Weight:
    found = checked_weight(name, value)
    if len(found.shape) != 2 or 0 in found.shape:
        raise ValueError(f"{name} has shape {found.shape}; it must be a matrix, and not empty")
    arrays.require_shape(name, found.shape, shape or found.shape)
    return found
