"""Reads .npy and .npz files, and never the pickles that they may hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from ..reference.floats import BF16, U8
from .files import CheckpointError, require_file

SUFFIXES = (".npy", ".npz")
UNNAMED = "array"

# NumPy saves the types of ml_dtypes as bare bytes. Only BF16 has two of them.
_UNTYPED = {np.dtype("V2"): BF16, np.dtype("V1"): U8}


def readers(file: Path) -> dict[str, Callable[[], np.ndarray]]:
    """For each array, a function that reads it."""
    require_file(file)
    with _reading(file):
        if file.suffix.lower() == ".npy":
            array = _typed(np.lib.format.open_memmap(file, "r"))
            return {UNNAMED: lambda: array}
        with file.open("rb") as opened, NpzFile(opened) as archive:
            return {name: partial(_member, file, name) for name in archive}


def _member(file: Path, name: str) -> np.ndarray:
    with _reading(f"{name} in {file}"), file.open("rb") as opened, NpzFile(opened) as archive:
        return _typed(archive[name])


def _typed(array: np.ndarray | bytes) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise ValueError("it is no array")
    array = np.asarray(array, array.dtype.newbyteorder("="))
    return array.view(_UNTYPED.get(array.dtype, array.dtype))


@contextmanager
def _reading(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy passes on the errors of zipfile, zlib and Python's parser
        raise CheckpointError(f"{place} cannot be read: {error}") from error
