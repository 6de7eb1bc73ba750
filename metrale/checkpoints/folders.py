"""Finds a model's files, on disk or on the hub, and joins its shards."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .files import CheckpointError, Stored, read_json, read_tensors
from .layouts import CONFIG, JsonFiles

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

_ADAPTER = "adapter_config.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_CHOSEN = "transformers_weights"


def load(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a .safetensors file, a model's folder, or a model on the Hugging Face hub."""
    path = Path(os.path.expanduser(source))
    if path.exists() and not path.is_dir():
        return Checkpoint(read_tensors(path), {})
    config = model_config(source)
    # The key is left out of the result, as it is false of any model that is written from this one.
    file = _weights_file(source, config.pop(_CHOSEN, None))
    if file is None:
        return Checkpoint(_read_unlisted(source), config)
    if file.suffix.lower() == ".json":
        return Checkpoint(_read_shards(source, file), config)
    return Checkpoint(read_tensors(file), config)


def model_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of config.json, or nothing, unless another file would change the model."""
    folder = folder_with(source, CONFIG, _ADAPTER)
    if os.path.lexists(adapter := file_in(folder, _ADAPTER)):
        raise CheckpointError(
            f"{adapter} describes an adapter, which is not applied; merge it into the weights "
            "(PEFT's merge_and_unload), or move it away to use the weights without it"
        )
    return json_in(folder, CONFIG)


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
    return {file: json_in(folder, file) for file in files}


def json_in(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file. A broken link, as in a copied hub cache, is an error."""
    return read_json(file) if os.path.lexists(file := file_in(folder, name)) else {}


def _weights_file(source: str | os.PathLike[str], chosen: object) -> Path | None:
    """The file or the index that transformers would read. Saving leaves old indexes behind."""
    if chosen is not None:
        if not isinstance(chosen, str) or not _is_inside(chosen):
            raise CheckpointError(
                f"{source}: {CONFIG} has {_CHOSEN} {chosen!r}, which is no file in its folder"
            )
        return file_in(folder_with(source, chosen), chosen)
    folder = folder_with(source, SINGLE, INDEX)
    exact = folder / SINGLE, folder / INDEX
    return next(filter(os.path.lexists, (*exact, *(file_in(folder, f.name) for f in exact))), None)


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _read_index(index: Path) -> dict[str, str]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise CheckpointError(f"{index} has no weight_map")
    for name, shard in shard_of.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(f"{index} puts {name} in {shard!r}, outside its folder")
    return shard_of


def _read_shards(source: str | os.PathLike[str], index: Path) -> dict[str, Stored]:
    shard_of = _read_index(index)
    names = dict.fromkeys(shard_of.values())
    folder = folder_with(source, *names)
    shards = {name: read_tensors(file_in(folder, name)) for name in names}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {index.name} puts there")
    # Loaders read whole shards. So a tensor that the index forgets counts, and so does a repeat.
    tensors: dict[str, Stored] = {}
    for stored in (stored for shard in shards.values() for stored in shard.values()):
        first = tensors.setdefault(stored.name, stored)
        if first is not stored and not first.equals(stored):
            raise CheckpointError(f"{stored.name} differs between {first.file} and {stored.file}")
    return tensors


def _has_file(source: str | os.PathLike[str], name: str) -> bool:
    """Without fetching it."""
    if (path := Path(os.path.expanduser(source))).is_dir():
        return os.path.exists(file_in(path, name))
    import huggingface_hub

    with contextlib.suppress(Exception):  # offline, only the cache can tell
        return huggingface_hub.file_exists(str(source), name)
    return isinstance(huggingface_hub.try_to_load_from_cache(str(source), name), str)


def _read_unlisted(source: str | os.PathLike[str]) -> dict[str, Stored]:
    if pickle := next((name for name in _PICKLES if _has_file(source, name)), None):
        raise CheckpointError(
            f"{source} has its weights in {pickle}, and in no .safetensors file that transformers "
            "would read. Pickles are never opened; save the model as safetensors"
        )
    folder = folder_with(source, "*.safetensors")
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".safetensors")
    if not files:
        raise CheckpointError(f"{folder} holds no .safetensors file")
    tensors: dict[str, Stored] = {}
    for file in files:
        if file.name.lower().startswith("adapter_model") and len(files) > 1:
            raise CheckpointError(f"{file} is an adapter, which is not applied")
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
