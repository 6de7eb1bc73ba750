"""The NVFP4 tensor that users hold."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array, Device
from ..common.display import Summarized, Summary
from ..reference.floats import F32, U8
from ..reference.nvfp4 import BLOCK
from .tiles import Tiles

MAX_EXTENT = 1 << 28
"""The most rows, or columns, of a matrix."""


class Tensor(Summarized):
    """An NVFP4 array [..., K], on the host or on a GPU.

    codes: uint8 [..., K/2], the even column in the low nibble.
    scales: uint8 [..., K/16], E4M3 bytes without a sign.
    global_scale: one number, or one for each row. It multiplies, unless `divides` is set.

    On the host the tensor shares the codes and scales that it is given. On a GPU it holds one
    rearranged copy, and `codes` and `scales` are computed on each use.
    """

    _shape: tuple[int, ...]
    _global_scale: Array
    _divides: bool
    _device: Device
    _storage: Any  # reference.nvfp4.Tensor on the host, Tiles on a GPU
    _recipe: str | None = None  # only for the repr; bytes from elsewhere do not tell theirs

    def __init__(
        self, codes: Array, scales: Array, global_scale: Array = 1.0, *, divides: bool = False
    ) -> None:
        codes = arrays.array("nvfp4.Tensor: codes", codes, (U8,), 1)
        scales = arrays.byte_array("nvfp4.Tensor: scales", scales, 1)
        device = arrays.device_of(codes)
        arrays.require_device("nvfp4.Tensor: scales", arrays.device_of(scales), device)
        rows, columns = codes.shape[:-1], codes.shape[-1] * 2
        require_blocks("nvfp4.Tensor: the matrix that codes holds", (*rows, columns))
        arrays.require_shape("nvfp4.Tensor: scales", scales.shape, (*rows, columns // BLOCK))
        global_scale = arrays.float32s("nvfp4.Tensor: global_scale", global_scale, device)
        if global_scale.size == 1:
            global_scale = global_scale.reshape(())
        elif global_scale.shape != rows:
            raise ValueError(
                f"nvfp4.Tensor: global_scale has shape {global_scale.shape}; it must be one "
                f"number, or one for each row: {rows}"
            )
        _require_usable(scales, global_scale, divides)
        self._fill(codes, scales, global_scale, bool(divides))

    def _fill(self, codes: Array, scales: Array, global_scale: Array, divides: bool) -> "Tensor":
        """Takes parts that are known to be valid."""
        device = arrays.device_of(codes)
        shape = (*codes.shape[:-1], codes.shape[-1] * 2)
        if device is None:
            self._shape, self._device, self._divides = shape, None, divides
            self._global_scale = np.array(global_scale)
            self._storage = reference.nvfp4.Tensor(codes, scales, self._global_scale, divides)
            return self
        self._allocate(shape, device, divides, global_scale.shape)
        if arrays.device_of(global_scale) is None:
            with self._global_scale.device:
                self._global_scale.fill(float(global_scale))
        else:
            arrays.copy_into(self._global_scale, global_scale)
        self._storage.pack(codes, scales)
        return self

    def _allocate(
        self, shape: tuple[int, ...], device: int, divides: bool, scale_shape: tuple[int, ...]
    ) -> "Tensor":
        self._shape, self._device, self._divides = shape, device, divides
        self._global_scale = runtime.empty(scale_shape, F32, device)
        self._storage = Tiles(math.prod(shape[:-1]), shape[-1], device)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def global_scale(self) -> Array:
        return self._global_scale

    @property
    def divides(self) -> bool:
        return self._divides

    @property
    def _global_scale_argument(self) -> tuple[int, int, int]:
        """The fields of the kernels' GlobalScale."""
        return self._global_scale.data.ptr, self._global_scale.ndim, self._divides

    @property
    def device(self) -> str:
        return arrays.device_name(self._device)

    @property
    def codes(self) -> Array:
        return self._parts()[0]

    @property
    def scales(self) -> Array:
        return self._parts()[1]

    @property
    def nbytes(self) -> int:
        """The memory that the tensor occupies, padding included."""
        held = self._parts() if self._device is None else [self._storage.memory]
        return sum(part.nbytes for part in (*held, self.global_scale))

    def _parts(self, span: range | None = None) -> tuple[Array, Array]:
        """The codes and scales of a range of the first dimension, or of everything."""
        if self._device is None:
            rows = slice(None) if span is None else slice(span.start, span.stop)
            return self._storage.codes[rows], self._storage.scales[rows]
        if span is None:
            leading, first, end = self.shape[:-1], 0, self._storage.rows
        else:
            leading, inner = (len(span), *self.shape[1:-1]), math.prod(self.shape[1:-1])
            first, end = span.start * inner, span.stop * inner
        codes, scales = self._storage.unpack(first, end)
        return codes.reshape(*leading, codes.shape[-1]), scales.reshape(*leading, scales.shape[-1])

    def dequantize(self, *, dtype: DTypeLike = F32, out: Array = None) -> Array:
        """code * (scale * global scale) in float32, rounded to `dtype`."""
        dtype = arrays.checked_dtype("dequantize: dtype", dtype, FLOATS)
        out = arrays.checked_out("dequantize: out", out, self.shape, dtype, self._device)
        if self._device is None:
            return arrays.deliver(self._storage.dequantize(dtype), out)
        values = arrays.destination(out, self.shape, dtype, self._device)
        self._storage.dequantize(0, self._storage.rows, self._global_scale_argument, values)
        return arrays.deliver(values, out)

    def to(self, device: str) -> "Tensor":
        """The tensor on "cpu", "cuda" or "cuda:<index>"; itself if it is there already."""
        target = arrays.parse_device("Tensor.to: device", device)
        if target == self._device:
            return self
        codes, scales = (arrays.moved(part, target) for part in self._parts())
        global_scale = arrays.moved(self.global_scale, target)
        return from_parts(codes, scales, global_scale, self.divides, self._recipe)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: SupportsIndex | slice) -> "Tensor":
        """A copy of part of the first dimension, with its global scales."""
        if len(self.shape) < 2 or not isinstance(rows, SupportsIndex | slice):
            raise TypeError(
                f"a Tensor of shape {self.shape} was indexed with {rows!r}; only rows can be "
                "chosen, by an integer or a slice"
            )
        key: int | slice
        if isinstance(rows, slice):
            chosen = range(len(self))[rows]
            ends = (chosen[0], chosen[-1]) if chosen else (0, -1)
            span = range(min(ends), max(ends) + 1) if chosen else range(0)
            key = slice(None, None, chosen.step)
        else:
            rows = operator.index(rows)
            if not -len(self) <= rows < len(self):
                raise IndexError(f"row {rows} is outside a Tensor of shape {self.shape}")
            span, key = range(rows % len(self), rows % len(self) + 1), 0
        codes, scales = self._parts(span)
        global_scale = self.global_scale[rows] if self.global_scale.ndim else self.global_scale
        codes, scales = codes[key], scales[key]
        if self._device is None:  # shared codes would lose their global scale if overwritten
            codes, scales = codes.copy(), scales.copy()
        return from_parts(codes, scales, global_scale, self.divides, self._recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_parts, (*self._parts(), self.global_scale, self.divides, self._recipe)

    def _summary(self) -> Summary:
        fields = {
            "shape": self.shape,
            "recipe": self._recipe,
            "divides": self.divides or None,
            "device": self.device,
        }
        values, scale_bytes = math.prod(self.shape), self.global_scale.nbytes
        memory = code_and_scale_bytes(values) | {"global scale": scale_bytes}
        memory["padding"] = self.nbytes - sum(memory.values())
        return Summary("nvfp4.Tensor", fields, values, memory)


def code_and_scale_bytes(values: int) -> dict[str, int]:
    return {"codes": values // 2, "block scales": values // BLOCK}


def shared_recipe(matrices: Iterable[Array | Tensor]) -> str | None:
    recipes = {each._recipe if isinstance(each, Tensor) else None for each in matrices}
    return recipes.pop() if len(recipes) == 1 else None


def from_parts(
    codes: Array, scales: Array, global_scale: Array, divides: bool, recipe: str | None = None
) -> Tensor:
    tensor = object.__new__(Tensor)._fill(codes, scales, global_scale, divides)
    tensor._recipe = recipe
    return tensor


def frozen_copy(matrix: Array | Tensor) -> Array | Tensor:
    """Of a host matrix in either form, for an object that must own its weights."""
    if not isinstance(matrix, Tensor):
        return arrays.read_only(arrays.copied(matrix))
    codes, scales = map(frozen_copy, matrix._parts())
    copy = from_parts(codes, scales, matrix.global_scale, matrix.divides, matrix._recipe)
    copy.global_scale.flags.writeable = False
    return copy


def allocate(
    shape: tuple[int, ...], device: int, divides: bool, scale_shape: tuple[int, ...] = ()
) -> Tensor:
    return object.__new__(Tensor)._allocate(shape, device, divides, scale_shape)


def concatenate(parts: Iterable[Tensor]) -> Tensor:
    """Join tensors along their first dimension. Each part keeps its global scale."""
    parts = list(parts)
    if not parts:
        raise ValueError("nvfp4.concatenate: parts is empty; it needs at least one Tensor")
    for index, part in enumerate(parts):
        name = f"nvfp4.concatenate: parts[{index}]"
        require_tensor(name, part)
        if len(part.shape) < 2:
            raise ValueError(f"{name} has shape {part.shape}; it needs 2 or more dimensions")
        arrays.require_device(name, part._device, parts[0]._device)
        arrays.require_shape(name, part.shape, (len(part), *parts[0].shape[1:]))
        if part.divides != parts[0].divides:
            raise ValueError(
                f"{name} has divides={part.divides} and parts[0] has not; global scales that "
                "multiply and ones that divide cannot be joined exactly"
            )
    shape, device = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0]._device
    require_blocks("nvfp4.concatenate: the result", shape)
    codes = arrays.empty((*shape[:-1], shape[-1] // 2), U8, device)
    scales = arrays.empty((*shape[:-1], shape[-1] // BLOCK), U8, device)
    global_scale = arrays.empty(shape[:-1], F32, device)
    start = 0
    for part in parts:
        pieces = (*part._parts(), part.global_scale)
        for whole, piece in zip((codes, scales, global_scale), pieces, strict=True):
            arrays.copy_into(whole[start : start + len(part)], piece)
        start += len(part)
    return from_parts(codes, scales, global_scale, parts[0].divides, shared_recipe(parts))


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {arrays.type_name(value)}; it must be a metrale.nvfp4.Tensor")


def require_blocks(name: str, shape: tuple[int, ...]) -> None:
    if shape[-1] % BLOCK:
        raise ValueError(
            f"{name} has shape {shape}; NVFP4 needs a last dimension that is a multiple of {BLOCK}"
        )
    if max(math.prod(shape[:-1]), shape[-1]) > MAX_EXTENT:
        raise ValueError(f"{name} has shape {shape}; the limit is {MAX_EXTENT} rows or columns")


def _require_usable(scales: Array, global_scale: Array, divides: bool) -> None:
    """Looks at the values, which on a GPU means waiting for them. Graph capture cannot wait."""
    device = arrays.device_of(scales)
    if device is None or not runtime.is_capturing(device):
        if (largest := arrays.largest(scales)) >= 0x80:
            raise ValueError(
                f"nvfp4.Tensor: scales holds the byte {largest:#04x}; block scales have no sign, "
                "so every byte must be below 0x80"
            )
        global_scale = arrays.moved(global_scale, None)
    if arrays.device_of(global_scale) is None:
        bad = ~np.isfinite(global_scale) | (global_scale == 0) & divides
        if bad.any():
            raise ValueError(
                f"nvfp4.Tensor: global_scale holds {global_scale[bad][0]}; it must be finite"
                + (" and, as a divisor, not zero" if divides else "")
            )
