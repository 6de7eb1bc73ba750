"""All that the GEMM, the experts, the blocks and the models know of a weight format.

A format is a file here, in reference/formats/weights and in kernels/formats/weights. Each is listed
beside its folder's interface: in `__init__.py`, or in `interface.cuh`. A quantised format's tensor,
quantiser and converters are a family of their own, as `nvfp4` is, and its K is a multiple of 16.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...common.arrays import Array, Device
from ...reference.formats import weights as twins
from ..global_scale import GlobalScale
from .layouts import Layout

Weight: TypeAlias = Any
"""An array of 16-bit floats, or a quantised tensor. Each has `shape`, `nbytes` and a length."""


class Places(NamedTuple):
    """Where each row of a matrix goes in its part of a `WeightStack`, as indices on the GPU."""

    rows: Array
    global_scales: Array


class WeightStack(ABC):
    """One GPU matrix of equal parts, each of which holds some matrices' rows, and else zeros."""

    address: int
    nbytes: int
    scales_address: int = 0
    """Of float32 global scales [part, rows], if the format has them."""
    divides: bool = False

    @abstractmethod
    def write(self, part: int, matrices: Sequence[Weight], places: Sequence[Places]) -> None: ...

    @abstractmethod
    def read(self, part: int, places: Places) -> Weight:
        """A copy of a matrix, as it was given."""


class WeightFormat(ABC):
    name: str
    """For reprs. A quantised tensor's `format` and the twin's `name` must be the same."""
    tensor_type: type
    """Of a quantised format's weights."""
    twin: twins.WeightFormat
    """Its arithmetic, and what the plans need."""
    cuda_type: str
    """As a trait, beside the activations' type `Element`."""
    layout: Layout
    is_quantized = True

    def accepts(self, dtype: np.dtype) -> bool:
        """Whether it can be multiplied by activations of this type."""
        return True

    def describe(self, w: Weight) -> str:
        """For errors. Weights can share a stack if this is the same."""
        return self.name

    def recipe_of(self, w: Weight) -> str | None:
        return None

    @abstractmethod
    def bound(self, w: Weight) -> float:
        """The largest magnitude that a host weight's type or scales allow."""

    @abstractmethod
    def memory(self, values: int, nbytes: int) -> dict[str, int]:
        """What the bytes that hold so many values are for."""

    @abstractmethod
    def device_of(self, w: Weight) -> Device: ...

    @abstractmethod
    def moved(self, w: Weight, device: Device) -> Weight:
        """Itself if it is there already."""

    @abstractmethod
    def frozen_copy(self, w: Weight) -> Weight:
        """On the host, for an object that must own its weights."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Weight]) -> Weight:
        """Along the first dimension."""

    @abstractmethod
    def take(self, w: Weight, key: int | slice | np.ndarray) -> Weight:
        """Part of the first dimension, on the host. It is a view wherever NumPy's would be."""

    @abstractmethod
    def dequantize(self, w: Weight, dtype: np.dtype) -> Array:
        """Its values; itself if it is such an array already."""

    @abstractmethod
    def operand(self, w: Weight) -> tuple[Array, int, GlobalScale]:
        """For a kernel: any dense array that a result must not overlap, the address, the scale."""

    def worth_prefetching(self, w: Weight) -> tuple[int, int]:
        """The address and the bytes that a GEMM gains from finding in the L2 cache."""
        return 0, 0

    @abstractmethod
    def stack(self, like: Weight, shape: tuple[int, int, int], device: int) -> WeightStack:
        """An empty one of [parts, rows, columns], for matrices of this one's shape and kind."""
