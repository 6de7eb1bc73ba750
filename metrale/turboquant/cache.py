"""The KV cache of one layer: a pool with one block for each request, and their lengths."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from .. import reference, runtime
from ..common import arrays
from ..common.arrays import HALVES, INT32, Array, Device
from ..common.display import Summarized, Summary, size_text
from ..kv import checks as kv_checks
from ..kv import kernels
from ..kv.view import NewTokens, PackedBatch, Requests, Store, View, allocated
from ..reference.floats import BF16
from ..reference.kv.formats import SIDES, Storage
from ..reference.kv.ring import SPARE_TOKENS, ring_start_at
from ..reference.turboquant.layout import FAULT, LENGTH, READERS, Layout
from . import checks, files, snapshots, version_1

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
        shapes = self._layout.arrays()
        self._storage = allocated(f"{name}: a capacity of {capacity}", shapes, self._device)
        self._store = Store(self._layout.geometry, self._device, self._storage)
        # The host follows the lengths, until a graph can change them behind its back.
        self._lengths, self._is_captured = np.zeros(batch, np.int64), False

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
        held = f"{sum(lengths):,} tokens held" if lengths else "lengths left to a graph"
        values = sum(lengths) * len(SIDES) * self.kv_heads * self.head_dim
        note = f"{held}, {size_text(self.nbytes)} allocated"
        return Summary("turboquant.Cache", fields, values, self._payload(lengths), note)

    def __reduce__(self) -> tuple:
        """A pickle or a copy has the used bytes, and no address of this cache's memory."""
        held = [{n: arrays.moved(view, None) for n, view in own.items()} for own in self.used()]
        lengths = self.lengths.tolist()
        return _restored, (self._layout, self._dtype, lengths, held, self.device, files.VERSION)

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that each request holds, on the host."""
        return self._known_lengths().copy()

    @property
    def device_lengths(self) -> Array:
        """The same as an int32 view on the cache's device, which kernels and graphs can read."""
        return arrays.read_only(self._storage["counters"][:, LENGTH])

    @property
    def nbytes(self) -> int:
        """The memory that is allocated."""
        return self._store.nbytes

    @property
    def bytes_used(self) -> int:
        """The part of it that holds tokens, with their scales, means and exact copies."""
        return self._payload(self.lengths.tolist()).total()

    def append(self, k: Array, v: Array, *, counts: Array = None) -> None:
        """Adds k and v, [batch, tokens, kv_heads, head_dim], to the end of each request.

        counts: [batch], how many of its tokens each request takes; all by default.
        """
        name = "turboquant.Cache.append"
        new = self.checked_tokens(name, k, v, counts)
        view = self.view(self.dtype_for(new.k))
        with self.growing(name, new.k.shape[1], view.dtype, new.counts) as requests:
            kernels.write(view, requests, new)

    def reset(self, request: int | None = None) -> None:
        """Empties one request, or all."""
        chosen = slice(None) if request is None else self._request("reset", request)
        with runtime.on_device(self._device):
            self._storage["counters"][chosen, :READERS] = 0  # a fault is still to be reported
        if self._is_capturing():
            self._is_captured = True
        else:
            self._lengths[chosen] = 0

    def decode(self) -> tuple[Array, Array]:
        """float32 keys and values [batch, longest, kv_heads, head_dim]; zeros past a length."""
        longest = int(self._known_lengths().max())
        return kernels.read(self.view(self._dtype or BF16), self.requests(0), longest)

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
        return snapshots.write(self._layout, self._layout.used(self._storage, request, length))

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
            for name, source in contents.used(request).items():
                if source.size:
                    arrays.copy_into(views[name], arrays.moved(source, cache._device))
        return cache

    # What the package's attention operations use. They are not for callers.

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def device_id(self) -> Device:
        return self._device

    def view(self, dtype: np.dtype) -> View:
        return View(self._store, dtype)

    def used(self) -> list[Storage]:
        """For each request, views of the bytes that it has written."""
        pairs = enumerate(self.lengths.tolist())
        return [self._layout.used(self._storage, *pair) for pair in pairs]

    def dtype_for(self, tokens: Array) -> np.dtype:
        """Of the exact tokens, and of the queries."""
        return self._dtype or kv_checks.half_for(tokens)

    def checked_tokens(self, operation: str, k: object, v: object, counts: object) -> NewTokens:
        layout = self._layout
        keys = kv_checks.tokens(f"{operation}: k", k, self._dtype, self._device, kv_checks.PADDED)
        shape = layout.batch, keys.shape[1], layout.kv_heads, layout.head_dim
        arrays.require_shape(f"{operation}: k", keys.shape, shape)
        values = arrays.checked(f"{operation}: v", v, (keys.dtype,), shape, self._device)
        if counts is not None:
            counts = checks.counts(f"{operation}: counts", counts, layout.batch, self._device)
        return NewTokens(keys, values, counts)

    def requests(self, tokens: int) -> Requests:
        """For a call with so many queries a request."""
        if self._is_captured and not self._is_capturing():
            self._known_lengths()
        return self._requests(tokens)

    @contextmanager
    def growing(
        self, operation: str, tokens: int, dtype: np.dtype, counts: Array = None
    ) -> Iterator[Requests]:
        """The body appends so many tokens of this dtype, through a view. Raises unless they fit.

        If the body raises, out of memory or at Ctrl-C, its append is undone.
        """
        form, known = self._store.geometry.format, self._dtype
        decided = dtype if tokens and form.has_dtype else known
        if self._is_capturing():  # nothing runs, and no length is known
            self._is_captured |= tokens > 0
            yield self._requests(tokens)
            self._dtype = decided
            return
        before = self._known_lengths()
        after = self._grown(operation, before, tokens, counts)
        loses_ring = form.has_ring and tokens > SPARE_TOKENS and before.any()
        ring = arrays.copied(self._storage["exact_rows"]) if loses_ring else None
        try:
            yield self._requests(tokens, counts, grows=True)
            self._dtype, self._lengths = decided, after
        except BaseException:
            self._dtype = known
            self._set_lengths(before)
            if ring is not None:
                arrays.copy_into(self._storage["exact_rows"], ring)
            raise

    def _requests(self, tokens: int, counts: Array = None, grows: bool = False) -> Requests:
        """A GPU advances the lengths as it appends. On the host it is done here."""
        size, _, _, capacity, *_ = self._layout
        if self._device is None:
            twin = reference.turboquant.Cache(self._layout, storage=self._storage)
            listed = twin.grown(tokens, counts) if grows else twin.requests(tokens)
            return Requests(size, size * tokens, capacity, 0, listed=tuple(listed))
        counters = self._storage["counters"].data.ptr
        batch = PackedBatch(0, 0, 0, 0, counters, size, size * tokens, tokens, 1, capacity, size)
        return Requests(size, size * tokens, capacity, counters, batch)

    def _payload(self, lengths: list[int]) -> Counter[str]:
        found: Counter[str] = Counter()
        for length, requests in Counter(lengths).items():
            for purpose, size in self._layout.format.payload(length).items():
                found[purpose] += requests * self.kv_heads * size
        return found

    def _contents(self) -> files.Contents:
        lengths = self.lengths.tolist()
        return files.Contents(self._layout, self._dtype, lengths, self.used().__getitem__)

    def _request(self, method: str, request: object) -> int:
        return arrays.integer(f"turboquant.Cache.{method}: request", request, 0, self.batch - 1)

    def _is_capturing(self) -> bool:
        return self._device is not None and runtime.is_capturing(self._device)

    def _known_lengths(self) -> np.ndarray:
        """Raises if a replayed append was dropped."""
        if self._is_captured:
            requests = arrays.moved(self._storage["counters"], None)
            self._lengths[:] = requests[:, LENGTH]
            if len(faulty := np.flatnonzero(requests[:, FAULT])):
                with runtime.on_device(self._device):
                    self._storage["counters"][:, FAULT] = 0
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

    def _set_lengths(self, lengths: np.ndarray) -> None:
        """Needs no GPU memory."""
        self._lengths, counters = lengths, np.zeros(self._storage["counters"].shape, INT32)
        counters[:, LENGTH] = lengths
        changed = {"counters": counters}
        if "held" in self._storage:
            held = np.stack([ring_start_at(lengths), lengths], axis=-1).astype(INT32)
            changed["held"] = held[:, None].repeat(self.kv_heads, axis=1)
        for name, values in changed.items():
            if self._device is None:
                self._storage[name][...] = values
            else:
                with runtime.on_device(self._device):
                    self._storage[name].set(values)


def _restored(
    layout: Layout,
    dtype: np.dtype | None,
    lengths: list[int],
    held: list[Storage],
    device: str,
    version: int = 1,
) -> Cache:
    def used(request: int) -> Storage:
        stored = held[request]
        return version_1.upgraded(layout, lengths[request], stored) if version == 1 else stored

    return Cache.from_contents(files.Contents(layout, dtype, lengths, used), device, None)
