"""A checkpoint's tensors as the decoder takes them: checked, and each accounted for."""

import math

import numpy as np

from ..checkpoints import Checkpoint, CheckpointError
from ..checkpoints.layers import largest_magnitude
from ..checkpoints.layouts import LAYOUTS
from ..common.arrays import FLOATS
from ..formats.weights import Weight, format_of
from ..reference.floats import BF16, F32

_WEIGHT_FIELDS = {field for layout in LAYOUTS.values() for field in layout.fields}


class Tensors:
    """What it returns may be a view of the file."""

    def __init__(self, file: Checkpoint) -> None:
        self.file = file
        self._used: set[str] = set()

    def has(self, module: str) -> bool:
        return not _WEIGHT_FIELDS.isdisjoint(self.file.fields(module))

    def matrix(self, module: str, shape: tuple[int, int] | None = None) -> Weight:
        """BF16 or NVFP4. Without a shape, it may also be a stack of matrices."""
        weight: Weight = self.file.weight(module, copy=False)
        fields = self.file.fields(module)
        if shape and weight.shape != shape:
            raise CheckpointError(f"{module} has shape {weight.shape}; config.json implies {shape}")
        if len(weight.shape) < 2 or 0 in weight.shape:
            raise CheckpointError(f"{module} has shape {weight.shape}; it must be a matrix")
        if not format_of(weight).is_quantized:
            return self._floats(fields["weight"], weight, BF16)
        self._used.update(name for field, name in fields.items() if field in _WEIGHT_FIELDS)
        if format_of(weight).bound(weight) > float(np.finfo(F32).max):
            raise CheckpointError(f"{module} has a global scale that makes its weights infinite")
        return weight

    def vector(self, name: str, size: int | None = None) -> np.ndarray:
        """As float32."""
        if name not in self.file:
            raise CheckpointError(f"{name} is missing")
        found = self.file[name]
        if size and found.shape != (size,):
            raise CheckpointError(f"{name} has shape {found.shape}; config.json implies {(size,)}")
        return self._floats(name, found, F32)

    def require_all_used(self, family: str) -> None:
        for name in self.file:
            if name not in self._used and not self.file.has_no_effect(name):
                raise CheckpointError(
                    f"{name} is no part of the {family} model as described, but is in "
                    f"{self.file.file_of(name)}"
                )

    def _floats(self, name: str, found: np.ndarray, dtype: np.dtype) -> np.ndarray:
        place = f"{name} in {self.file.file_of(name)}"
        if found.dtype not in FLOATS:
            raise CheckpointError(f"{place} has dtype {found.dtype}; it must hold floats")
        if found.dtype != dtype:
            with np.errstate(all="ignore"):
                found = found.astype(F32, copy=False).astype(dtype, copy=False)
        if not math.isfinite(largest := largest_magnitude(found)):
            what = "a NaN" if math.isnan(largest) else f"a value that is infinite as {dtype}"
            raise CheckpointError(f"{place} holds {what}; weights must be finite")
        self._used.add(name)
        return found
