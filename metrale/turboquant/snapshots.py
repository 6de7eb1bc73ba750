"""TQK1 and TQV1, the snapshots of one QJL request's keys and values. See docs/layouts.md."""

import struct

import numpy as np

from ..common import arrays
from ..reference.kv.formats import SIDES, Storage
from ..reference.turboquant.layout import QJL, Layout
from ..reference.turboquant.qjl import Qjl
from . import checks
from .files import Contents

_HEADER = struct.Struct("<4s3I")
_MAGIC = {"keys": b"TQK1", "values": b"TQV1"}
# The halves of a word of norms that are stored, one after the other.
_NORMS = {"keys": 2, "values": 1}


def require_qjl(operation: str, layout: Layout) -> Qjl:
    if not isinstance(form := layout.format, Qjl):
        raise ValueError(f"{operation}: the cache has bits={layout.bits}; this needs bits='qjl'")
    return form


def require_writable(operation: str, layout: Layout) -> None:
    if layout.head_dim != require_qjl(operation, layout).width:
        raise ValueError(
            f"{operation}: head_dim is {layout.head_dim}; a snapshot's must be a power of two"
        )


def _sections(side: str, views: Storage) -> list[np.ndarray]:
    """A side's host arrays, in the order of a snapshot."""
    *bits, norms = (view for name, view in views.items() if name.startswith(side))
    return [*bits, *(norms.view(np.uint16)[..., half] for half in range(_NORMS[side]))]


def write(layout: Layout, views: Storage) -> tuple[bytes, bytes]:
    views = {name: arrays.moved(view, None) for name, view in views.items()}
    sizes = layout.kv_heads, layout.head_dim, views["keys.norms"].shape[1]
    keys, values = (
        b"".join([_HEADER.pack(_MAGIC[s], *sizes), *(a.tobytes() for a in _sections(s, views))])
        for s in SIDES
    )
    return keys, values


def read(keys: bytes, values: bytes, seed: int, layer: int) -> Contents:
    operation = "turboquant.Cache.from_snapshots"
    bodies, sizes = zip(
        *(
            _opened(f"{operation}: {s}", s, data)
            for s, data in zip(SIDES, (keys, values), strict=True)
        ),
        strict=True,
    )
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{operation}: [heads, head_dim, tokens] is {sizes[0]} for keys "
            f"but {sizes[1]} for values"
        )
    heads, head_dim, tokens = sizes[0]
    layout = checks.layout(operation, 1, heads, head_dim, tokens, QJL, seed, layer)
    require_writable(operation, layout)
    views = {name: np.zeros(*kind) for name, kind in layout.used_arrays(layout.capacity).items()}
    for side, body in zip(SIDES, bodies, strict=True):
        for section in _sections(side, views):
            section[...] = np.frombuffer(body, section.dtype, section.size).reshape(section.shape)
            body = body[section.nbytes :]
    return Contents(layout, None, [layout.capacity], lambda _: views)


def _opened(name: str, side: str, data: bytes) -> tuple[memoryview, list[int]]:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"{name} is a {arrays.type_name(data)}; it must be bytes")
    whole = memoryview(bytes(data))
    if len(whole) < _HEADER.size or whole[:4] != _MAGIC[side]:
        raise ValueError(f"{name} does not start with a {_MAGIC[side].decode()} header")
    _, heads, head_dim, tokens = _HEADER.unpack_from(whole)
    token_bytes = head_dim // 4 + head_dim // 8 * (side == "keys") + 2 * _NORMS[side]
    if len(whole) != (needed := _HEADER.size + heads * tokens * token_bytes):
        raise ValueError(f"{name} has {len(whole)} bytes, but its header describes {needed}")
    return whole[_HEADER.size :], [heads, head_dim, tokens]
