"""One projection of all experts on the GPU, in the row order of kernels/moe/epilogue.cuh.

A tensor core gives a lane the sums of rows g, g + 8, g + 16 and g + 24 of 32: its fragment. Those
rows hold four neighbouring outputs or, with a gate, the gates of two and then their ups.
"""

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
            places = self._places()
            for expert, matrices in enumerate(zip(*sides, strict=True)):
                self.storage.write(expert, matrices, places)

    def side(self, side: int) -> list[Weight]:
        """Copies of the experts' matrices `sides[side]`, as they were given."""
        with runtime.on_device(self._device):
            places = self._places()[side]
            return [self.storage.read(expert, places) for expert in range(self.projection.experts)]

    def _places(self) -> list[Places]:
        """For each side. Global scales are in the order of the fragments."""
        rows, places = np.arange(self._side_rows), []
        gates = rows // 2 * 4 + rows % 2
        for order in (gates, gates + 2) if self.projection.is_gated else (rows,):
            stored = order // STRIP_ROWS * STRIP_ROWS + order % STRIP_ROWS // 4 + order % 4 * 8
            places.append(Places(*(arrays.moved(each, self._device) for each in (stored, order))))
        return places
