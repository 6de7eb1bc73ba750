"""Quantises a model into a new checkpoint, a shard at a time."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .. import arrays, nvfp4
from ..arrays import Device
from ..drafts import drafted
from ..nvfp4.quantization import checked_rule
from . import experts
from .checkpoint import Checkpoint, Progress
from .files import CheckpointError
from .folders import folder_with, load, settings
from .layers import fused_groups, in_order, largest_magnitude
from .layouts import CONFIG, LAYOUTS, MODELOPT_CONFIG, Layout
from .selection import STACKED, select
from .writing import copy_companions, folder_with_companions, new_folder, write_json, write_shards

_QUANTIZED_ENDINGS = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight")
_LEAST_INVERTIBLE_AMAX = 2.0**-110  # below it, a global scale's reciprocal would overflow


@dataclass(frozen=True)
class Written:
    """What `quantize` did."""

    folder: Path
    files: list[str]
    quantized: list[str]
    """The modules that are now NVFP4."""
    left: dict[str, str]
    """Why each other tensor of two or more dimensions was copied as it was."""
    quantized_share: float
    """Of all values."""
    source_bytes: int
    nbytes: int
    warnings: list[str]
    """What a user of the result would not expect."""


def quantize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    layout: str = "compressed-tensors",
    recipe: str = "search",
    ignore: Sequence[str] = (),
    shard_bytes: int = 10**9,
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
) -> Written:
    """Write a model, from a folder or the hub, to a new folder with NVFP4 weights (W4A16).

    layout: "compressed-tensors" or "modelopt".
    recipe: as for `nvfp4.quantize`. The layout's own name gives that vendor's bytes.
    ignore: patterns such as "*.down_proj", of modules to leave as they are.
    shard_bytes: the size of a file, which also bounds the memory that is used.
    """
    prefix = "checkpoints.quantize: "
    if layout not in LAYOUTS:
        raise ValueError(f"{prefix}layout is {layout!r}; it must be one of {tuple(LAYOUTS)}")
    checked_rule(prefix, recipe, None, None, None)
    shard_bytes = arrays.integer(f"{prefix}shard_bytes", shard_bytes, 1, 1 << 62)
    site = arrays.parse_device(f"{prefix}device", device)

    source_folder = _unquantized_model(source)  # these two before any weight is downloaded
    folder = new_folder(target, source_folder)
    checkpoint = load(source)
    if found := next((name for name in checkpoint if name.endswith(_QUANTIZED_ENDINGS)), None):
        raise CheckpointError(f"{source} is quantised already: it has {found}")
    modules, left = select(checkpoint, [ignore] if isinstance(ignore, str) else ignore)
    if not modules:
        reasons = "; ".join(dict.fromkeys(left.values())) or "it has no matrix"
        raise CheckpointError(f"{source} has no layer to quantise ({reasons})")

    at_risk = experts.at_risk(modules, LAYOUTS[layout])
    unscaled = [] if recipe in (layout, "single-level") else at_risk
    experts.require_fit(checkpoint, unscaled, recipe)

    companions = folder_with_companions(source)
    tensors = _converted(checkpoint, modules, {*unscaled}, LAYOUTS[layout], recipe, site, progress)
    descriptions = LAYOUTS[layout].describe(checkpoint.config, _ignored(left))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with drafted(folder) as draft:
            draft.mkdir()
            copy_companions(companions, draft)
            write_shards(draft, tensors, shard_bytes)
            for file, contents in descriptions.items():
                write_json(draft / file, contents)
    except OSError as error:
        raise OSError(f"cannot write {target}: {error}") from error

    sizes = {name: math.prod(checkpoint.shape_of(name)) for name in checkpoint}
    total, warnings = sum(sizes.values()), []
    if (stacked := sum(sizes[n] for n, why in left.items() if why == STACKED) / total) > 0.01:
        warnings.append(
            f"{stacked:.0%} of this model is NOT quantised: its experts or convolutions have over "
            "two dimensions, and the layouts hold only matrices."
        )
    if at_risk and recipe == layout:
        warnings.append(
            "transformers 5.27 drops the global scales of experts, and so gives wrong results for "
            "this recipe's bytes, as for the vendor's own. The default recipe avoids that."
        )
    return Written(
        folder=folder,
        files=sorted(os.listdir(folder)),
        quantized=modules,
        left=left,
        quantized_share=sum(sizes[f"{m}.weight"] for m in modules) / total,
        source_bytes=sum(map(checkpoint.nbytes_of, checkpoint)),
        nbytes=sum(file.stat().st_size for file in folder.glob("*.safetensors")),
        warnings=warnings,
    )


def _unquantized_model(source: str | os.PathLike[str]) -> Path:
    folder = folder_with(source, CONFIG, MODELOPT_CONFIG)
    config, modelopt_config = settings(folder, CONFIG, MODELOPT_CONFIG).values()
    if not config:
        raise CheckpointError(f"{source} has no {CONFIG}, so it is no model's folder")
    if config.get("quantization_config") or modelopt_config:
        raise CheckpointError(f"{source} is quantised already; start from the original model")
    return folder


def _ignored(left: dict[str, str]) -> list[str]:
    """A loader takes every other linear layer for NVFP4, also a tied head that no file holds."""
    modules = (name.removesuffix(".weight") for name in left if name.endswith(".weight"))
    return in_order({"lm_head", *modules})


def _converted(
    checkpoint: Checkpoint,
    modules: list[str],
    unscaled: Collection[str],
    layout: Layout,
    recipe: str,
    device: Device,
    progress: Progress,
) -> Iterator[dict[str, np.ndarray]]:
    """The new checkpoint's tensors. The parts of a layer come together."""
    for name in in_order(checkpoint.keys() - {f"{module}.weight" for module in modules}):
        yield {name: checkpoint[name]}
    done = 0
    for group in fused_groups(modules):
        amax = _shared_amax(checkpoint, group, recipe, layout)
        for module in group:
            source = arrays.moved(checkpoint[f"{module}.weight"], device)
            scaling = {"global_scale": 1} if module in unscaled else {"amax": amax}
            weight = nvfp4.quantize(source, recipe=recipe, **scaling)
            yield layout.tensors(module, weight.to("cpu"))
            progress(done := done + 1, len(modules))


def _shared_amax(
    checkpoint: Checkpoint, group: list[str], recipe: str, layout: Layout
) -> float | None:
    largest = {module: largest_magnitude(checkpoint[f"{module}.weight"]) for module in group}
    for module, amax in largest.items():
        if not math.isfinite(amax):
            raise CheckpointError(f"{module}.weight holds {amax}, which NVFP4 cannot")
    if recipe == "single-level":
        return None
    is_inverted = checked_rule("", recipe, None, None, None).divides != layout.divides
    return max(*largest.values(), _LEAST_INVERTIBLE_AMAX if is_inverted else 0)
