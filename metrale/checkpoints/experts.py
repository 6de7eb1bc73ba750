"""A checkpoint's tensors with stacked experts cut into matrices, which is all the layouts hold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .checkpoint import Checkpoint
from .structure import text_settings

# The name of a stack of gates over ups, that of its downs, and the module that holds the experts.
_PAIRS = (
    (".experts.gate_up_proj", ".experts.down_proj", ".experts"),
    (".experts.gate_up_proj.weight", ".experts.down_proj.weight", ".experts"),
    (
        ".block_sparse_moe.input_linear.weight",
        ".block_sparse_moe.output_linear.weight",
        ".block_sparse_moe.experts",
    ),
)
_INTERLEAVED_FAMILIES = ("gpt_oss",)


class Part(NamedTuple):
    """A stored tensor, or one expert's matrix [N, K] in it."""

    stored: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0
    is_transposed: bool = False

    def view(self, checkpoint: Checkpoint) -> np.ndarray:
        whole = checkpoint[self.stored]
        if self.expert is None:
            return whole
        matrix = whole[self.expert].T if self.is_transposed else whole[self.expert]
        return matrix[self.first_row :][: self.shape[0]]


def as_stored(checkpoint: Checkpoint) -> dict[str, Part]:
    return {name: Part(name, checkpoint.shape_of(name)) for name in checkpoint}


def unstacked(checkpoint: Checkpoint) -> dict[str, dict[str, Part]]:
    """For each stack that can be cut, its matrices, under the names that the vendors give them."""
    stacks: dict[str, dict[str, Part]] = {}
    for gate_up, down, experts in _pairs(checkpoint):
        (count, *joined), (down_count, *down_shape) = map(checkpoint.shape_of, (gate_up, down))
        # Only one orientation can fit both shapes, so the family need not be known.
        for step in (1, -1):
            hidden, width = down_shape[::step]
            if count == down_count and joined[::step] == [2 * width, hidden] and width * hidden:
                for stack, name, shape, row in (
                    (gate_up, "gate_proj", (width, hidden), 0),
                    (gate_up, "up_proj", (width, hidden), width),
                    (down, "down_proj", (hidden, width), 0),
                ):
                    for index in range(count):
                        part = Part(stack, shape, index, row, is_transposed=step < 0)
                        stacks.setdefault(stack, {})[f"{experts}.{index}.{name}.weight"] = part
    return stacks


def _pairs(checkpoint: Checkpoint) -> Iterator[tuple[str, str, str]]:
    """Experts with more than two stacks, such as biases, have loaders that read only stacks."""
    if text_settings(checkpoint.config).get("model_type") in _INTERLEAVED_FAMILIES:
        return
    for ends in _PAIRS:
        for start in (name.removesuffix(ends[0]) for name in checkpoint if name.endswith(ends[0])):
            gate_up, down, experts = (start + end for end in ends)
            modules = (f"{experts}.", *(n.removesuffix("weight") for n in (gate_up, down)))
            held = [name for name in checkpoint if name.startswith(modules)]
            if {*held} == {gate_up, down} and all(len(checkpoint.shape_of(n)) == 3 for n in held):
                yield gate_up, down, experts
