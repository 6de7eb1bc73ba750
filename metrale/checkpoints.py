"""Reads safetensors checkpoints. Tensors are memory-mapped, and nothing in a file is executed."""

import bisect
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from . import nvfp4
from .reference.floats import E4M3_NAN

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_LENGTH_BYTES = 8
_MOST_JSON_BYTES = 1 << 28
_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}
_INPUT_SCALES = {"input_scale", "input_global_scale"}


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message names the file or tensor."""


class OtherFormatError(CheckpointError):
    """A layer is quantised, but not as NVFP4."""


class _Stored(NamedTuple):
    file: Path
    dtype: str
    shape: list[int]
    data: np.ndarray


class _Naming(NamedTuple):
    codes: str
    global_scale: str
    divides: bool


_NVFP4_NAMINGS = (
    _Naming("weight", "weight_scale_2", divides=False),  # ModelOpt
    _Naming("weight_packed", "weight_global_scale", divides=True),  # compressed-tensors
)


class Checkpoint(Mapping[str, np.ndarray]):
    """Tensor names to read-only arrays, whose bytes are read from disk as they are used."""

    def __init__(self, tensors: dict[str, _Stored], config: dict[str, Any]) -> None:
        self._tensors = tensors
        self._names = sorted(tensors)
        self.config = config
        """The contents of config.json; empty if there is none."""

    def __getitem__(self, name: str) -> np.ndarray:
        file, dtype, shape, data = self._tensors[name]
        if dtype not in _DTYPES:
            raise CheckpointError(f"{name} in {file} has dtype {dtype}, which cannot be read")
        return data.view(_DTYPES[dtype]).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def modules(self) -> list[str]:
        """The names that `weight` takes."""
        codes = {naming.codes for naming in _NVFP4_NAMINGS}
        parts = (name.rpartition(".") for name in self)
        return list(
            dict.fromkeys(module for module, _, field in parts if module and field in codes)
        )

    def weight(self, module: str) -> np.ndarray | nvfp4.Tensor:
        """A module's weight: an array, or a tensor if it is in either vendor's NVFP4 layout."""
        fields = self._fields(module)
        for naming in _NVFP4_NAMINGS:
            if naming.global_scale in fields:
                return self._nvfp4_weight(module, naming, fields)
        if scales := sorted(field for field in fields if field.startswith("weight_scale")):
            raise OtherFormatError(
                f"{module} has a {scales[0]} but no NVFP4 global scale (weight_scale_2 or "
                "weight_global_scale), so it is incomplete or quantised in another format"
            )
        if "weight" not in fields:
            raise CheckpointError(f"{module}.weight is missing")
        return self[f"{module}.weight"]

    def _fields(self, module: str) -> set[str]:
        """The names of all tensors below a module, those of its submodules too."""
        first, end = (bisect.bisect(self._names, module + mark) for mark in "./")
        return {name[len(module) + 1 :] for name in self._names[first:end]}

    def _nvfp4_weight(self, module: str, naming: _Naming, fields: set[str]) -> nvfp4.Tensor:
        parts = [naming.codes, "weight_scale", naming.global_scale]
        if missing := set(parts) - fields:
            raise CheckpointError(f"{module}.{min(missing)} is missing")
        if unknown := fields - {*parts, "bias", "k_scale", "v_scale", *_INPUT_SCALES}:
            raise CheckpointError(
                f"{module}.{min(unknown)} would change the layer, and is not applied"
            )
        if location := _online_transform(self.config):
            raise CheckpointError(
                f"config.json transforms the layers' {location} as the model runs, "
                f"which is not applied"
            )
        codes, scales, global_scale = (self[f"{module}.{part}"] for part in parts)
        try:
            tensor = nvfp4.Tensor(codes, scales, global_scale, divides=naming.divides)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{module}: {error}") from error
        if tensor.scales.max(initial=0) == E4M3_NAN:
            raise CheckpointError(f"{module}.weight_scale holds a NaN")
        if not (tensor.global_scale > 0).all():
            raise CheckpointError(f"{module}.{naming.global_scale} is not positive")
        return tensor


def _online_transform(config: dict[str, Any]) -> str | None:
    """Where compressed-tensors would transform activations. Those of weights are in the file."""
    quantization = config.get("quantization_config")
    transforms = quantization.get("transform_config") if isinstance(quantization, dict) else None
    locations = re.findall(r'"location": "(\w+)"', json.dumps(transforms))
    return next((place for place in locations if not place.startswith("weight")), None)


def load(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a .safetensors file, a model's folder, or a model on the Hugging Face hub."""
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return Checkpoint(_read_file(path), {})
    folder = path if path.is_dir() else _download(source)
    config = settings(folder, "config.json")["config.json"]
    if (folder / _INDEX).exists():
        return Checkpoint(_read_shards(folder), config)
    if (folder / _SINGLE).exists():
        return Checkpoint(_read_file(folder / _SINGLE), config)
    return Checkpoint(_read_unlisted(folder), config)


def folder_with(source: str | os.PathLike[str], *files: str) -> Path:
    """A model's folder. From the hub, only those of these files that it has are fetched."""
    if (path := Path(os.path.expanduser(source))).exists():
        return path
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise CheckpointError(f"{source} does not exist")
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # the hub raises its HTTP library's errors too
        raise CheckpointError(
            f"{source} is no file or folder here, and the hub did not provide it: {error}"
        ) from error


def settings(source: str | os.PathLike[str], *files: str) -> dict[str, dict[str, Any]]:
    """The contents of these JSON files of a model; empty for one that it lacks."""
    folder = folder_with(source, *files)
    return {file: _read_json(folder / file) if (folder / file).exists() else {} for file in files}


def _download(source: str | os.PathLike[str]) -> Path:
    folder = folder_with(source, "config.json", _INDEX, _SINGLE)
    if (folder / _INDEX).exists():
        return folder_with(source, *set(_read_index(folder).values()))
    return folder if (folder / _SINGLE).exists() else folder_with(source, "*.safetensors")


def _read_index(folder: Path) -> dict[str, str]:
    shard_of = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise CheckpointError(f"{folder / _INDEX} has no weight_map")
    for name, shard in shard_of.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CheckpointError(f"{folder / _INDEX} puts {name} in {shard!r}, outside its folder")
    return shard_of


def _read_shards(folder: Path) -> dict[str, _Stored]:
    shard_of = _read_index(folder)
    shards: dict[str, dict[str, _Stored]] = {}
    for name, shard in shard_of.items():
        if shard not in shards:
            shards[shard] = _read_file(folder / shard)
        if name not in shards[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {_INDEX} puts there")
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _read_unlisted(folder: Path) -> dict[str, _Stored]:
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() == ".safetensors")
    if not files:
        raise CheckpointError(f"{folder} holds no .safetensors file")
    tensors: dict[str, _Stored] = {}
    for file in files:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", file.name):
            _require_siblings(folder, numbered)
        for name, stored in _read_file(file).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].file} and {file}")
            tensors[name] = stored
    return tensors


def _require_siblings(folder: Path, shard: re.Match[str]) -> None:
    """Without an index, only a name such as model-00001-of-00003 shows that a shard is missing."""
    start, number, end, count = shard.groups()
    for other in range(1, int(count)):
        if not (file := folder / f"{start}{other:0{len(number)}}{end}").exists():
            raise CheckpointError(f"{file} is missing")
    first, last = (folder / f"{start}{other:0{len(number)}}{end}" for other in (0, int(count)))
    if not (first.exists() or last.exists()):
        raise CheckpointError(f"{last} is missing")


def _read_file(file: Path) -> dict[str, _Stored]:
    import safetensors

    try:
        # The library checks the header against the file, but cannot return every dtype.
        with safetensors.safe_open(file, "numpy"):
            contents = np.asarray(np.memmap(file, np.uint8, "r"))
    except FileNotFoundError as error:
        raise CheckpointError(f"{file} is missing") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{file} is not a whole safetensors file: {error}") from error
    header_end = _LENGTH_BYTES + int(contents[:_LENGTH_BYTES].view("<u8")[0])
    header = json.loads(contents[_LENGTH_BYTES:header_end].tobytes())
    header.pop("__metadata__", None)
    data = contents[header_end:]
    return {
        name: _Stored(file, entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def _read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it is larger than {_MOST_JSON_BYTES >> 20} MiB")
        value = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} holds no JSON object")
    return value
