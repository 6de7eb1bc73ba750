"""The NVFP4 tensor that users hold."""

import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import FLOATS, Array
from ..common.display import Summarized, Summary
from ..formats.global_scale import GlobalScale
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

    format: ClassVar[str] = reference.nvfp4.Tensor.format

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
        self._hold(*_stored(codes, scales, global_scale, bool(divides)), bool(divides), None)

    @classmethod
    def of_storage(
        cls,
        shape: tuple[int, ...],
        storage: Any,
        global_scale: Array,
        divides: bool,
        recipe: str | None = None,
    ) -> "Tensor":
        """Checks and copies nothing."""
        tensor = object.__new__(cls)
        tensor._hold(shape, storage, global_scale, divides, recipe)
        return tensor

    def _hold(
        self,
        shape: tuple[int, ...],
        storage: Any,
        global_scale: Array,
        divides: bool,
        recipe: str | None,
    ) -> None:
        self._shape, self._global_scale, self._divides = shape, global_scale, divides
        self.storage = storage  # reference.nvfp4.Tensor on the host, Tiles on a GPU
        self.recipe = recipe  # only for the repr; bytes from elsewhere do not tell theirs
        self.device_index = arrays.device_of(global_scale)
        if self.device_index is not None:
            self.scale_argument = GlobalScale(global_scale.data.ptr, global_scale.ndim, divides)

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
    def device(self) -> str:
        return arrays.device_name(self.device_index)

    @property
    def codes(self) -> Array:
        return self.parts()[0]

    @property
    def scales(self) -> Array:
        return self.parts()[1]

    @property
    def nbytes(self) -> int:
        """The memory that the tensor occupies, padding included."""
        held = self.parts() if self.device_index is None else [self.storage.memory]
        return sum(part.nbytes for part in (*held, self.global_scale))

    def parts(self, span: range | None = None) -> tuple[Array, Array]:
        """The codes and scales of a range of the first dimension, or of everything."""
        if self.device_index is None:
            rows = slice(None) if span is None else slice(span.start, span.stop)
            return self.storage.codes[rows], self.storage.scales[rows]
        if span is None:
            leading, first, end = self.shape[:-1], 0, self.storage.rows
        else:
            leading, inner = (len(span), *self.shape[1:-1]), math.prod(self.shape[1:-1])
            first, end = span.start * inner, span.stop * inner
        codes, scales = self.storage.unpack(first, end)
        return codes.reshape(*leading, codes.shape[-1]), scales.reshape(*leading, scales.shape[-1])

    def dequantize(self, *, dtype: DTypeLike = F32, out: Array = None) -> Array:
        """code * (scale * global scale) in float32, rounded to `dtype`."""
        dtype = arrays.checked_dtype("dequantize: dtype", dtype, FLOATS)
        out = arrays.checked_out("dequantize: out", out, self.shape, dtype, self.device_index)
        if self.device_index is None:
            return arrays.deliver(self.storage.dequantize(dtype), out)
        values = arrays.destination(out, self.shape, dtype, self.device_index)
        self.storage.dequantize(0, self.storage.rows, self.scale_argument, values)
        return arrays.deliver(values, out)

    def to(self, device: str) -> "Tensor":
        """The tensor on "cpu", "cuda" or "cuda:<index>"; itself if it is there already."""
        target = arrays.parse_device("Tensor.to: device", device)
        if target == self.device_index:
            return self
        codes, scales = (arrays.moved(part, target) for part in self.parts())
        global_scale = arrays.moved(self.global_scale, target)
        return from_parts(codes, scales, global_scale, self.divides, self.recipe)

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
        codes, scales = self.parts(span)
        global_scale = self.global_scale[rows] if self.global_scale.ndim else self.global_scale
        codes, scales = codes[key], scales[key]
        if self.device_index is None:  # shared codes would lose their global scale if overwritten
            codes, scales = codes.copy(), scales.copy()
        return from_parts(codes, scales, global_scale, self.divides, self.recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_parts, (*self.parts(), self.global_scale, self.divides, self.recipe)

    def _summary(self) -> Summary:
        fields = {
            "shape": self.shape,
            "recipe": self.recipe,
            "divides": self.divides or None,
            "device": self.device,
        }
        values, scale_bytes = math.prod(self.shape), self.global_scale.nbytes
        memory = code_and_scale_bytes(values) | {"global scale": scale_bytes}
        memory["padding"] = self.nbytes - sum(memory.values())
        return Summary("nvfp4.Tensor", fields, values, memory)


def code_and_scale_bytes(values: int) -> dict[str, int]:
    return {"codes": values // 2, "block scales": values // BLOCK}


def from_parts(
    codes: Array, scales: Array, global_scale: Array, divides: bool, recipe: str | None = None
) -> Tensor:
    """Takes parts that are known to be valid. Pickles name this function."""
    return Tensor.of_storage(*_stored(codes, scales, global_scale, divides), divides, recipe)


def _stored(
    codes: Array, scales: Array, global_scale: Array, divides: bool
) -> tuple[tuple[int, ...], Any, Array]:
    """The shape, the storage, and a copy of the global scale on the codes' device."""
    shape = (*codes.shape[:-1], codes.shape[-1] * 2)
    if (device := arrays.device_of(codes)) is None:
        own_scale = np.array(global_scale)
        return shape, reference.nvfp4.Tensor(codes, scales, own_scale, divides), own_scale
    own_scale = runtime.empty(global_scale.shape, F32, device)
    tiles = Tiles(math.prod(shape[:-1]), shape[-1], device)
    if arrays.device_of(global_scale) is None:
        with own_scale.device:
            own_scale.fill(float(global_scale))
    else:
        arrays.copy_into(own_scale, global_scale)
    tiles.pack(codes, scales)
    return shape, tiles, own_scale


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
        arrays.require_device(name, part.device_index, parts[0].device_index)
        arrays.require_shape(name, part.shape, (len(part), *parts[0].shape[1:]))
        if part.divides != parts[0].divides:
            raise ValueError(
                f"{name} has divides={part.divides} and parts[0] has not; global scales that "
                "multiply and ones that divide cannot be joined exactly"
            )
    shape, device = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].device_index
    require_blocks("nvfp4.concatenate: the result", shape)
    codes = arrays.empty((*shape[:-1], shape[-1] // 2), U8, device)
    scales = arrays.empty((*shape[:-1], shape[-1] // BLOCK), U8, device)
    global_scale = arrays.empty(shape[:-1], F32, device)
    start = 0
    for part in parts:
        pieces = (*part.parts(), part.global_scale)
        for whole, piece in zip((codes, scales, global_scale), pieces, strict=True):
            arrays.copy_into(whole[start : start + len(part)], piece)
        start += len(part)
    recipe = parts[0].recipe if len({part.recipe for part in parts}) == 1 else None
    return from_parts(codes, scales, global_scale, parts[0].divides, recipe)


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
