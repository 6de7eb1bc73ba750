"""What is broken or suspect in a checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .. import nvfp4
from ..reference.floats import E4M3_LARGEST, E4M3_LEAST_NORMAL, E4M3_VALUES
from .checkpoint import Checkpoint, OtherFormatError
from .files import CheckpointError
from .layers import largest_magnitude
from .layouts import COMPRESSED_TENSORS, CONFIG, SCALES, Layout

_SIGNED_FLOATS = ("BF16", "F16", "F32", "F64", "F8_E4M3", "F8_E5M2")
_MAGNITUDES = 0x7777777777777777  # of a block's 16 codes
_TWO_OR_MORE = 0x4444444444444444
_LEAST_PILE_BLOCKS, _LEAST_PILE_SHARE = 16, 0.01
_LARGEST_LIKELY_WEIGHT = 1e4  # an inverted global scale gives 2688^2 / amax


@dataclass(frozen=True)
class Finding:
    problem: str
    """One word, by which a program can tell findings apart."""
    message: str
    """Names the tensor or file."""


def in_values(checkpoint: Checkpoint, name: str) -> Iterator[Finding]:
    if checkpoint.dtype_of(name) in _SIGNED_FLOATS:
        largest = largest_magnitude(checkpoint[name])
        if not math.isfinite(largest):
            yield Finding("not-finite", f"{name} holds {largest}")


def in_layer(checkpoint: Checkpoint, module: str) -> Iterator[Finding]:
    try:
        weight = checkpoint.weight(module)
    except OtherFormatError as error:
        scales = f"{module}.{SCALES}"
        if scales in checkpoint and checkpoint.dtype_of(scales) == "F8_E4M3":  # as only NVFP4's are
            yield Finding("unusable", str(error))
    except CheckpointError as error:
        yield Finding("unusable", str(error))
    else:
        if isinstance(weight, nvfp4.Tensor) and weight.scales.size:
            yield from _in_scales(module, weight)


def _in_scales(module: str, weight: nvfp4.Tensor) -> Iterator[Finding]:
    counts = np.bincount(weight.scales.ravel(), minlength=E4M3_LARGEST + 1)
    blocks = weight.scales.size

    def some(count: int, what: str) -> str:
        return f"{module}: {count:,} of {blocks:,} blocks have {what}"

    if counts[0]:  # neither vendor writes it, not even for a block of zeros
        yield Finding("zero", some(counts[0], "the scale 0, and so decode to zeros"))
    codes = np.ascontiguousarray(weight.codes).view(np.uint64)
    is_used = (codes & _MAGNITUDES) != 0  # a block of zeros may have any scale
    if not is_used.any():
        yield Finding("zero", f"{module}: every code is zero")
    is_starved = (weight.scales <= E4M3_LEAST_NORMAL) & ((codes & _TWO_OR_MORE) == 0)
    if (weight.global_scale != 1).any():  # without one, subnormal scales are usual
        is_starved |= weight.scales < E4M3_LEAST_NORMAL
    if (starved := int((is_starved & is_used).sum())) > is_used.sum() / 2:
        yield Finding("underflow", some(starved, "a scale near E4M3's least, and so few bits"))
    # The block that holds the amax has 448 by design. Only clipping piles blocks up there.
    *below, top = counts[-3:]
    if top > max(sum(below), _LEAST_PILE_BLOCKS, _LEAST_PILE_SHARE * blocks):
        yield Finding("saturated", some(top, "the largest scale, 448; they were probably clipped"))

    global_scale = weight.global_scale.astype(float)
    unit = (1 / global_scale if weight.divides else global_scale).max()
    if (largest := 6 * unit * E4M3_VALUES[weight.scales.max()]) > _LARGEST_LIKELY_WEIGHT:
        message = f"{module}: weights reach {largest:.3g}; the global scale may be inverted"
        yield Finding("inverted", message)


def in_fused(
    checkpoint: Checkpoint, group: list[str], layouts: dict[str, Layout]
) -> Iterator[Finding]:
    """metrale keeps a global scale for each part, but servers that fuse them keep one."""
    quantized = {module: layouts[module] for module in group if module in layouts}
    if quantized and len(quantized) < len(group):
        others = ", ".join(module for module in group if module not in quantized)
        yield Finding("fused", f"{', '.join(quantized)}: fused with {others}, which is not NVFP4")
    for names in (
        [f"{module}.{layout.global_scale}" for module, layout in quantized.items()],
        [f"{module}.{layout.input_scale}" for module, layout in quantized.items()],
    ):
        scales = {name: _number(checkpoint, name) for name in names}
        if len(set(scales.values())) > 1:
            listed = ", ".join(f"{name} is {value}" for name, value in scales.items())
            yield Finding("fused", f"parts that are fused differ: {listed}")


def in_input_scale(checkpoint: Checkpoint, name: str) -> Iterator[Finding]:
    if name in checkpoint and (checkpoint[name] <= 0).any():
        yield Finding("zero", f"{name} is not positive; the layer was never calibrated")


def in_config(checkpoint: Checkpoint, layouts: list[str]) -> Iterator[Finding]:
    method = checkpoint.quantization.get("quant_method")  # some servers spell it modelopt_fp4
    if len(layouts) > 1:
        yield Finding("config", f"the layers are in two layouts: {' and '.join(layouts)}")
    elif layouts and method and not str(method).replace("_", "-").startswith(layouts[0]):
        yield Finding("config", f"{CONFIG} says {method}, but the layout is {layouts[0]}")
    elif layouts == [COMPRESSED_TENSORS.name] and checkpoint.config and not method:
        # ModelOpt may keep its description in a file of its own.
        yield Finding("config", f"{CONFIG} has no quantization_config, which loaders need")


def _number(checkpoint: Checkpoint, name: str) -> str:
    if name not in checkpoint:
        return "missing"
    return str(checkpoint[name].flat[0]) if checkpoint[name].size == 1 else "not one number"
