"""A saved cache: a safetensors file with a description in its metadata. See docs/layouts.md."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common import arrays
from ..common.arrays import HALVES
from ..common.atomic_writes import atomic_path, write_tensors
from ..reference.kv.formats import Storage
from ..reference.turboquant.layout import Layout
from . import checks, version_1

VERSION = 2
_KEY = "metrale.turboquant"
_STORED_TYPES = {"uint8": "U8", "uint16": "U16", "uint32": "U32", "int8": "I8", "float32": "F32"}


class Contents(NamedTuple):
    layout: Layout
    dtype: np.dtype | None
    lengths: list[int]
    used: Callable[[int], Storage]
    """From a request to its `Layout.used` arrays."""


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    layout, dtype, lengths, used = contents
    description = layout._asdict() | {
        "version": VERSION,
        "dtype": None if dtype is None else dtype.name,
        "lengths": lengths,
    }
    tensors = {
        f"{request}.{name}": arrays.moved(view, None)
        for request in range(len(lengths))
        for name, view in used(request).items()
    }
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"turboquant.Cache.save: {path} is not a regular file")
    try:
        with atomic_path(target) as temporary:
            write_tensors(temporary, tensors, {_KEY: json.dumps(description)})
            if target.exists():
                shutil.copymode(target, temporary)
    except OSError as error:
        raise OSError(f"turboquant.Cache.save: cannot write {path}: {error}") from error


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Contents]:
    """Checks the whole description before any tensor is read."""
    from safetensors import SafetensorError, safe_open

    name, path = f"turboquant.Cache.load: {path}", Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder")
    if path.exists() and not path.is_file():  # opening a pipe might never end
        raise OSError(f"{name} is not a regular file")
    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{name} is damaged or no safetensors file: {error}") from error
    with file:
        version, layout, dtype, lengths = _description(name, (file.metadata() or {}).get(_KEY))
        shapes = cache(
            partial(version_1.used_arrays if version == 1 else Layout.used_arrays, layout)
        )
        found = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        for request, length in enumerate(lengths):
            for part, (shape, kind) in shapes(length).items():
                stored, needed = found.get(f"{request}.{part}"), (list(shape), _STORED_TYPES[kind])
                if stored is None or (stored.get_shape(), stored.get_dtype()) != needed:
                    raise ValueError(f"{name} has no tensor {request}.{part} of {kind} {shape}")

        def used(request: int) -> Storage:
            length = lengths[request]
            stored = {part: file.get_tensor(f"{request}.{part}") for part in shapes(length)}
            return version_1.upgraded(layout, length, stored) if version == 1 else stored

        yield Contents(layout, dtype, lengths, used)


def _description(name: str, text: str | None) -> tuple[int, Layout, np.dtype | None, list[int]]:
    if text is None:
        raise ValueError(f"{name} is not a saved cache")
    try:
        fields: dict[str, Any] = json.loads(text)
        if (version := fields["version"]) not in (1, VERSION):
            raise ValueError(f"its version is {version!r}, and this metrale reads 1 and {VERSION}")
        layout = checks.layout("its description", *(fields[key] for key in Layout._fields))
        lengths = [arrays.integer("a length", n, 0, layout.capacity) for n in fields["lengths"]]
        arrays.require_shape("the list of lengths", (len(lengths),), (layout.batch,))
        if fields["dtype"] is None and not (layout.format.has_dtype and any(lengths)):
            return version, layout, None, lengths
        return version, layout, {half.name: half for half in HALVES}[fields["dtype"]], lengths
    except KeyError as error:
        raise ValueError(f"{name} cannot be read: {error} is missing or unknown") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error
