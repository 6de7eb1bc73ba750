"""One layer's keys and values, in blocks that any request may use."""

from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .. import runtime
from ..common import arrays
from ..common.arrays import HALVES, INDEX_TYPES, Array, Device
from ..common.display import size_text
from ..reference.floats import BF16, E4M3, F16, F32, U8
from ..reference.kv import Format, Fp8, Geometry
from ..reference.kv.batch import MAX_LENGTH
from ..reference.kv.formats import SIDES, SLICE, Storage
from ..reference.turboquant.layout import PLAIN, format_of
from ..runtime import foreign_arrays
from . import checks, kernels
from .batch import Batch
from .view import NewTokens, Store, View, allocated

FORMATS = ("bf16", "fp16", "fp8", "4bit", "3bit", "2bit")
MAX_BLOCKS, LEAST_BLOCK_TOKENS = 1 << 28, 16

_NAME = "kv.Pool"
_PLAIN_DTYPES = {"bf16": BF16, "fp16": F16}
_ALIGNMENT = 16
_fp8_format = cache(Fp8)


class Pool:
    """`blocks` blocks of `block_tokens` tokens each. A `Batch` says which a request has.

    format: "bf16", "fp16", "fp8", or TurboQuant's "4bit", "3bit" or "2bit".
    slots: in TurboQuant's formats, the requests that can keep exact tokens at once.
    dtype: of those exact tokens; bfloat16 by default.
    key_scale, value_scale: a checkpoint's FP8 scales, each a number or [kv_heads]. Without them
        every token has scales of its own, so that none saturates.
    seed, layer: choose the signs of TurboQuant's rotation.
    """

    def __init__(
        self,
        blocks: int,
        block_tokens: int,
        kv_heads: int,
        head_dim: int,
        format: str = "bf16",
        slots: int = 1,
        device: str = "cpu",
        *,
        dtype: DTypeLike | None = None,
        key_scale: Any = None,
        value_scale: Any = None,
        seed: int = 0,
        layer: int = 0,
    ) -> None:
        site = arrays.parse_device(f"{_NAME}: device", device)
        sizes, scales = (blocks, block_tokens, kv_heads, head_dim, slots), (key_scale, value_scale)
        geometry, storage = self._describe(_NAME, format, sizes, scales, site, seed, layer)
        if format not in _PLAIN_DTYPES and block_tokens % SLICE:
            raise ValueError(
                f"{_NAME}: block_tokens is {block_tokens}; {format} needs a multiple of {SLICE}"
            )
        if dtype is not None:
            allowed = (_PLAIN_DTYPES[format],) if format in _PLAIN_DTYPES else HALVES
            dtype = arrays.checked_dtype(f"{_NAME}: dtype", dtype, allowed)
            self._dtype = dtype if geometry.format.has_dtype else None
        storage |= allocated(f"{_NAME}: a pool of {blocks} blocks", geometry.arrays(), site)
        self._store = Store(geometry, site, storage)

    @classmethod
    def from_arrays(
        cls,
        keys: Array,
        values: Array,
        *,
        layout: str = "NHD",
        key_scale: Any = None,
        value_scale: Any = None,
    ) -> Self:
        """A pool in the caller's own memory, of bfloat16, float16 or E4M3, with any strides.

        layout: "NHD" for [blocks, block_tokens, kv_heads, head_dim], or "HND" with the heads first.
        key_scale, value_scale: those of E4M3 arrays.
        """
        name = f"{_NAME}.from_arrays"
        if layout not in ("NHD", "HND"):
            raise ValueError(f"{name}: layout is {layout!r}; it must be 'NHD' or 'HND'")
        keys = arrays.array(f"{name}: keys", keys, (*HALVES, E4M3, U8))
        device = arrays.device_of(keys)
        values = arrays.checked(f"{name}: values", values, (keys.dtype,), keys.shape, device)
        _require_rows(name, keys, values)
        kind = {BF16: "bf16", F16: "fp16"}.get(keys.dtype, "fp8")
        if kind == "fp8" and (key_scale is None or value_scale is None):
            raise TypeError(f"{name}: E4M3 arrays need their key_scale and value_scale")
        sides = [side.view(f"u{side.itemsize}") for side in (keys, values)]
        sides = [side.swapaxes(1, 2) for side in sides] if layout == "NHD" else sides
        pool, (blocks, heads, tokens, head_dim) = cls.__new__(cls), sides[0].shape
        sizes, scales = (blocks, tokens, heads, head_dim, 1), (key_scale, value_scale)
        geometry, storage = pool._describe(name, kind, sizes, scales, device, 0, 0)
        pool._store = Store(geometry, device, storage | dict(zip(SIDES, sides, strict=True)))
        return pool

    def _describe(
        self, name: str, kind: str, sizes: tuple, scales: tuple, site: Device, seed: Any, layer: Any
    ) -> tuple[Geometry, Storage]:
        """Also gives the array of a checkpoint's scales."""
        if not isinstance(kind, str) or kind not in FORMATS:
            raise ValueError(f"{name}: format is {kind!r}; it must be one of {FORMATS}")
        blocks, tokens, heads, head_dim, slots, seed, layer = (
            arrays.integer(f"{name}: {key}", value, least, most)
            for value, (key, least, most) in zip((*sizes, seed, layer), _RANGES, strict=True)
        )
        given = [scale is not None for scale in scales]
        if any(given) and (kind != "fp8" or not all(given)):
            raise TypeError(f"{name}: key_scale and value_scale are for 'fp8', and come together")
        form: Format
        if kind == "fp8":
            form = _fp8_format(head_dim, not any(given))
        else:
            form = format_of(
                PLAIN if kind in _PLAIN_DTYPES else int(kind[0]), head_dim, seed, layer
            )
        self._format, self._seed, self._layer = kind, seed, layer
        self._dtype = _PLAIN_DTYPES.get(kind, BF16) if form.has_dtype else None
        storage = {"head_scales": _head_scales(name, scales, heads, site)} if any(given) else {}
        return Geometry(form, blocks, tokens, heads, slots), storage

    blocks = property(lambda self: self._store.geometry.blocks)
    block_tokens = property(lambda self: self._store.geometry.block_tokens)
    kv_heads = property(lambda self: self._store.geometry.kv_heads)
    head_dim = property(lambda self: self._store.geometry.format.head_dim)
    slots = property(lambda self: self._store.geometry.slots)
    format = property(lambda self: self._format)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: arrays.device_name(self._store.device))
    nbytes = property(lambda self: self._store.nbytes)

    @property
    def arrays(self) -> Storage:
        """Its memory by name, as docs/layouts.md describes it."""
        return dict(self._store.storage)

    def __repr__(self) -> str:
        names = "blocks", "block_tokens", "kv_heads", "head_dim", "format", "slots", "device"
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{_NAME}({fields}): {size_text(self.nbytes)}"

    def __reduce__(self) -> tuple:
        """A pickle or a copy has the bytes, and no address of this pool's memory."""
        return _restored, (self._options(), self._on(None), self.device)

    def to(self, device: str) -> "Pool":
        """A copy on this device."""
        return _restored(self._options(), self._store.storage, device)

    def write(self, k: Array, v: Array, batch: Batch) -> None:
        """Stores packed keys and values [tokens, kv_heads, head_dim], as `attend` does."""
        name = f"{_NAME}.write"
        new = self.checked_tokens(name, k, v)
        view = self.view(new.k)
        requests = checked_batch(name, batch).requests(name, view, len(new.k), None, writes=True)
        kernels.write(view, requests, new)
        self.written()

    def read(self, batch: Batch) -> tuple[Array, Array]:
        """float32 keys and values [requests, longest, kv_heads, head_dim]; zeros past a length."""
        name, view = f"{_NAME}.read", View(self._store, self._dtype or BF16)
        requests = checked_batch(name, batch).requests(name, view, None, None, writes=False)
        lengths = arrays.moved(batch.lengths, None)
        return kernels.read(
            view, requests, int(lengths.max(initial=0, where=lengths <= requests.capacity))
        )

    def copy_blocks(self, sources: Any, destinations: Any) -> None:
        """A fork shares the whole blocks of a request, and copies its last one."""
        geometry = self._store.geometry
        names = geometry.format.block_arrays(self.kv_heads, self.block_tokens)
        self._copy("copy_blocks", list(names), self.blocks, sources, destinations)

    def copy_slots(self, sources: Any, destinations: Any) -> None:
        """A fork takes a copy of the request's slot. Formats that have no slots need none."""
        names = self._store.geometry.format.slot_arrays(self.kv_heads)
        self._copy("copy_slots", list(names), self._slot_count, sources, destinations)

    def reset_slots(self, slots: Any) -> None:
        """Empties the slots of finished requests, so that a forgotten `copy_slots` is caught."""
        held, device = self._store.storage.get("held"), self._store.device
        ids = _ids(f"{_NAME}.reset_slots: slots", slots, self._slot_count)
        if held is not None:
            with runtime.on_device(device):
                held[arrays.moved(ids, device)] = 0

    @property
    def _slot_count(self) -> int:
        return self.slots if self._store.geometry.format.has_ring else checks.MAX_REQUESTS

    def _copy(self, method: str, names: list[str], count: int, *ends: Any) -> None:
        name, device = f"{_NAME}.{method}", self._store.device
        sources, targets = (
            _ids(f"{name}: {key}", value, count)
            for key, value in zip(("sources", "destinations"), ends, strict=True)
        )
        arrays.require_shape(f"{name}: destinations", targets.shape, sources.shape)
        if len(np.unique(targets)) < len(targets):
            raise ValueError(f"{name}: destinations is {targets}; none may be there twice")
        sources, targets = arrays.moved(sources, device), arrays.moved(targets, device)
        with runtime.on_device(device):
            for array in map(self._store.storage.__getitem__, names):
                array[targets] = array[sources]
        self.written()

    def _options(self) -> dict[str, Any]:
        names = "blocks", "block_tokens", "kv_heads", "head_dim", "format", "slots", "dtype"
        return {name: getattr(self, name) for name in names} | {
            "seed": self._seed,
            "layer": self._layer,
        }

    def _on(self, device: Device) -> Storage:
        return {name: arrays.moved(array, device) for name, array in self._store.storage.items()}

    # What the package's attention operations use. They are not for callers.

    @property
    def device_id(self) -> Device:
        return self._store.device

    def view(self, tokens: Array) -> View:
        """For a call with these tokens."""
        return View(self._store, self._dtype or checks.half_for(tokens))

    def checked_tokens(self, operation: str, k: object, v: object) -> NewTokens:
        device = self._store.device
        keys = checks.tokens(f"{operation}: k", k, self._dtype, device, checks.PACKED)
        shape = len(keys), self.kv_heads, self.head_dim
        arrays.require_shape(f"{operation}: k", keys.shape, shape)
        return NewTokens(keys, arrays.checked(f"{operation}: v", v, (keys.dtype,), shape, device))

    def written(self) -> None:
        """Another library that owns the memory must wait for what has been queued."""
        if self._store.device is not None and "keys" in self._store.storage:
            foreign_arrays.order_owner_after_us(self._store.storage["keys"])


_RANGES = (
    ("blocks", 1, MAX_BLOCKS),
    ("block_tokens", LEAST_BLOCK_TOKENS, MAX_LENGTH),
    ("kv_heads", 1, checks.MAX_HEADS),
    ("head_dim", checks.LEAST_HEAD_DIM, checks.MAX_HEAD_DIM),
    ("slots", 1, checks.MAX_REQUESTS),
    ("seed", 0, checks.MAX_SEED),
    ("layer", 0, checks.MAX_SEED),
)


def checked_batch(operation: str, batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"{operation}: batch is a {arrays.type_name(batch)}; it must be a kv.Batch")
    return batch


def _restored(options: dict[str, Any], storage: Storage, device: str) -> Pool:
    pool, site = Pool.__new__(Pool), arrays.parse_device(f"{_NAME}.to: device", device)
    sizes = tuple(options[key] for key, _, _ in _RANGES[:5])
    scales = (1, 1) if "head_scales" in storage else (None, None)
    signs = options["seed"], options["layer"]
    geometry, _ = pool._describe(_NAME, options["format"], sizes, scales, None, *signs)
    copies = {name: arrays.copied(arrays.moved(array, site)) for name, array in storage.items()}
    pool._dtype, pool._store = options["dtype"], Store(geometry, site, copies)
    return pool


def _head_scales(name: str, scales: tuple, heads: int, device: Device) -> Array:
    """float32 [kv_heads, 2]"""
    found = np.empty((heads, 2), F32)
    for side, (key, value) in enumerate(zip(("key_scale", "value_scale"), scales, strict=True)):
        if not np.isscalar(value):
            value = np.array(value, float) if isinstance(value, list | tuple) else value
            value = arrays.moved(arrays.array(f"{name}: {key}", value, _SCALE_TYPES), None)
        own = arrays.float32s(f"{name}: {key}", value, None).ravel()
        if own.size not in (1, heads) or not (np.isfinite(own) & (own > 0)).all():
            raise ValueError(f"{name}: {key} is {own}; it must be 1 or {heads} positive numbers")
        found[:, side] = own
    return arrays.moved(found, device)


_SCALE_TYPES = (*arrays.FLOATS, np.dtype(float))


def _ids(name: str, value: Any, count: int) -> np.ndarray:
    if isinstance(value, list | tuple | range):
        return np.array([arrays.integer(name, each, 0, count - 1) for each in value], np.int64)
    if np.isscalar(value):
        return _ids(name, [value], count)
    return _ids(
        name, arrays.moved(arrays.array(name, value, INDEX_TYPES), None).ravel().tolist(), count
    )


def _require_rows(name: str, keys: Array, values: Array) -> None:
    """As the TMA needs them."""
    if keys.ndim != 4:
        raise ValueError(f"{name}: keys has shape {keys.shape}; it needs four dimensions")
    for key, side in zip(SIDES, (keys, values), strict=True):
        arrays.checked_out(f"{name}: {key}", side, side.shape, side.dtype, arrays.device_of(side))
    offsets = [*keys.strides[:-1], keys.shape[-1] * keys.itemsize]
    if arrays.device_of(keys) is not None:
        offsets += [keys.data.ptr, values.data.ptr]
    is_aligned = all(offset >= 0 and offset % _ALIGNMENT == 0 for offset in offsets)
    if keys.strides != values.strides or keys.strides[-1] != keys.itemsize or not is_aligned:
        raise ValueError(
            f"{name}: keys and values have the strides {keys.strides} and {values.strides}; they "
            f"must be equal, with contiguous rows that start and end at {_ALIGNMENT}-byte bounds"
        )
    if (
        (keys.data.ptr == values.data.ptr)
        if arrays.device_of(keys) is not None
        else (keys.ctypes.data == values.ctypes.data)
    ):
        raise ValueError(f"{name}: keys and values are the same memory")
