"""An open checkpoint: its tensors, and the NVFP4 layers that they make up."""

import bisect
import json
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .. import nvfp4
from ..reference.floats import E4M3, E4M3_NAN, F32
from .files import CheckpointError, Stored
from .layers import FLOAT_DTYPES, is_calibration
from .layouts import LAYOUTS, SCALES, Layout

Progress = Callable[[int, int], None]
"""Is told how many steps are done, and how many there are."""

_RESIDENT_BYTES = 1 << 25
_CODES = ("weight", "weight_packed", "qweight", "W_q")
_WEIGHT_SCALE = re.compile(r"^(w_?)?scale|weight|quant", re.IGNORECASE)
_SAMPLE_VALUES = 4096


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

    def file_of(self, name: str) -> Path:
        return self._tensors[name].file

    def modules(self) -> list[str]:
        """Those that have a weight."""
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

    def weight(self, module: str, *, copy: bool = True) -> np.ndarray | nvfp4.Tensor:
        """A module's weight: floats, or a tensor if it is in either vendor's NVFP4 layout.

        module: may also be a parameter that is in no module of its own, as stacked experts are.
        copy: if false, the result is a view of the file, and changes with it.
        """
        fields = self.fields(module)
        for layout in LAYOUTS.values():
            if layout.global_scale in fields:
                return self._nvfp4_weight(module, layout, fields, copy)
        return np.array(self._plain_weight(module, fields), copy=copy)

    def fields(self, module: str) -> dict[str, str]:
        """The names of a module's tensors, and its submodules', by what follows its own name."""

        def starting(separator: str) -> dict[str, str]:
            marks = separator, chr(ord(separator) + 1)
            first, end = (bisect.bisect_left(self._names, module + mark) for mark in marks)
            return {name[len(module) + 1 :]: name for name in self._names[first:end]}

        # A bare parameter has its scales beside it: gate_up_proj, gate_up_proj_weight_scale.
        beside = {field: name for field, name in starting("_").items() if "." not in field}
        return beside | ({"weight": module} if module in self else {}) | starting(".")

    def require_no_transform(self) -> None:
        if location := self._online_transform:
            raise CheckpointError(
                f"config.json transforms the layers' {location} as the model runs, "
                f"which is not applied"
            )

    def _plain_weight(self, module: str, fields: dict[str, str]) -> np.ndarray:
        name = fields.get("weight")
        for field, other in fields.items():
            if field.startswith(SCALES) or (name and self._is_scaled_by(name, field, other)):
                raise OtherFormatError(
                    f"{module} has a {field} but no NVFP4 global scale (weight_scale_2 or "
                    f"weight_global_scale) in {self.file_of(other)}, so it is incomplete or "
                    "quantised in another format"
                )
            if field.startswith("lora_"):
                raise self._not_applied(other)
        if name is None:
            raise CheckpointError(f"{module}.weight is missing")
        # Codes mean nothing without their scale, which may have any name and be anywhere.
        if (dtype := self.dtype_of(name)) not in FLOAT_DTYPES:
            raise OtherFormatError(
                f"{name} has dtype {dtype} in {self.file_of(name)} but no NVFP4 scales, so it is "
                "incomplete or quantised in another format"
            )
        return self[name]

    def _is_scaled_by(self, weight: str, field: str, other: str) -> bool:
        """A model's own parameter, such as a head's logit_scale, belongs to no quantisation."""
        if len(self.shape_of(weight)) < 2 or "." in field or "scale" not in field.lower():
            return False
        return not is_calibration(other) and (
            self.dtype_of(weight) not in FLOAT_DTYPES
            or bool(_WEIGHT_SCALE.search(field))
            or _could_be_codes(self[weight])
        )

    def _nvfp4_weight(
        self, module: str, layout: Layout, fields: dict[str, str], copy: bool
    ) -> nvfp4.Tensor:
        if missing := set(layout.fields) - fields.keys():
            raise CheckpointError(f"{module}.{min(missing)} is missing")
        for field, name in fields.items():
            if field not in (*layout.fields, "bias") and not self.has_no_effect(name):
                raise self._not_applied(name)
        self.require_no_transform()
        codes, scales, global_scale = (np.array(self[fields[f]], copy=copy) for f in layout.fields)
        try:
            global_scale = _by_row(global_scale, codes.shape[:-1])
            tensor = nvfp4.Tensor(codes, scales, global_scale, divides=layout.divides)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{module}: {error}") from error
        if tensor.scales.max(initial=0) == E4M3_NAN:
            first = [int(i) for i in np.unravel_index(tensor.scales.argmax(), scales.shape)]
            raise CheckpointError(f"{fields[SCALES]} holds a NaN, first at {first}")
        if not (tensor.global_scale > 0).all():
            raise CheckpointError(f"{fields[layout.global_scale]} is not positive")
        return tensor

    def has_no_effect(self, name: str) -> bool:
        """Whether a tensor changes nothing in a model whose activations are not quantised."""
        if name.endswith("weight_zero_point"):
            return not self[name].any()
        return is_calibration(name) or name.endswith("rotary_emb.inv_freq")

    def _not_applied(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{name} in {self.file_of(name)} would change the layer, and is not applied"
        )

    @cached_property
    def _online_transform(self) -> str | None:
        """Where compressed-tensors would transform activations. Weights come transformed."""
        transforms = json.dumps(self.quantization.get("transform_config"))
        locations = re.findall(r'"location": "(\w+)"', transforms)
        return next((place for place in locations if not place.startswith("weight")), None)


def other_codes(checkpoint: Checkpoint) -> dict[str, str]:
    """By module, the tensors of codes that are no part of a whole NVFP4 layer.

    Masks and tables of ids are integers too, but no codes.
    """
    whole = {part for m, layout in checkpoint.nvfp4_modules().items() for part in layout.parts(m)}
    found = {}
    for name in checkpoint:
        dtype, (module, _, field) = checkpoint.dtype_of(name), name.rpartition(".")
        if name in whole or dtype in FLOAT_DTYPES or len(checkpoint.shape_of(name)) < 2:
            continue
        is_narrow = dtype in ("U8", "I8") or dtype.startswith("F")
        if module and field in _CODES:
            found[module] = name
        elif is_narrow and not any(word in field for word in ("scale", "zero", "bias", "mask")):
            found[name.removesuffix("_blocks")] = name  # a bare parameter, such as a stack
    return found


@np.errstate(all="ignore")
def _could_be_codes(weight: np.ndarray) -> bool:
    """Integer or FP8 codes that were cast to a wider type."""
    sample = weight.flat[:_SAMPLE_VALUES].astype(F32)
    return bool(((sample == sample.round()) | (sample == sample.astype(E4M3).astype(F32))).all())


def _by_row(global_scale: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
    """Stacked experts may have a global scale each, or one for each half: a gate's and an up's."""
    if len(rows) != 2 or global_scale.shape[:1] != rows[:1] or not global_scale.size:
        return global_scale
    parts = global_scale.reshape(rows[0], -1)
    return parts.repeat(rows[1] // parts.shape[1], axis=1) if parts.shape[1] <= 2 else global_scale
