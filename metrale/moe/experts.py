"""The experts of one layer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import reference
from ..common import arrays
from ..common.arrays import Device
from ..common.display import Summarized, Summary
from ..formats.weights import TENSOR_TYPES, Weight, checked_weight, format_of, shared_recipe
from ..nvfp4.tensor import MAX_EXTENT
from ..reference.formats.weights.interface import STRIP_ROWS
from ..reference.moe.sizes import Sizes
from ..reference.moe.twin import ACTIVATIONS
from .stack import Stack

MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 24


class Experts(Summarized):
    """The weights of a layer's experts, on the host or on a GPU.

    up, gate: for each expert, [I, H]. With a gate an expert gives activation(gate) * up, and
        without one activation(up).
    down: for each expert, [H, I]. All matrices are NVFP4 tensors, or all are BF16 or FP16 arrays.
    activation: "silu" or "relu2". By default "silu" with a gate (SwiGLU), and "relu2" without.
    clamp: the most that the activation's input may be; with a gate, also the size of up.
    first_id: the expert id of the first of these, when they are one shard of a layer.
    layer_size: the number of experts in that layer, from which the plan expects its share of slots.

    The matrices are copied: on a GPU into one rearranged stack, from which `up`, `gate` and `down`
    are computed on each use.
    """

    def __init__(
        self,
        up: Iterable[Weight],
        down: Iterable[Weight],
        gate: Iterable[Weight] | None = None,
        *,
        activation: str | None = None,
        clamp: float | None = None,
        first_id: int = 0,
        layer_size: int | None = None,
    ) -> None:
        if activation is not None and activation not in ACTIVATIONS:
            raise ValueError(
                f"moe.Experts: activation is {activation!r}; it must be in {ACTIVATIONS}"
            )
        clamp = None if clamp is None else arrays.positive("moe.Experts: clamp", clamp)
        first_id = arrays.integer("moe.Experts: first_id", first_id, 0, 1 << 30)
        ups, downs = _matrices("up", up), _matrices("down", down)
        gates = None if gate is None else _matrices("gate", gate)
        _require_alike(ups, downs, gates)
        if layer_size is not None:
            layer_size = arrays.integer("moe.Experts: layer_size", layer_size, len(ups), 1 << 31)
        weights = format_of(ups[0])
        if (device := weights.device_of(ups[0])) is None:
            ups, downs = (list(map(weights.frozen_copy, side)) for side in (ups, downs))
            gates = gates and list(map(weights.frozen_copy, gates))
        options = activation or "", clamp, first_id, layer_size
        layer = reference.moe.Experts(ups, downs, gates, *options)
        if max(layer.sizes.up_strips, layer.sizes.down_strips) * STRIP_ROWS * len(ups) > MAX_EXTENT:
            raise ValueError(f"moe.Experts: a projection has more than {MAX_EXTENT} rows in all")
        self._place(layer, device)

    @classmethod
    def of_twin(cls, layer: reference.moe.Experts, device: Device) -> "Experts":
        """Checks nothing, and on the host copies nothing."""
        experts = object.__new__(cls)
        experts._place(layer, device)
        return experts

    def _place(self, layer: reference.moe.Experts, device: Device) -> None:
        sizes = self._sizes = layer.sizes
        self.device_index, self.format = device, format_of(layer.up[0])
        self._activation, self._clamp = layer.activation, layer.clamp
        self._first_id = layer.first_id
        self._recipe = shared_recipe([*layer.up, *layer.down, *(layer.gate or [])])
        if device is None:
            self.twin = layer
        else:
            ups = [layer.up] if layer.gate is None else [layer.gate, layer.up]
            downs = [layer.down]
            self.up_stack = Stack(ups, sizes.up_strips, sizes.padded_hidden, device)
            self.down_stack = Stack(downs, sizes.down_strips, sizes.padded_intermediate, device)

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    @property
    def activation(self) -> str:
        return self._activation

    @property
    def clamp(self) -> float | None:
        return self._clamp

    @property
    def first_id(self) -> int:
        return self._first_id

    @property
    def layer_size(self) -> int:
        return self._sizes.layer_size or len(self)

    @property
    def device(self) -> str:
        return arrays.device_name(self.device_index)

    @property
    def up(self) -> list[Weight]:
        return list(self.twin.up) if self.device_index is None else self.up_stack.side(-1)

    @property
    def down(self) -> list[Weight]:
        return list(self.twin.down) if self.device_index is None else self.down_stack.side(-1)

    @property
    def gate(self) -> list[Weight] | None:
        if not self._sizes.is_gated:
            return None
        return list(self.twin.gate or []) if self.device_index is None else self.up_stack.side(0)

    @property
    def nbytes(self) -> int:
        if self.device_index is None:
            return sum(matrix.nbytes for matrix in (*self.up, *self.down, *(self.gate or [])))
        return self.up_stack.storage.nbytes + self.down_stack.storage.nbytes

    def to(self, device: str) -> "Experts":
        """The experts on "cpu", "cuda" or "cuda:<index>"; these if they are there already."""
        target = arrays.parse_device("Experts.to: device", device)
        return self if target == self.device_index else self.of_twin(self._on_host(), target)

    def _on_host(self) -> reference.moe.Experts:
        def host(matrices: list[Weight]) -> list[Weight]:
            return [self.format.moved(matrix, None) for matrix in matrices]

        up, down = host(self.up), host(self.down)
        options = self.activation, self.clamp, self.first_id, self._sizes.layer_size
        return reference.moe.Experts(up, down, host(self.gate or []) or None, *options)

    def __len__(self) -> int:
        return self._sizes.experts

    def __reduce__(self) -> tuple[Any, ...]:
        return _placed, (self._on_host(), self.device_index)

    def _summary(self) -> Summary:
        sizes, is_shard = self._sizes, bool(self.first_id) or self.layer_size != len(self)
        fields = {
            "experts": len(self),
            "first_id": self.first_id if is_shard else None,
            "layer_size": sizes.layer_size,
            "hidden": sizes.hidden,
            "intermediate": sizes.intermediate,
            "gated": sizes.is_gated,
            "activation": self.activation,
            "clamp": self.clamp,
            "weights": self.format.name,
            "recipe": self._recipe,
            "device": self.device,
        }
        memory = self.format.memory(sizes.values, self.nbytes)
        return Summary("moe.Experts", fields, sizes.values, memory)


def _placed(layer: reference.moe.Experts, device: Device) -> Experts:
    """Pickles name this function."""
    return Experts.of_twin(layer, device)


def require_experts(operation: str, value: object) -> None:
    if not isinstance(value, Experts):
        kind = arrays.type_name(value)
        raise TypeError(f"{operation}: experts is a {kind}; it must be a metrale.moe.Experts")


def require_fit(operation: str, experts: Experts, dtype: np.dtype, device: Device) -> None:
    """For an x of this type, on this device."""
    require_experts(operation, experts)
    arrays.require_device(f"{operation}: experts", experts.device_index, device)
    if not experts.format.accepts(dtype):
        raise TypeError(
            f"{operation}: the experts are {experts.format.name}, so x must be too; "
            "with an NVFP4 x, give that as dtype"
        )


def _matrices(name: str, given: Iterable[Weight]) -> list[Weight]:
    if not isinstance(given, (Iterable, *TENSOR_TYPES)):
        kind = arrays.type_name(given)
        raise TypeError(f"moe.Experts: {name} is a {kind}; it must hold a matrix for each expert")
    matrices = [checked_weight(f"moe.Experts: {name}[{i}]", each) for i, each in enumerate(given)]
    if not 1 <= len(matrices) <= MAX_EXPERTS:
        raise ValueError(
            f"moe.Experts: {name} has {len(matrices)} experts; it needs 1 to {MAX_EXPERTS}"
        )
    return matrices


def _require_alike(up: list[Weight], down: list[Weight], gate: list[Weight] | None) -> None:
    first = up[0]
    if len(first.shape) != 2 or not all(1 <= size <= MAX_WIDTH for size in first.shape):
        raise ValueError(
            f"moe.Experts: up[0] has shape {first.shape}; it must be (I, H), each from 1 to 2^24"
        )
    device, kind = format_of(first).device_of(first), format_of(first).describe(first)
    for side, matrices in {"up": up, "down": down, "gate": gate or up}.items():
        if len(matrices) != len(up):
            raise ValueError(f"moe.Experts: {side} has {len(matrices)} experts, and up {len(up)}")
        for index, matrix in enumerate(matrices):
            name, own = f"moe.Experts: {side}[{index}]", format_of(matrix)
            arrays.require_device(name, own.device_of(matrix), device)
            arrays.require_shape(name, matrix.shape, first.shape[:: -1 if side == "down" else 1])
            if own.describe(matrix) != kind:
                raise TypeError(f"{name} is {own.describe(matrix)}, but up[0] is {kind}")
