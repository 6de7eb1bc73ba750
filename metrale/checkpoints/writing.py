"""Writes a model's folder: its shards, their index, and the files that go with them."""

import json
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ..common.atomic_writes import write_tensors
from .files import CheckpointError, read_text, require_file
from .folders import INDEX, SINGLE, folder_with
from .layouts import CONFIG

_TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_LEGAL = ("licen[cs]e*", "notice*")
_AUXILIARY = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", *_LEGAL)
_TEMPLATES = "additional_chat_templates"
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
_OF_OTHER_WEIGHTS = (CONFIG, "*.index.json", "params.json", "adapter_config.json")


def new_folder(target: str | os.PathLike[str], source: Path) -> Path:
    """The real path of the target, once it is clear that writing there harms nothing."""
    given = Path(os.path.expanduser(target))
    folder = Path(os.path.realpath(given))
    for place in (folder, *folder.parents):
        if place.exists() and place.samefile(source):
            raise ValueError(f"{target} is the source, or is inside it; choose a folder elsewhere")
        if place.name.startswith("models--"):
            raise ValueError(f"{target} is in the hub's cache; choose a folder elsewhere")
    if os.path.lexists(given) or os.path.lexists(folder):
        raise FileExistsError(f"{target} exists, and nothing is overwritten; name a new folder")
    return folder


def write_shards(folder: Path, tensors: Iterable[dict[str, np.ndarray]], shard_bytes: int) -> None:
    """Holds one shard at a time. The tensors that come together stay in one file."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = written = 0

    def write() -> None:
        write_tensors(folder / str(len(shards)), held, {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for together in tensors:
        size = sum(tensor.nbytes for tensor in together.values())
        if held and total - written + size > shard_bytes:
            write()
            written = total
        held.update(together)
        total += size
    write()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE)
        return
    shard_of: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        shard_of |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": shard_of})


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def auxiliary_folder(source: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    """The folder with the tokenizer and the other small files, and warnings of what it lacks."""
    patterns = *_AUXILIARY, *map(str.upper, _LEGAL), f"{_TEMPLATES}/*"  # the hub minds the case
    try:
        folder, failure = folder_with(source, *patterns), None
    except CheckpointError as error:  # offline, the cache has only what was needed so far
        folder, failure = folder_with(source, CONFIG), error
    if not any(_is_any(file.name.lower(), _VOCABULARIES) for file in folder.glob("[!.]*")):
        if failure:
            raise CheckpointError(f"the tokenizer of {source} is not in the cache: {failure}")
        return folder, [f"no tokenizer was found for {source}, so the new model has none."]
    lacking = f"only the cached files of {source} were copied; its licence may be missing."
    return folder, [lacking] if failure else []


def copy_auxiliary(folder: Path, target: Path) -> None:
    """The tokenizer, the generation settings, the licence, and code that the config may name."""
    for file in sorted(folder.glob("[!.]*")):
        name = file.name.lower()
        if name in _TEXT_FILES:  # transformers reads only these names, and only plain UTF-8
            (target / name).write_text(read_text(file), "utf-8", "surrogatepass")
        elif name == _TEMPLATES:
            shutil.copytree(file, target / name)
        elif _is_auxiliary(name) and not file.is_dir():
            require_file(file)
            shutil.copyfile(file, target / (name if name.endswith(".model") else file.name))


def _is_auxiliary(name: str) -> bool:
    return _is_any(name, _AUXILIARY) and not _is_any(name, _OF_OTHER_WEIGHTS)


def _is_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
