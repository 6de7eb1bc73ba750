"""The requests of one step, for all of a model's layers."""

from typing import Self

import numpy as np

from ..common import arrays
from ..common.arrays import INDEX_TYPES, Array
from ..reference import kv as twin
from ..reference.attention.mask import Mask
from ..reference.kv.batch import limits_of
from ..reference.kv.ring import SPARE_TOKENS, Slot
from ..reference.kv.view import Sequence
from .checks import MAX_REQUESTS
from .view import PackedBatch, Requests, View

_NAME = "kv.Batch"


class Batch:
    """Which packed tokens belong to which request, and where each keeps its keys and values.

    query_starts: [R + 1]. Request r has the tokens from query_starts[r] to query_starts[r + 1].
    lengths: [R], each request's tokens, with those.
    block_table: [R, columns], its blocks in order. Entries that a call does not need are ignored.
    slots: [R], its slot, in a format that has them. By default request r has slot r.

    The arrays are not copied. Each call, and each replay of a graph, reads what they then hold.
    """

    def __init__(
        self, query_starts: Array, lengths: Array, block_table: Array, slots: Array = None
    ) -> None:
        table = _indices("block_table", block_table)
        if table.ndim != 2 or len(table) > MAX_REQUESTS:
            raise ValueError(
                f"{_NAME}: block_table has shape {table.shape}; "
                f"it must be [requests, columns], with at most {MAX_REQUESTS} requests"
            )
        self._device, count = arrays.device_of(table), len(table)

        def vector(name: str, value: object, size: int) -> Array:
            found = _indices(name, value)
            return arrays.checked(f"{_NAME}: {name}", found, INDEX_TYPES, (size,), self._device)

        self._arrays = (
            vector("query_starts", query_starts, count + 1),
            vector("lengths", lengths, count),
            table,
            None if slots is None else vector("slots", slots, count),
        )

    query_starts = property(lambda self: self._arrays[0])
    lengths = property(lambda self: self._arrays[1])
    block_table = property(lambda self: self._arrays[2])
    slots = property(lambda self: self._arrays[3])
    device = property(lambda self: arrays.device_name(self._device))

    def __len__(self) -> int:
        return len(self._arrays[1])

    def __repr__(self) -> str:
        columns = self.block_table.shape[1]
        return f"{_NAME}(requests={len(self)}, columns={columns}, device={self.device!r})"

    def to(self, device: str) -> Self:
        """A copy on this device, in int32."""
        site = arrays.parse_device(f"{_NAME}.to: device", device)
        limit = np.iinfo(np.int32).max

        def copied(array: Array) -> Array:
            return arrays.moved(arrays.moved(array, None).clip(-1, limit).astype(np.int32), site)

        return type(self)(*(None if each is None else copied(each) for each in self._arrays))

    # What the package's operations use. It is not for callers.

    def requests(
        self, operation: str, view: View, tokens: int | None, mask: Mask | None, writes: bool
    ) -> Requests:
        """For a call with so many packed tokens, or None for one that reads whole requests.

        On the host it raises at whatever would give NaN on a GPU.
        """
        geometry, (size, columns) = view.store.geometry, self._arrays[2].shape
        arrays.require_device(f"{operation}: batch", self._device, view.store.device)
        capacity, slot_count = limits_of(geometry, columns)
        if self._arrays[3] is None and size > slot_count:
            raise ValueError(
                f"{operation}: the batch has {size} requests, but the pool has {slot_count} slots; "
                "each request needs its own"
            )
        if self._device is None:
            _require_ranges(operation, self, tokens, capacity, slot_count)
            listed = twin.requests_of(geometry, tokens or 0, *self._arrays)
            for request in listed:
                if request.count or tokens is None:
                    _require_places(operation, view.twin(), request, mask, writes)
            return Requests(size, tokens or 0, capacity, listed=tuple(listed))
        held = tuple(
            None if each is None else arrays.saturated_int32s(each) for each in self._arrays
        )
        starts, lengths, table, slots = map(arrays.address, held)
        sizes = (
            size,
            tokens or 0,
            max((tokens or 0) // max(size, 1), 1),
            columns,
            capacity,
            slot_count,
        )
        batch = PackedBatch(starts, lengths, table, slots, 0, *sizes)
        return Requests(size, tokens or 0, capacity, None, batch, (), held)


def _indices(name: str, value: object) -> Array:
    if isinstance(value, list | tuple):
        try:
            listed = np.array(value)
        except ValueError as error:
            raise ValueError(f"{_NAME}: {name} has rows of different sizes; pad with -1") from error
        value = listed if listed.size else listed.astype(np.int64)
    return arrays.array(f"{_NAME}: {name}", value, INDEX_TYPES)


def _require_ranges(
    operation: str, batch: Batch, tokens: int | None, capacity: int, slot_count: int
) -> None:
    starts, lengths = batch.query_starts, batch.lengths
    counts = np.zeros_like(lengths) if tokens is None else np.diff(starts)
    if tokens is not None and (starts[0] < 0 or starts[-1] > tokens or (counts < 0).any()):
        raise ValueError(
            f"{operation}: query_starts is {starts}; it must rise within the {tokens} tokens"
        )
    for request in np.flatnonzero((lengths < counts) | (lengths > capacity)):
        raise ValueError(
            f"{operation}: request {request} has a length of {lengths[request]}; it must be from "
            f"its {counts[request]} new tokens to the {capacity} that the block table has room for"
        )
    if batch.slots is not None:
        used = batch.slots[(lengths if tokens is None else counts) > 0]
        is_shared = slot_count <= MAX_REQUESTS and len(np.unique(used)) < len(used)
        if is_shared or ((used < 0) | (used >= slot_count)).any():
            raise ValueError(
                f"{operation}: slots is {batch.slots}; each request needs its own, "
                f"from 0 to {slot_count - 1}"
            )


def _require_places(
    operation: str, view: twin.View, request: twin.Request, mask: Mask | None, writes: bool
) -> None:
    """Without a mask, a call needs what it writes, or else all of the request."""
    form, blocks, block_tokens, _, _ = view.geometry
    begin = max(request.before + 1 - mask.window, 0) if mask else request.before * writes
    low, high = form.stored(np.array(begin), np.array(request.length))
    if writes and not mask:  # a window may have left a group behind before it is written
        low = min(low, form.stored(np.array(0), np.array(request.before))[1])
    if places := form.places(range(low, high)):
        first = places[0] // block_tokens
        ids = request.blocks[first : places[-1] // block_tokens + 1]
        for column in np.flatnonzero((ids < 0) | (ids >= blocks)):
            raise ValueError(
                f"{operation}: block_table[{request.number}, {first + column}] is {ids[column]}; "
                f"the call needs that block, and the pool has {blocks}"
            )
    if form.has_ring and request.length:
        slot = Slot(Sequence(view, request), writes)
        if not slot.serves(request.before):
            oldest, length = slot.held[0]
            if request.count > SPARE_TOKENS and not writes:
                raise ValueError(
                    f"{operation}: request {request.number} has {request.count} queries; beyond "
                    f"{SPARE_TOKENS} this format needs their k and v"
                )
            raise ValueError(
                f"{operation}: request {request.number} goes on from {request.before} tokens, but "
                f"slot {request.slot} has the exact tokens from {oldest} to {length}. A request "
                f"can go back by {SPARE_TOKENS}, and one that shares a prefix needs copy_slots"
            )
