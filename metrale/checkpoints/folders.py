"""Finds a model's files, on disk or on the hub, and joins its shards."""

import os
import re
from pathlib import Path

from .checkpoint import Checkpoint
from .files import CheckpointError, Stored, read_json, read_tensors
from .layouts import CONFIG, JsonFiles

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def load(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a .safetensors file, a model's folder, or a model on the Hugging Face hub."""
    path = Path(os.path.expanduser(source))
    if path.exists() and not path.is_dir():
        return Checkpoint(read_tensors(path), {})
    folder = path if path.is_dir() else _download(source)
    config = settings(folder, CONFIG)[CONFIG]
    if (index := file_in(folder, INDEX)).exists():
        return Checkpoint(_read_shards(index), config)
    if (single := file_in(folder, SINGLE)).exists():
        return Checkpoint(read_tensors(single), config)
    return Checkpoint(_read_unlisted(folder), config)


def folder_with(source: str | os.PathLike[str], *files: str) -> Path:
    """A model's folder. From the hub, only those of these files that it has are fetched."""
    if (path := Path(os.path.expanduser(source))).exists():
        return path
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if not is_name or path.suffix.lower() == ".safetensors":
        raise CheckpointError(f"{source} does not exist")
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.snapshot_download(str(source), allow_patterns=list(files)))
    except Exception as error:  # the hub raises its HTTP library's errors too
        raise CheckpointError(
            f"{source} is no file or folder here, and the hub did not provide it: {error}"
        ) from error


def file_in(folder: Path, name: str) -> Path:
    """In any letter case, as a file may come from a system that ignores it."""
    if os.path.exists(folder / name):
        return folder / name
    alike = (file for file in folder.glob("*") if file.name.lower() == name.lower())
    return min(alike, default=folder / name)


def settings(source: str | os.PathLike[str], *files: str) -> JsonFiles:
    """The contents of these JSON files of a model; empty for one that it lacks."""
    folder = folder_with(source, *files)
    paths = {file: file_in(folder, file) for file in files}
    return {file: read_json(path) if path.exists() else {} for file, path in paths.items()}


def _download(source: str | os.PathLike[str]) -> Path:
    folder = folder_with(source, CONFIG, INDEX, SINGLE)
    if (folder / INDEX).exists():
        return folder_with(source, *set(_read_index(folder / INDEX).values()))
    return folder if (folder / SINGLE).exists() else folder_with(source, "*.safetensors")


def _read_index(index: Path) -> dict[str, str]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise CheckpointError(f"{index} has no weight_map")
    for name, shard in shard_of.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(f"{index} puts {name} in {shard!r}, outside its folder")
    return shard_of


def _read_shards(index: Path) -> dict[str, Stored]:
    shard_of, folder = _read_index(index), index.parent
    shards = {s: read_tensors(file_in(folder, s)) for s in dict.fromkeys(shard_of.values())}
    # A tensor that the index forgets still counts: it may be one that changes a layer.
    tensors = {name: stored for shard in shards.values() for name, stored in shard.items()}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {INDEX} puts there")
        tensors[name] = shards[shard][name]
    return tensors


def _read_unlisted(folder: Path) -> dict[str, Stored]:
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".safetensors")
    if not files:
        raise CheckpointError(f"{folder} holds no .safetensors file")
    tensors: dict[str, Stored] = {}
    for file in files:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", file.name, re.IGNORECASE):
            _require_siblings(folder, numbered)
        for name, stored in read_tensors(file).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].file} and {file}")
            tensors[name] = stored
    return tensors


def _require_siblings(folder: Path, shard: re.Match[str]) -> None:
    """Without an index, only a name such as model-00001-of-00003 shows that a shard is missing."""
    start, number, end, count = shard.groups()

    def sibling(other: int) -> Path:
        return file_in(folder, f"{start}{other:0{len(number)}}{end}")

    counts_from_zero = os.path.exists(sibling(0))
    for other in range(1, int(count) + (not counts_from_zero)):
        if not os.path.exists(sibling(other)):
            raise CheckpointError(f"{sibling(other)} is missing")
