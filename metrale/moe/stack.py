"""One projection of all experts on the GPU, in the row order of kernels/moe/epilogue.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import runtime
from ..common import arrays
from ..formats.weights import Weight, WeightFormat, format_of
from ..formats.weights.interface import Places
from ..reference.formats.weights.interface import STRIP_ROWS


class Projection(NamedTuple):
    """What a kernel's launch depends on, of a stack."""

    weights: WeightFormat
    experts: int
    strips: int
    """Of each expert."""
    columns: int
    is_gated: bool


class Stack:
    """Holds each expert's `sides`, which are one matrix or a gate and an up, padded with zeros."""

    def __init__(
        self, sides: Sequence[Sequence[Weight]], strips: int, columns: int, device: int
    ) -> None:
        first, experts, weights = sides[0][0], len(sides[0]), format_of(sides[0][0])
        self.projection = Projection(weights, experts, strips, columns, len(sides) == 2)
        self._side_rows, self._device = len(first), device
        with runtime.on_device(device):
            self.storage = weights.stack(first, (experts, strips * STRIP_ROWS, columns), device)
            places = [self._places(side) for side in range(len(sides))]
            for expert, matrices in enumerate(zip(*sides, strict=True)):
                self.storage.write(expert, matrices, places)

    def side(self, side: int) -> list[Weight]:
        """Copies of the experts' matrices, as they were given."""
        with runtime.on_device(self._device):
            places = self._places(side)
            return [self.storage.read(expert, places) for expert in range(self.projection.experts)]

    def _places(self, side: int) -> Places:
        """Global scales are in the order of the quads, and rows in the tensor core's."""
        rows = np.arange(self._side_rows)
        in_quads = rows // 2 * 4 + rows % 2 + 2 * side if self.projection.is_gated else rows
        stored = in_quads // STRIP_ROWS * STRIP_ROWS + in_quads % STRIP_ROWS // 4 + in_quads % 4 * 8
        return Places(arrays.moved(stored, self._device), arrays.moved(in_quads, self._device))
