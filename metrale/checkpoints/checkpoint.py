"""An open checkpoint: its tensors, and the NVFP4 layers that they make up."""

import bisect
import json
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .. import nvfp4
from ..reference.floats import E4M3_NAN
from .files import CheckpointError, Stored
from .layouts import LAYOUTS, SCALES, Layout

Progress = Callable[[int, int], None]
"""Is told how many steps are done, and how many there are."""

_RESIDENT_BYTES = 1 << 25
_HARMLESS_FIELDS = {"bias", "k_scale", "v_scale", *(each.input_scale for each in LAYOUTS.values())}


class OtherFormatError(CheckpointError):
    """A layer is quantised, but not as NVFP4."""


class Checkpoint(Mapping[str, np.ndarray]):
    """Tensor names to read-only arrays, whose bytes are read from disk as they are used."""

    def __init__(self, tensors: dict[str, Stored], config: dict[str, Any]) -> None:
        self._tensors = tensors
        self._names = sorted(tensors)
        self._mappings = {stored.mapping for stored in tensors.values()}
        self._handed_out = 0
        self.config = config
        """The contents of config.json; empty if there is none."""

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self._tensors[name]
        self._handed_out += stored.nbytes
        if self._handed_out > _RESIDENT_BYTES:
            # A pass over the model would keep it all resident. Arrays stay valid without it.
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
            self._handed_out = stored.nbytes
        return stored.array()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config` of config.json; empty if there is none."""
        found = self.config.get("quantization_config")
        return found if isinstance(found, dict) else {}

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def dtype_of(self, name: str) -> str:
        """As the file spells it, such as "BF16"."""
        return self._tensors[name].dtype

    def nbytes_of(self, name: str) -> int:
        return self._tensors[name].nbytes

    def modules(self) -> list[str]:
        """The names that `weight` takes."""
        marks = {mark for each in LAYOUTS.values() for mark in (each.codes, each.global_scale)}
        parts = (name.rpartition(".") for name in self)
        return list(
            dict.fromkeys(module for module, _, field in parts if module and field in marks)
        )

    def nvfp4_modules(self) -> dict[str, Layout]:
        """The modules that have all three parts of an NVFP4 layer, which may yet be unusable."""
        return {
            module: layout
            for module in self.modules()
            for layout in LAYOUTS.values()
            if all(part in self and self.nbytes_of(part) for part in layout.parts(module))
        }

    def weight(self, module: str) -> np.ndarray | nvfp4.Tensor:
        """A module's weight: an array, or a tensor if it is in either vendor's NVFP4 layout."""
        fields = self._fields(module)
        for layout in LAYOUTS.values():
            if layout.global_scale in fields:
                return self._nvfp4_weight(module, layout, fields)
        if scales := sorted(field for field in fields if field.startswith(SCALES)):
            raise OtherFormatError(
                f"{module} has a {scales[0]} but no NVFP4 global scale (weight_scale_2 or "
                "weight_global_scale), so it is incomplete or quantised in another format"
            )
        if "weight" not in fields:
            raise CheckpointError(f"{module}.weight is missing")
        return self[f"{module}.weight"]

    def _fields(self, module: str) -> set[str]:
        """The names of all tensors below a module, those of its submodules too."""
        first, end = (bisect.bisect(self._names, module + mark) for mark in "./")
        return {name[len(module) + 1 :] for name in self._names[first:end]}

    def _nvfp4_weight(self, module: str, layout: Layout, fields: set[str]) -> nvfp4.Tensor:
        if missing := set(layout.fields) - fields:
            raise CheckpointError(f"{module}.{min(missing)} is missing")
        if unknown := fields - {*layout.fields, *_HARMLESS_FIELDS}:
            raise CheckpointError(
                f"{module}.{min(unknown)} would change the layer, and is not applied"
            )
        if location := self._online_transform:
            raise CheckpointError(
                f"config.json transforms the layers' {location} as the model runs, "
                f"which is not applied"
            )
        codes, scales, global_scale = (self[part] for part in layout.parts(module))
        try:
            tensor = nvfp4.Tensor(codes, scales, global_scale, divides=layout.divides)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{module}: {error}") from error
        if tensor.scales.max(initial=0) == E4M3_NAN:
            first = [int(i) for i in np.unravel_index(tensor.scales.argmax(), scales.shape)]
            raise CheckpointError(f"{module}.{SCALES} holds a NaN, first at {first}")
        if not (tensor.global_scale > 0).all():
            raise CheckpointError(f"{module}.{layout.global_scale} is not positive")
        return tensor

    @cached_property
    def _online_transform(self) -> str | None:
        """Where compressed-tensors would transform activations. Weights come transformed."""
        transforms = json.dumps(self.quantization.get("transform_config"))
        locations = re.findall(r'"location": "(\w+)"', transforms)
        return next((place for place in locations if not place.startswith("weight")), None)
