"""The sum of products as a tensor core makes it. docs/same-bytes.md states the rules."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .floats import F32
from .gpu import H100, Gpu
from .rules import Rule

_NO_EXPONENT = -1000
_SUMS_AT_ONCE = 8192  # keeps a step's products in the processor's cache

_MOST_DECODED_BYTES = 4 << 30


class Decoded:
    """Float32 copies of weights that never change, as many as fit in 4 GiB."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[object, np.ndarray]] = {}
        self._bytes = 0

    @property
    def nbytes(self) -> int:
        return self._bytes

    def of(self, weight: Any, decode: Callable[[], np.ndarray]) -> np.ndarray | None:
        size = F32.itemsize * math.prod(weight.shape)
        if id(weight) not in self._kept and self._bytes + size <= _MOST_DECODED_BYTES:
            self._kept[id(weight)] = weight, decode()
            self._bytes += size
        return self._kept.get(id(weight), (None, None))[1]


_mode: ContextVar[str | None] = ContextVar("arithmetic", default=None)
_decoded: ContextVar[Decoded | None] = ContextVar("decoded", default=None)


@contextmanager
def arithmetic(mode: str) -> Iterator[None]:
    """Make the twins sum as the tensor core does ("exact") or with plain float32 "blas"."""
    if mode not in ("exact", "blas"):
        raise ValueError(f"arithmetic: mode is {mode!r}; it must be 'exact' or 'blas'")
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


@contextmanager
def blas_by_default(decoded: Decoded) -> Iterator[None]:
    """For a whole model: "blas" unless the caller has chosen, with its weights decoded once."""
    token = _decoded.set(decoded)
    try:
        with arithmetic(_mode.get() or "blas"):
            yield
    finally:
        _decoded.reset(token)


def is_exact() -> bool:
    return _mode.get() != "blas"


def kept_decoded(weight: Any, decode: Callable[[], np.ndarray]) -> np.ndarray | None:
    decoded = _decoded.get()
    return None if decoded is None or is_exact() else decoded.of(weight, decode)


@np.errstate(over="ignore", invalid="ignore")
def tensor_core_dot(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None = None,
    *,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> np.ndarray:
    """c + a @ b.T in float32, as a chain of this GPU's tensor-core steps along k.

    a is [..., m, k], b is [..., n, k] and c is [..., m, n]; k is a multiple of a step's products.
    `dtype` is the operands' type on the GPU, BF16 or FP16. It defaults to a's; give it when
    the values are passed as float32.
    """
    lowest = int(ml_dtypes.finfo(a.dtype if dtype is None else dtype).minexp)
    a, b = a.astype(F32, copy=False), b.astype(F32, copy=False)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sums = np.zeros((*batch, a.shape[-2], b.shape[-2]), F32)
    if c is not None:
        sums[...] = c
    if not is_exact():
        return sums + a @ b.swapaxes(-1, -2)
    if sums.size == 0:
        return sums

    # NumPy is fastest along the last axis, so the longer side goes there.
    view = sums
    if a.shape[-2] > b.shape[-2]:
        a, b, view = b, a, sums.swapaxes(-1, -2)
    a, b = (np.broadcast_to(side, (*batch, *side.shape[-2:])) for side in (a, b))
    width = min(b.shape[-2], _SUMS_AT_ONCE)
    height = max(1, _SUMS_AT_ONCE * a.shape[-2] * b.shape[-2] // (sums.size * width))
    for left in range(0, b.shape[-2], width):
        columns = _Operand(b[..., None, left : left + width, :], lowest)
        for top in range(0, a.shape[-2], height):
            rows = _Operand(a[..., top : top + height, None, :], lowest)
            part = view[..., top : top + height, left : left + width]
            part[...] = _chain(rows, columns, np.ascontiguousarray(part), gpu.rule)
    return sums


class _Operand:
    """One side of the products, with k first and each value's exponent beside it."""

    def __init__(self, values: np.ndarray, lowest: int) -> None:
        self.values = np.ascontiguousarray(np.moveaxis(values, -1, 0))
        self.exponents = _exponents(self.values, lowest)
        self.finite = self.exponents.max(initial=0) < 128


def _exponents(values: np.ndarray, lowest: int) -> np.ndarray:
    """floor(log2 |value|), at least `lowest`; 128 if not finite, and far below all for zero."""
    exponents = np.empty(values.shape, np.int16)
    np.right_shift(values.view(np.int32), 23, out=exponents, casting="unsafe")
    exponents &= 0xFF
    exponents -= 127
    exponents.clip(np.int16(lowest), np.int16(128), out=exponents)
    exponents += (values == 0) * np.int16(2 * _NO_EXPONENT)
    return exponents


def _chain(a: _Operand, b: _Operand, sums: np.ndarray, rule: Rule) -> np.ndarray:
    for k in range(0, len(a.values), rule.products):
        step = slice(k, k + rule.products)
        top = (a.exponents[step] + b.exponents[step]).max(axis=0)
        top = np.maximum(top, _exponents(sums, -126))
        shift = rule.kept_bits - top.clip(np.int16(rule.lowest_top), np.int16(256)).astype(np.int64)
        to_units = ((shift + 1023) << 52).view(np.float64)

        # float32 is twice as fast, and holds all that matters unless the exponents are extreme.
        extreme = (np.abs(top) > 100) & (top > _NO_EXPONENT)
        moderate = a.finite and b.finite and not extreme.any()
        products = np.multiply(a.values[step], b.values[step], dtype=F32 if moderate else float)
        plain = None if moderate else products.sum(axis=0) + sums
        products *= to_units.clip(0, 2.0**127).astype(F32) if moderate else to_units
        terms = products.astype(np.int32)  # truncates; a step's terms stay below 2^31
        total = (terms.sum(axis=0, dtype=np.int32) + np.trunc(sums * to_units)) / to_units
        sums = _truncate(total if plain is None else np.where(np.isfinite(plain), total, plain))
    return sums


def _truncate(values: np.ndarray) -> np.ndarray:
    """Round float64 toward zero to float32, except that overflow gives infinity and zero is +0."""
    nearest = values.astype(F32)
    sizes = np.abs(values)
    nearest.view(np.int32)[...] -= (np.abs(nearest) > sizes) & (sizes < 2.0**128)
    return nearest + np.float32(0)
