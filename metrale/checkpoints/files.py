"""Reads one safetensors or JSON file, trusting nothing in it."""

import json
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_LENGTH_BYTES = 8
_MOST_TEXT_BYTES = 1 << 28
_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    "C64": "<c8",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message names the file or tensor."""


class Stored(NamedTuple):
    """A tensor in a file."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    mapping: mmap.mmap
    start: int
    nbytes: int

    def array(self) -> np.ndarray:
        place = f"{self.name} in {self.file}"
        if self.dtype not in _DTYPES:
            raise CheckpointError(f"{place} has dtype {self.dtype}, which cannot be read")
        try:
            return self._bytes().view(_DTYPES[self.dtype]).reshape(self.shape)
        except ValueError as error:
            raise CheckpointError(f"{place} has a shape that NumPy cannot hold: {error}") from error

    def equals(self, other: "Stored") -> bool:
        is_alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return is_alike and np.array_equal(self._bytes(), other._bytes())

    def _bytes(self) -> np.ndarray:
        return np.ndarray(self.nbytes, np.uint8, self.mapping, self.start)


def read_tensors(file: Path) -> dict[str, Stored]:
    import safetensors

    require_file(file)
    try:
        # The library checks the header against the file, but cannot return every dtype.
        with file.open("rb") as opened, safetensors.safe_open(file, "numpy"):
            mapping = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"{file} cannot be opened: {error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file} is not a whole safetensors file: {error}") from error
    header_end = _LENGTH_BYTES + int.from_bytes(mapping[:_LENGTH_BYTES], "little")
    header = json.loads(mapping[_LENGTH_BYTES:header_end])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        # Unlike the format, the library takes a list for an entry, and an object for a dtype.
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
            raise CheckpointError(f"{file} has a malformed entry for {name}")
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        tensors[name] = Stored(name, file, dtype, shape, mapping, header_end + start, end - start)
    return tensors


def read_text(file: Path) -> str:
    """In whichever Unicode encoding an editor saved it, with its lines ending in LF."""
    require_file(file)
    try:
        if file.stat().st_size > _MOST_TEXT_BYTES:
            raise ValueError(f"it is larger than {_MOST_TEXT_BYTES >> 20} MiB")
        data = file.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} cannot be read as text: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} holds no JSON object")
    return value


def json_member(settings: dict[str, Any], key: str, kind: type) -> Any:
    """Empty if it is missing or null."""
    value = kind() if settings.get(key) is None else settings[key]
    if not isinstance(value, kind):
        raise ValueError(f"{key} is no JSON {'object' if kind is dict else 'array'}")
    return value


def require_file(file: Path) -> None:
    """Opening a pipe, or reading a device, might never end."""
    if not os.path.isfile(file):
        problem = "is not a regular file" if os.path.exists(file) else "is missing"
        raise CheckpointError(f"{file} {problem}")
