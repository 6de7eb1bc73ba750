"""Summarises a checkpoint."""

import math
import os
from dataclasses import dataclass
from typing import Any

from . import findings
from .checkpoint import Checkpoint, Progress, other_codes
from .config_findings import check_settings
from .files import CheckpointError
from .findings import Finding
from .folders import folder_with, json_in, load
from .fusion import known_groups
from .layers import in_order, kind_of
from .layouts import MODELOPT_CONFIG, Layout


@dataclass
class Kind:
    """The tensors of one shape and format whose names differ only in their numbers."""

    name: str
    format: str
    """"NVFP4", or a dtype as the file spells it."""
    shape: tuple[int, ...]
    count: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class Summary:
    model_type: str | None
    layouts: list[str]
    """The vendors in whose layout there are NVFP4 layers."""
    has_input_scales: bool
    """Whether it was calibrated for W4A4."""
    values: int
    nbytes: int
    kinds: list[Kind]
    findings: list[Finding]


def inspect(
    source: str | os.PathLike[str], *, progress: Progress = lambda done, total: None
) -> Summary:
    """What a file, a folder or a model on the hub holds, and what is broken or suspect in it."""
    checkpoint = load(source)
    layouts, modules = checkpoint.nvfp4_modules(), in_order(checkpoint.modules())
    parts = {part for module, layout in layouts.items() for part in layout.parts(module)}
    others = in_order(checkpoint.keys() - parts)
    input_scales = [f"{module}.{layout.input_scale}" for module, layout in layouts.items()]
    vendors = sorted({layout.name for layout in layouts.values()})

    codes = other_codes(checkpoint)

    checks = [  # generators, which read nothing until they are run
        check_settings(checkpoint, layouts, _modelopt_file(source)),
        *(findings.check_module(checkpoint, m, codes.get(m)) for m in in_order({*modules, *codes})),
        *(findings.check_fused(checkpoint, group, layouts) for group in known_groups(modules)),
        *(findings.check_input_scale(checkpoint, *layer) for layer in layouts.items()),
        *(findings.check_values(checkpoint, name) for name in others),
    ]
    found: list[Finding] = []
    for done, check in enumerate(checks, 1):
        found += check
        progress(done, len(checks))

    kinds, family = _kinds(checkpoint, layouts, others), checkpoint.config.get("model_type")
    return Summary(
        model_type=family if isinstance(family, str) else None,
        layouts=vendors,
        has_input_scales=any(name in checkpoint for name in input_scales),
        values=sum(kind.count * math.prod(kind.shape) for kind in kinds),
        nbytes=sum(kind.nbytes for kind in kinds),
        kinds=kinds,
        findings=found,
    )


def _modelopt_file(source: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Empty if the model has none, and None if that is not known."""
    try:
        folder = folder_with(source, MODELOPT_CONFIG)
    except CheckpointError:  # offline, the cache has only what was needed so far
        return None
    return json_in(folder, MODELOPT_CONFIG)


def _kinds(checkpoint: Checkpoint, layouts: dict[str, Layout], others: list[str]) -> list[Kind]:
    kinds: dict[tuple[str, str, tuple[int, ...]], Kind] = {}

    def add(name: str, format_: str, shape: tuple[int, ...], parts: list[str]) -> None:
        key = kind_of(name), format_, shape
        kind = kinds.setdefault(key, Kind(*key))
        kind.count += 1
        kind.nbytes += sum(map(checkpoint.nbytes_of, parts))

    for module in in_order(layouts):
        parts = layouts[module].parts(module)
        *rows, pairs = checkpoint.shape_of(parts[0]) or (1,)
        add(module, "NVFP4", (*rows, 2 * pairs), parts)
    for name in others:
        add(
            name.removesuffix(".weight"),
            checkpoint.dtype_of(name),
            checkpoint.shape_of(name),
            [name],
        )
    return list(kinds.values())
