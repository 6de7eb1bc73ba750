"""Files and folders that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """A path to make a file or folder at. If the block ends well, that becomes the target."""
    with tempfile.TemporaryDirectory(prefix=".metrale-draft-", dir=target.parent) as folder:
        draft = Path(folder) / "draft"
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        draft.replace(target)  # which fails on a folder that holds anything


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    file.touch()
    mode = file.stat().st_mode
    dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        save_file(dense, file, metadata)  # which ignores strides, and makes the file private
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(mode)
