"""A pool's arrays and a call's requests, as the kernels and their twin take them."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import Array, Device
from ..common.divisor import FastDivisor, fast_divisor
from ..reference import Gpu
from ..reference.kv import Geometry, Request
from ..reference.kv.formats import CHUNK_BYTES, SIDES, Storage
from ..reference.kv.ring import GROUP_TOKENS
from ..runtime import Kernel, Variant
from ..runtime.structs import I32, I64, CType, Pointer, PointerPair, Struct, zeroed

SignBits = Annotated[bytes, CType("64s", 4)]


class PackedView(Struct):
    sides: PointerPair
    block_bytes: I64
    head_bytes: I64
    token_bytes: I64
    scales: Pointer
    exact_rows: Pointer
    gains: Pointer
    held: Pointer
    blocks: I32
    heads: I32
    block_tokens: FastDivisor
    sign_bits: SignBits


class PackedBatch(Struct):
    query_starts: Pointer
    lengths: Pointer
    block_table: Pointer
    slots: Pointer
    counters: Pointer
    requests: I32
    tokens: I32
    mean_count: I32
    columns: I32
    capacity: I32
    slot_count: I32


class PackedTokens(Struct):
    sides: PointerPair
    counts: Pointer


class Descriptors(Struct):
    sides: Annotated[tuple[bytes, ...], CType("128s", 64, length=2)]


NO_VIEW, NO_BATCH, NO_TOKENS = zeroed(PackedView), zeroed(PackedBatch), zeroed(PackedTokens)


class Target(NamedTuple):
    """What selects a view's kernels. The dtype is that of the tokens that they are given."""

    geometry: Geometry
    dtype: np.dtype
    device: int
    gpu: Gpu

    def box_tokens(self, most: int = 0) -> int:
        """That one load takes, so that it lies within a block."""
        return math.gcd(self.geometry.block_tokens, self.geometry.format.box_tokens, most)

    def variant(self, kernel: Kernel, box_tokens: int = 16, **traits: object) -> Variant:
        """Of any kernel that reads or writes a view: it gets a Traits::Format beside these."""
        form = self.geometry.format
        own = {"Element": self.dtype, "WIDTH": form.width, "COLUMNS": form.columns}
        own |= {"BOX_TOKENS": box_tokens, "BLOCKS_PER_SM": form.blocks_per_sm}
        name = f"{form.cuda_type}<FormatTraits>"
        return kernel.variant(self.gpu, FormatTraits=own | form.constants(), Format=name, **traits)


class Store:
    """A pool's arrays, and what its kernels are told of them."""

    def __init__(self, geometry: Geometry, device: Device, storage: Storage) -> None:
        self.geometry, self.device, self.storage = geometry, device, storage
        self.packed = NO_VIEW if device is None else self._packed()
        self._descriptors: dict[int, Descriptors] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.storage.values())

    def _packed(self) -> PackedView:
        storage, (form, blocks, block_tokens, heads, _) = self.storage, self.geometry
        keys, values = (storage["groups" if form.has_ring else side] for side in SIDES)
        return PackedView(
            (keys.data.ptr, values.data.ptr),
            block_bytes=keys.strides[0],
            head_bytes=keys.strides[1],
            token_bytes=keys.strides[-2],
            scales=arrays.address(storage.get("scales", storage.get("head_scales"))),
            exact_rows=arrays.address(storage.get("exact_rows")),
            gains=arrays.address(storage.get("gains")),
            held=arrays.address(storage.get("held")),
            blocks=blocks,
            heads=heads,
            block_tokens=fast_divisor(block_tokens),
            sign_bits=form.sign_bits,
        )

    def descriptors(self, box_tokens: int) -> Descriptors:
        """For Hopper's TMA. A box of no tokens asks for none."""
        if box_tokens not in self._descriptors:
            found = tuple(_descriptor(*box) for box in self._boxes(box_tokens))
            self._descriptors[box_tokens] = Descriptors(found) if found else zeroed(Descriptors)
        return self._descriptors[box_tokens]

    def _boxes(self, tokens: int) -> list[tuple[Array, int]]:
        """Each is an array of rows, and those that one load takes."""
        if tokens and self.geometry.format.has_ring:
            rows = self.storage["exact_rows"]
            return [(rows.reshape(-1, *rows.shape[-2:]), count) for count in (GROUP_TOKENS, 8)]
        is_rows = self.storage["keys"].ndim == 4 if tokens else False
        return [(self.storage[side], tokens) for side in SIDES if is_rows]


def _descriptor(rows: Array, count: int) -> bytes:
    box = CHUNK_BYTES // rows.itemsize, count, *[1] * (rows.ndim - 2)
    sizes, pitches = rows.shape[::-1], rows.strides[-2::-1]
    layout = runtime.TmaLayout(rows.itemsize, sizes, pitches, box, swizzled=True)
    return runtime.tma_descriptors_of(layout)(rows.data.ptr)


def allocated(name: str, shapes: reference.kv.formats.Shapes, device: Device) -> Storage:
    try:
        return {n: arrays.zeros(shape, np.dtype(k), device) for n, (shape, k) in shapes.items()}
    except (MemoryError, ValueError, OverflowError) as error:
        raise MemoryError(f"{name} is too large: {error}") from error


class View(NamedTuple):
    """The dtype is that of exact tokens and of queries."""

    store: Store
    dtype: np.dtype

    def target(self) -> Target:
        device = self.store.device
        assert device is not None
        return Target(self.store.geometry, self.dtype, device, runtime.gpu_of(device))

    def twin(self) -> reference.kv.View:
        return reference.kv.View(self.store.geometry, self.dtype, self.store.storage)


class Requests(NamedTuple):
    """Those of one call: `packed` for the kernels, or `listed` for the twin."""

    size: int
    tokens: int
    capacity: int
    """The most tokens that one can hold."""
    counters: int | None = None
    """The address of a cache's, or 0 on the host. Its requests have equal runs of the tokens."""
    packed: PackedBatch = NO_BATCH
    listed: tuple[Request, ...] = ()
    arrays: tuple = ()
    """That `packed` points to."""

    @property
    def most_tokens(self) -> int:
        """Of one request."""
        return self.tokens if self.counters is None else self.tokens // self.size


class NewTokens(NamedTuple):
    """Keys and values [..., kv_heads, head_dim], and perhaps each of a cache's requests' count."""

    k: Array
    v: Array
    counts: Array = None


def as_rows(value: Array, dtype: np.dtype, width: int) -> Array:
    """A GPU array as the kernels read it: dense, of this dtype, and padded to this width."""
    if value.dtype != dtype:
        value = arrays.converted(value, dtype)
    return arrays.widened(value, width)
