"""The KV cache of one layer: an owner of storage and lengths, which hands out views of them."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from .. import runtime
from ..common import arrays
from ..common.arrays import HALVES, INT32, Array, Device
from ..common.display import Summarized, Summary, size_text
from ..kv import kernels
from ..kv.view import DenseRows, Lengths, NewTokens, PackedView, View, packed_view
from ..reference.floats import BF16, F16, F32
from ..reference.kv.formats import SIDES, Storage
from ..reference.kv.view import FAULT, LENGTH, READERS, used
from ..reference.turboquant.layout import Layout
from ..runtime.structs import zeroed
from . import checks, files, snapshots

_FAULTS = {1: "it would have passed the capacity", 2: "its count was not from 0 to the tokens"}


class Cache(Summarized):
    """Keys and values for a batch of requests, each with its own length.

    bits: 4, 3 or 2 for Lloyd-Max codes, "qjl", or 16 for a plain cache.
    dtype: of the tokens that are kept exact. By default the first append decides: float16 if it
        is given that, and otherwise bfloat16.
    seed, layer: choose the rotation's signs.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        capacity: int,
        *,
        bits: int | str = 4,
        dtype: DTypeLike | None = None,
        seed: int = 0,
        layer: int = 0,
        device: str = "cpu",
    ) -> None:
        name = "turboquant.Cache"
        self._layout = checks.layout(name, batch, kv_heads, head_dim, capacity, bits, seed, layer)
        dtype = None if dtype is None else arrays.checked_dtype(f"{name}: dtype", dtype, HALVES)
        self._dtype = dtype if self._layout.format.has_dtype else None
        self._device = arrays.parse_device(f"{name}: device", device)
        try:
            self._storage: Storage = {
                part: arrays.zeros(shape, np.dtype(kind), self._device)
                for part, (shape, kind) in self._layout.arrays().items()
            }
        except MemoryError as error:
            raise MemoryError(f"{name}: a capacity of {capacity} is too large: {error}") from error
        # The host follows the lengths, until a graph can change them behind its back.
        self._lengths, self._is_captured = np.zeros(batch, np.int64), False
        self._packed, self._lengths_address = zeroed(PackedView), 0
        if self._device is not None:
            self._packed = packed_view(self._layout, self._storage)
            self._lengths_address = self._storage["requests"].data.ptr

    batch = property(lambda self: self._layout.batch)
    kv_heads = property(lambda self: self._layout.kv_heads)
    head_dim = property(lambda self: self._layout.head_dim)
    capacity = property(lambda self: self._layout.capacity)
    bits = property(lambda self: self._layout.bits)
    seed = property(lambda self: self._layout.seed)
    layer = property(lambda self: self._layout.layer)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: arrays.device_name(self._device))

    def _summary(self) -> Summary:
        dtype = self._dtype and self._dtype.name
        fields = self._layout._asdict() | {"dtype": dtype, "device": self.device}
        # Reading a graph's lengths would wait for the GPU, and use up the report of a fault.
        lengths = [] if self._is_captured else self._lengths.tolist()
        memory: Counter[str] = Counter()
        for length, requests in Counter(lengths).items():
            for name, (shape, kind) in self._layout.used_arrays(length).items():
                purpose = self._layout.format.purpose(name)
                memory[purpose] += requests * math.prod(shape) * np.dtype(kind).itemsize
        held = f"{sum(lengths):,} tokens held" if lengths else "lengths left to a graph"
        values = sum(lengths) * len(SIDES) * self.kv_heads * self.head_dim
        note = f"{held}, {size_text(self.nbytes)} allocated"
        return Summary("turboquant.Cache", fields, values, memory, note)

    def __reduce__(self) -> tuple:
        """A pickle or a copy has the used bytes, and no address of this cache's memory."""
        held = [{n: arrays.moved(view, None) for n, view in own.items()} for own in self.used()]
        return _restored, (self._layout, self._dtype, self.lengths.tolist(), held, self.device)

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that each request holds, on the host."""
        return self._known_lengths().copy()

    @property
    def device_lengths(self) -> Array:
        """The same as an int32 view on the cache's device, which kernels and graphs can read."""
        return arrays.read_only(self._storage["requests"][:, LENGTH])

    @property
    def nbytes(self) -> int:
        """The memory that is allocated."""
        return sum(array.nbytes for array in self._storage.values())

    @property
    def bytes_used(self) -> int:
        """The part of it that holds tokens, with their scales, means and exact copies."""
        return sum(view.nbytes for views in self.used() for view in views.values())

    def append(self, k: Array, v: Array, *, counts: Array = None) -> None:
        """Adds k and v, [batch, tokens, kv_heads, head_dim], to the end of each request.

        counts: [batch], how many of its tokens each request takes; all by default.
        """
        name = "turboquant.Cache.append"
        new = self.checked_tokens(name, k, v, counts)
        view = self.view(self.dtype_for(new.k))
        with self.growing(name, new.k.shape[1], view.dtype, new.counts) as lengths:
            if self._device is None:
                view.twin().append(new.k, new.v, counts=new.counts, gpu=runtime.current_gpu())
            elif new.k.size:
                kernels.append(view, view.target(), lengths.address, new)

    def reset(self, request: int | None = None) -> None:
        """Empties one request, or all."""
        chosen = slice(None) if request is None else self._request("reset", request)
        with runtime.on_device(self._device):
            self._storage["requests"][chosen, :READERS] = 0  # a fault is still to be reported
        if self._is_capturing():
            self._is_captured = True
        else:
            self._lengths[chosen] = 0

    def decode(self) -> tuple[Array, Array]:
        """float32 keys and values [batch, longest, kv_heads, head_dim]; zeros past a length."""
        longest, view = int(self.lengths.max()), self.view(self._dtype or BF16)
        if self._device is None:
            return view.twin().decode()
        shape = self.batch, longest, self.kv_heads, self.head_dim
        keys, values = (arrays.zeros(shape, F32, self._device) for _ in SIDES)
        if longest:
            rows = DenseRows(keys.data.ptr, values.data.ptr, longest, self.head_dim, 0, self.batch)
            launch = kernels.dequantize_launch(view.target(), self.batch, longest, F32)
            launch(kernels.DequantizeParams(view.packed, self._lengths_address, rows, False))
        return keys, values

    def to(self, device: str, *, capacity: int | None = None) -> Self:
        """A copy on this device, with room for more or fewer tokens if you like."""
        return self.from_contents(self._contents(), device, capacity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens held, the format and the seed to one safetensors file, atomically."""
        files.write(path, self._contents())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str = "cpu", capacity: int | None = None
    ) -> Self:
        with files.opened(path) as contents:
            return cls.from_contents(contents, device, capacity)

    def regions(self) -> tuple[Array, Array]:
        """A QJL cache's own words, uint32 [batch, words]: the keys' regions, and the values'."""
        form = snapshots.require_qjl("turboquant.Cache.regions", self._layout)
        slots = self.kv_heads * self.capacity
        keys, values = (self._storage[s][:, : slots * form.token_words(s)] for s in SIDES)
        return arrays.read_only(keys), arrays.read_only(values)

    def snapshots(self, request: int = 0) -> tuple[bytes, bytes]:
        """A QJL request's keys as TQK1 and its values as TQV1. They do not hold the seed."""
        snapshots.require_writable("turboquant.Cache.snapshots", self._layout)
        length = int(self._known_lengths()[self._request("snapshots", request)])
        return snapshots.write(self._layout, used(self._layout, self._storage, request, length))

    @classmethod
    def from_snapshots(
        cls,
        keys: bytes,
        values: bytes,
        *,
        seed: int = 0,
        layer: int = 0,
        device: str = "cpu",
        capacity: int | None = None,
    ) -> Self:
        """A QJL cache of one request. The seed and the layer must be those of the writer."""
        return cls.from_contents(snapshots.read(keys, values, seed, layer), device, capacity)

    @classmethod
    def from_contents(cls, contents: files.Contents, device: str, capacity: int | None) -> Self:
        sizes = contents.layout._asdict() | ({} if capacity is None else {"capacity": capacity})
        cache = cls(**sizes, dtype=contents.dtype, device=device)
        if max(contents.lengths) > cache.capacity:
            raise ValueError(
                f"turboquant.Cache: capacity is {capacity}, "
                f"but a request holds {max(contents.lengths)} tokens"
            )
        cache._set_lengths(np.array(contents.lengths, np.int64))
        for request, views in enumerate(cache.used()):
            for name, view in views.items():
                if view.size:
                    source = arrays.moved(contents.view(request, name), cache._device)
                    arrays.copy_into(view, source)
        return cache

    # What the package's attention operations use. They are not for callers.

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def device_id(self) -> Device:
        return self._device

    def view(self, dtype: np.dtype) -> View:
        return View(self._layout, dtype, self._device, self._storage, self._packed)

    def used(self) -> list[Storage]:
        """For each request, views of the bytes that it has written."""
        pairs = enumerate(self.lengths.tolist())
        return [used(self._layout, self._storage, *pair) for pair in pairs]

    def dtype_for(self, tokens: Array) -> np.dtype:
        """Of the exact tokens, and of the queries."""
        return self._dtype or (F16 if tokens.dtype == F16 else BF16)

    def checked_tokens(self, operation: str, k: object, v: object, counts: object) -> NewTokens:
        layout = self._layout
        keys = checks.tokens(f"{operation}: k", k, self._dtype, self._device)
        shape = layout.batch, keys.shape[1], layout.kv_heads, layout.head_dim
        arrays.require_shape(f"{operation}: k", keys.shape, shape)
        values = arrays.checked(f"{operation}: v", v, (keys.dtype,), shape, self._device)
        if counts is not None:
            counts = checks.counts(f"{operation}: counts", counts, layout.batch, self._device)
        return NewTokens(keys, values, counts)

    def held_lengths(self) -> Lengths:
        """For a call that appends nothing."""
        if self._is_captured and not self._is_capturing():
            self._known_lengths()
        return Lengths(self._lengths_address, self._longest)

    @contextmanager
    def growing(
        self, operation: str, tokens: int, dtype: np.dtype, counts: Array = None
    ) -> Iterator[Lengths]:
        """The body appends so many tokens of this dtype, through a view. Raises unless they fit.

        If the body raises, out of memory or at Ctrl-C, its append is undone.
        """
        form, known = self._layout.format, self._dtype
        decided = dtype if tokens and form.has_dtype else known
        if self._is_capturing():  # nothing runs, and no length is known
            self._is_captured |= tokens > 0
            yield Lengths(self._lengths_address, self._longest)
            self._dtype = decided
            return
        before = self._known_lengths()
        after = self._grown(operation, before, tokens, counts)
        # On a GPU a step cannot afford the copy, and one token replaces none that is still needed.
        saves_ring = form.has_ring and tokens > (self._device is not None)
        ring = {side: arrays.copied(self._storage[side]) for side in SIDES if saves_ring}
        try:
            yield Lengths(self._lengths_address, partial(_longest_grown, before, after))
            self._dtype, self._lengths = decided, after
        except BaseException:
            self._dtype = known
            self._set_lengths(before)
            for side, rows in ring.items():
                arrays.copy_into(self._storage[side], rows)
            raise

    def _contents(self) -> files.Contents:
        held = self.used()
        return files.Contents(
            self._layout, self._dtype, self.lengths.tolist(), lambda r, name: held[r][name]
        )

    def _request(self, method: str, request: object) -> int:
        return arrays.integer(f"turboquant.Cache.{method}: request", request, 0, self.batch - 1)

    def _is_capturing(self) -> bool:
        return self._device is not None and runtime.is_capturing(self._device)

    def _known_lengths(self) -> np.ndarray:
        """Raises if a replayed append was dropped."""
        if self._is_captured:
            requests = arrays.moved(self._storage["requests"], None)
            self._lengths[:] = requests[:, LENGTH]
            if len(faulty := np.flatnonzero(requests[:, FAULT])):
                with runtime.on_device(self._device):
                    self._storage["requests"][:, FAULT] = 0
                raise ValueError(
                    f"turboquant.Cache: a graph's append to request {', '.join(map(str, faulty))} "
                    f"was dropped, because {_FAULTS[requests[faulty[0], FAULT]]}; "
                    f"the capacity is {self.capacity}"
                )
        return self._lengths

    def _grown(self, operation: str, before: np.ndarray, tokens: int, counts: Array) -> np.ndarray:
        added = tokens if counts is None else arrays.moved(counts, None)
        if counts is not None and not 0 <= np.min(added) <= np.max(added) <= tokens:
            raise ValueError(f"{operation}: counts is {added}; each must be from 0 to {tokens}")
        lengths = before + added
        if lengths[request := lengths.argmax()] > self.capacity:
            raise ValueError(
                f"{operation}: request {request} would hold {lengths[request]} tokens, "
                f"but the capacity is {self.capacity}"
            )
        return lengths

    def _longest(self) -> int:
        return self.capacity if self._is_capturing() else int(self._lengths.max())

    def _set_lengths(self, lengths: np.ndarray) -> None:
        """Needs no GPU memory."""
        self._lengths, requests = lengths, np.zeros(self._storage["requests"].shape, INT32)
        requests[:, LENGTH] = lengths
        if self._device is None:
            self._storage["requests"][...] = requests
        else:
            with runtime.on_device(self._device):
                self._storage["requests"].set(requests)


def _longest_grown(before: np.ndarray, after: np.ndarray) -> int:
    return int(after.max(initial=0, where=after > before))


def _restored(
    layout: Layout, dtype: np.dtype | None, lengths: list[int], held: list[Storage], device: str
) -> Cache:
    contents = files.Contents(layout, dtype, lengths, lambda request, name: held[request][name])
    return Cache.from_contents(contents, device, None)
