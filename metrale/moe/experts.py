"""The experts of one layer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import reference
from ..common import arrays
from ..common.arrays import HALVES, Device
from ..common.display import Summarized, Summary
from ..nvfp4.tensor import MAX_EXTENT, Tensor, code_and_scale_bytes, frozen_copy, shared_recipe
from ..reference.floats import BF16
from ..reference.gemm.plans import STRIP_ROWS
from ..reference.moe.plans import Sizes
from ..reference.moe.twin import ACTIVATIONS
from .stack import Stack, Weight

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
        if (device := _device_of(ups[0])) is None:
            ups, downs = (list(map(frozen_copy, side)) for side in (ups, downs))
            gates = gates and list(map(frozen_copy, gates))
        options = activation or "", clamp, first_id, layer_size
        layer = reference.moe.Experts(ups, downs, gates, *options)
        if max(layer.sizes.up_strips, layer.sizes.down_strips) * STRIP_ROWS * len(ups) > MAX_EXTENT:
            raise ValueError(f"moe.Experts: a projection has more than {MAX_EXTENT} rows in all")
        self._place(layer, device)

    def _place(self, layer: reference.moe.Experts, device: Device) -> "Experts":
        sizes = self._sizes = layer.sizes
        self._device = device
        self._options = layer.activation, layer.clamp, layer.first_id, layer.layer_size
        self._dtype = None if sizes.is_nvfp4 else layer.up[0].dtype
        self._recipe = shared_recipe([*layer.up, *layer.down, *(layer.gate or [])])
        if device is None:
            self._layer = layer
        else:
            sides = [layer.up] if layer.gate is None else [layer.gate, layer.up]
            self._up = Stack(sides, sizes.up_strips, sizes.padded_hidden, device)
            self._down = Stack([layer.down], sizes.down_strips, sizes.padded_intermediate, device)
        return self

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    @property
    def activation(self) -> str:
        return self._options[0]

    @property
    def clamp(self) -> float | None:
        return self._options[1]

    @property
    def first_id(self) -> int:
        return self._options[2]

    @property
    def layer_size(self) -> int:
        return self._options[3] or len(self)

    @property
    def device(self) -> str:
        return arrays.device_name(self._device)

    @property
    def up(self) -> list[Weight]:
        return list(self._layer.up) if self._device is None else self._up.side(-1)

    @property
    def down(self) -> list[Weight]:
        return list(self._layer.down) if self._device is None else self._down.side(0)

    @property
    def gate(self) -> list[Weight] | None:
        if not self._sizes.is_gated:
            return None
        return list(self._layer.gate or []) if self._device is None else self._up.side(0)

    @property
    def nbytes(self) -> int:
        if self._device is None:
            return sum(matrix.nbytes for matrix in (*self.up, *self.down, *(self.gate or [])))
        return self._up.nbytes + self._down.nbytes

    def to(self, device: str) -> "Experts":
        """The experts on "cpu", "cuda" or "cuda:<index>"; these if they are there already."""
        target = arrays.parse_device("Experts.to: device", device)
        return self if target == self._device else _placed(self._on_host(), target)

    def _on_host(self) -> reference.moe.Experts:
        def host(matrices: list[Weight]) -> list[Weight]:
            return [
                m.to("cpu") if isinstance(m, Tensor) else arrays.moved(m, None) for m in matrices
            ]

        up, down = host(self.up), host(self.down)
        return reference.moe.Experts(up, down, host(self.gate or []) or None, *self._options)

    def __len__(self) -> int:
        return self._sizes.experts

    def __reduce__(self) -> tuple[Any, ...]:
        return _placed, (self._on_host(), self._device)

    def _summary(self) -> Summary:
        sizes, is_shard = self._sizes, bool(self.first_id) or self.layer_size != len(self)
        fields = {
            "experts": len(self),
            "first_id": self.first_id if is_shard else None,
            "layer_size": self._options[3],
            "hidden": sizes.hidden,
            "intermediate": sizes.intermediate,
            "gated": sizes.is_gated,
            "activation": self.activation,
            "clamp": self.clamp,
            "weights": "nvfp4" if self._dtype is None else self._dtype.name,
            "recipe": self._recipe,
            "device": self.device,
        }
        values = len(self) * (2 + sizes.is_gated) * sizes.hidden * sizes.intermediate
        memory = code_and_scale_bytes(values) if sizes.is_nvfp4 else {"weights": 2 * values}
        rest = "global scales and padding" if sizes.is_nvfp4 else "padding"
        memory[rest] = self.nbytes - sum(memory.values())
        return Summary("moe.Experts", fields, values, memory)

    def _require_fit(self, operation: str, dtype: np.dtype, device: Device) -> None:
        arrays.require_device(f"{operation}: experts", self._device, device)
        if self._dtype is not None and self._dtype not in (dtype, BF16):
            raise TypeError(
                f"{operation}: the experts are {self._dtype}, so x must be too; "
                "with an NVFP4 x, give that as dtype"
            )


def _placed(layer: reference.moe.Experts, device: Device) -> Experts:
    return object.__new__(Experts)._place(layer, device)


def require_experts(operation: str, value: object) -> None:
    if not isinstance(value, Experts):
        kind = arrays.type_name(value)
        raise TypeError(f"{operation}: experts is a {kind}; it must be a metrale.moe.Experts")


def _matrices(name: str, given: Iterable[Weight]) -> list[Weight]:
    if not isinstance(given, Iterable | Tensor):
        kind = arrays.type_name(given)
        raise TypeError(f"moe.Experts: {name} is a {kind}; it must hold a matrix for each expert")
    matrices = [
        matrix
        if isinstance(matrix, Tensor)
        else arrays.array(f"moe.Experts: {name}[{index}]", matrix, HALVES)
        for index, matrix in enumerate(given)
    ]
    if not 1 <= len(matrices) <= MAX_EXPERTS:
        raise ValueError(
            f"moe.Experts: {name} has {len(matrices)} experts; it needs 1 to {MAX_EXPERTS}"
        )
    return matrices


def _device_of(matrix: Weight) -> Device:
    return matrix._device if isinstance(matrix, Tensor) else arrays.device_of(matrix)


def _format_of(matrix: Weight) -> str:
    if isinstance(matrix, Tensor):
        return f"NVFP4 with a global scale that {'divides' if matrix.divides else 'multiplies'}"
    return matrix.dtype.name


def _require_alike(up: list[Weight], down: list[Weight], gate: list[Weight] | None) -> None:
    first = up[0]
    if len(first.shape) != 2 or not all(1 <= size <= MAX_WIDTH for size in first.shape):
        raise ValueError(
            f"moe.Experts: up[0] has shape {first.shape}; it must be (I, H), each from 1 to 2^24"
        )
    for side, matrices in {"up": up, "down": down, "gate": gate or up}.items():
        if len(matrices) != len(up):
            raise ValueError(f"moe.Experts: {side} has {len(matrices)} experts, and up {len(up)}")
        for index, matrix in enumerate(matrices):
            name = f"moe.Experts: {side}[{index}]"
            arrays.require_device(name, _device_of(matrix), _device_of(first))
            arrays.require_shape(name, matrix.shape, first.shape[:: -1 if side == "down" else 1])
            if _format_of(matrix) != _format_of(first):
                raise TypeError(f"{name} is {_format_of(matrix)}, but up[0] is {_format_of(first)}")
