"""Quantises a model into a new checkpoint, a shard at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .. import nvfp4
from ..common import arrays
from ..common.arrays import Device
from ..common.atomic_writes import atomic_path
from ..nvfp4.quantization import checked_rule
from ..reference.floats import E4M3_LEAST_NORMAL
from ..reference.nvfp4 import BLOCK
from .checkpoint import Checkpoint, Progress, other_codes
from .files import CheckpointError
from .folders import folder_with, load, settings
from .ignore_list import ignore_list
from .layers import in_order, largest_magnitude
from .layouts import COMPRESSED_TENSORS, CONFIG, LAYOUTS, MODELOPT, MODELOPT_CONFIG, Layout
from .roles import STACKED
from .selection import Selection, select
from .structure import experts_of, is_llama4, text_settings
from .writing import auxiliary_folder, copy_auxiliary, new_folder, write_json, write_shards

_QUANTIZED_ENDINGS = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight")
_REARRANGED_FAMILIES = ("ergo", "gte", "hrm_text", "jina_embeddings_v3", "nomic_bert", "pi0")
_LEAST_INVERTIBLE_AMAX = 2.0**-110  # below it, a global scale's reciprocal would overflow


@dataclass(frozen=True)
class Written:
    """What `quantize` did."""

    folder: Path
    files: list[str]
    layout: str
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
    layout: str | None = None,
    recipe: str = "search",
    ignore: Sequence[str] = (),
    shard_bytes: int = 10**9,
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
) -> Written:
    """Write a model, from a folder or the hub, to a new folder with NVFP4 weights (W4A16).

    layout: "compressed-tensors" or "modelopt". By default the first, unless transformers would
        run it wrongly, as it does quantised experts.
    recipe: as for `nvfp4.quantize`. The layout's own name gives that vendor's bytes.
    ignore: patterns such as "*.down_proj", of modules to leave as they are.
    shard_bytes: the size of a file, which also bounds the memory that is used.
    """
    prefix = "checkpoints.quantize: "
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"{prefix}layout is {layout!r}; it must be one of {tuple(LAYOUTS)}")
    checked_rule(prefix, recipe, None, None, None)
    shard_bytes = arrays.integer(f"{prefix}shard_bytes", shard_bytes, 1, 1 << 62)
    site = arrays.parse_device(f"{prefix}device", device)

    source_folder = _unquantized_model(source)  # these two before any weight is downloaded
    folder = new_folder(target, source_folder)
    checkpoint = load(source)
    scales = (name for name in checkpoint if name.endswith(_QUANTIZED_ENDINGS))
    if found := next(scales, None) or min(other_codes(checkpoint).values(), default=None):
        raise CheckpointError(f"{source} is quantised already: it has {found}")
    selection = select(checkpoint, [ignore] if isinstance(ignore, str) else ignore)
    modules, left = selection.modules, selection.left
    if not modules:
        reasons = "; ".join(dict.fromkeys(left.values())) or "it has no matrix"
        raise CheckpointError(f"{source} has no layer to quantise ({reasons})")
    for module in {*modules} & {*checkpoint.modules()}:
        checkpoint.weight(module, copy=False)  # refuses one beside a scale or an adapter

    has_experts = any(map(experts_of, modules))
    if layout is None:  # transformers refuses ModelOpt's layout, which the servers read as well
        is_at_risk = _is_misread(checkpoint, has_experts) and recipe != COMPRESSED_TENSORS.name
        layout = (MODELOPT if is_at_risk else COMPRESSED_TENSORS).name
    chosen = LAYOUTS[layout]

    auxiliary, warnings = auxiliary_folder(source)
    tensors = _converted(checkpoint, selection, chosen, recipe, site, progress)
    json_files = chosen.describe(checkpoint.config, ignore_list(selection, chosen))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(folder) as draft:
            draft.mkdir()
            copy_auxiliary(auxiliary, draft)
            write_shards(draft, tensors, shard_bytes)
            for file, contents in json_files.items():
                write_json(draft / file, contents)
    except OSError as error:
        raise OSError(f"cannot write {target}: {error}") from error

    sizes = {name: math.prod(part.shape) for name, part in selection.parts.items()}
    total = sum(sizes.values())
    stacked = sum(sizes[name] for name, why in left.items() if why == STACKED) / total
    warnings += _warnings(checkpoint, chosen, stacked, has_experts)
    return Written(
        folder=folder,
        files=sorted(os.listdir(folder)),
        layout=chosen.name,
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
    if text_settings(config).get("quantization_config") or modelopt_config:
        raise CheckpointError(f"{source} is quantised already; start from the original model")
    return folder


def _is_misread(checkpoint: Checkpoint, has_experts: bool) -> bool:
    """Whether transformers would lose global scales in compressed-tensors' layout, with no error.

    It does wherever it joins or splits matrices as it loads them, or renames those that are left.
    """
    return has_experts or checkpoint.config.get("model_type") in _REARRANGED_FAMILIES


def _warnings(
    checkpoint: Checkpoint, layout: Layout, stacked_share: float, has_experts: bool
) -> Iterator[str]:
    if stacked_share > 0.01:
        yield (
            f"{stacked_share:.0%} of this model is NOT quantised: it has convolutions, or stacked "
            "experts that loaders do not read one by one, and the layouts hold only matrices."
        )
    if has_experts and is_llama4(checkpoint.config):
        yield (
            "vLLM's Marlin kernel (0.25 and 0.36) applies Llama 4's routing weights twice, to any "
            "NVFP4 experts, with no error. For vLLM, ignore '*.experts.*'."
        )
    elif layout is COMPRESSED_TENSORS and _is_misread(checkpoint, has_experts):
        yield (
            f"transformers 5.27 runs {'experts' if has_experts else 'this family'} in this layout "
            "wrongly, with no error, as it does the vendor's own. Give this model only to vLLM, "
            "SGLang or metrale."
        )


def _converted(
    checkpoint: Checkpoint,
    selection: Selection,
    layout: Layout,
    recipe: str,
    device: Device,
    progress: Progress,
) -> Iterator[dict[str, np.ndarray]]:
    """The new checkpoint's tensors. The parts of a layer come together."""
    parts, modules = selection.parts, selection.modules
    for name in in_order(parts.keys() - {f"{module}.weight" for module in modules}):
        yield {name: parts[name].view(checkpoint)}
    done = 0
    for group in selection.groups:
        sources = {module: parts[f"{module}.weight"].view(checkpoint) for module in group}
        amax = _shared_amax(sources, recipe, layout)
        for module, source in sources.items():
            weight = nvfp4.quantize(arrays.moved(source, device), recipe=recipe, amax=amax)
            weight = weight.to("cpu")
            if recipe == "search":  # the other recipes promise another library's bytes
                _raise_subnormal_scales(weight, source)
            yield layout.tensors(module, weight)
            progress(done := done + 1, len(modules))


def _shared_amax(sources: dict[str, np.ndarray], recipe: str, layout: Layout) -> float | None:
    largest = {module: largest_magnitude(source) for module, source in sources.items()}
    for module, amax in largest.items():
        if not math.isfinite(amax):
            raise CheckpointError(f"{module}.weight holds {amax}, which NVFP4 cannot")
    if recipe == "single-level":
        return None
    is_inverted = checked_rule("", recipe, None, None, None).divides != layout.divides
    amax = max(largest.values())
    needs_floor = is_inverted or (recipe == "search" and amax > 0)
    return max(amax, _LEAST_INVERTIBLE_AMAX if needs_floor else 0)


def _raise_subnormal_scales(weight: nvfp4.Tensor, source: np.ndarray) -> None:
    """Marlin's kernels take a subnormal scale for 0, so such blocks get the least normal one."""
    codes = weight.codes.reshape(*weight.scales.shape, BLOCK // 2)
    low = weight.scales < E4M3_LEAST_NORMAL
    low[low] = (codes[low] & 0x77).any(axis=-1)  # a block of zeros may have any scale
    if low.any():
        blocks = source.reshape(*low.shape, BLOCK)[low]
        # That recipe has no subnormal scales.
        raised = nvfp4.quantize(blocks, recipe="torchao", global_scale=weight.global_scale)
        codes[low], weight.scales[low] = raised.codes, raised.scales[:, 0]
