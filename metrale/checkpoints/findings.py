"""What is broken or suspect in a checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .. import nvfp4
from ..formats.weights import format_of
from ..reference.floats import E4M3_LARGEST, E4M3_LEAST_NORMAL
from .checkpoint import Checkpoint, OtherFormatError
from .files import CheckpointError
from .layers import FLOAT_DTYPES, is_calibration, largest_magnitude
from .layouts import LAYOUTS, SCALES, Layout

_SIGNED_FLOATS = (*FLOAT_DTYPES, "F8_E4M3", "F8_E5M2")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_MAGNITUDES = 0x7777777777777777  # of a block's 16 codes
_TWO_OR_MORE = 0x4444444444444444
_LEAST_SATURATED_BLOCKS, _LEAST_SATURATED_SHARE = 16, 0.01
_LARGEST_LIKELY_WEIGHT = 1e4  # an inverted global scale gives 2688^2 / amax
_LIKELY_INPUT_AMAX = 1e-12, 1e6
_LEAST_SUBNORMAL_SHARE = 0.01


@dataclass(frozen=True)
class Finding:
    problem: str
    """One word, by which a program can tell findings apart."""
    message: str
    """Names the tensor or file."""


def check_values(checkpoint: Checkpoint, name: str) -> Iterator[Finding]:
    if checkpoint.dtype_of(name) in _SIGNED_FLOATS:
        values = checkpoint[name]
        if not math.isfinite(largest := largest_magnitude(values)):
            yield Finding("not-finite", f"{name} holds {largest}")
        elif name.endswith(_CACHE_SCALES) and values.size == 1 and values.flat[0] <= 0:
            yield Finding("zero", f"{name} is not positive; the cache was never calibrated")


def check_module(checkpoint: Checkpoint, module: str, codes: str | None) -> Iterator[Finding]:
    """codes: the module's tensor of codes, if that is not in one of the two layouts."""
    try:
        weight = checkpoint.weight(module, copy=False)
    except CheckpointError as error:
        yield _refused(checkpoint, module, codes, error)
    else:
        if isinstance(weight, nvfp4.Tensor) and weight.scales.size:
            yield from _check_scales(module, weight)


def _refused(
    checkpoint: Checkpoint, module: str, codes: str | None, error: CheckpointError
) -> Finding:
    """Tells a broken layer from one in a format that is not understood."""
    if not codes:
        return Finding("format" if isinstance(error, OtherFormatError) else "unusable", str(error))
    fields, dtype = checkpoint.fields(module), checkpoint.dtype_of(codes)
    has_nvfp4_part = any(layout.global_scale in fields for layout in LAYOUTS.values())
    has_nvfp4_part |= SCALES in fields and checkpoint.dtype_of(fields[SCALES]) == "F8_E4M3"
    if has_nvfp4_part and codes != module:  # a bare stack may be in another orientation
        return Finding("unusable", str(error))
    if all(
        name == codes or name.endswith("bias") or is_calibration(name) for name in fields.values()
    ):
        return Finding("unusable", f"{codes} holds {dtype} codes, but has no scales")
    return Finding("format", f"{codes} holds {dtype} codes in a format that was not checked")


def _check_scales(module: str, weight: nvfp4.Tensor) -> Iterator[Finding]:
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
    has_few_bits = (weight.scales <= E4M3_LEAST_NORMAL) & ((codes & _TWO_OR_MORE) == 0)
    is_subnormal = weight.scales < E4M3_LEAST_NORMAL
    if (weight.global_scale != 1).any():  # without one, they say nothing of the amax
        has_few_bits |= is_subnormal
    subnormal = int((is_subnormal & is_used & (weight.scales > 0)).sum())
    if (coarse := int((has_few_bits & is_used).sum())) > is_used.sum() / 2:
        yield Finding("underflow", some(coarse, "a scale near E4M3's least, and so few bits"))
    elif subnormal > _LEAST_SUBNORMAL_SHARE * is_used.sum():
        yield Finding("subnormal", some(subnormal, "a subnormal scale, which Marlin takes for 0"))
    # The block that holds the amax has 448 by design. Only clipping piles blocks up there.
    *below, top = counts[-3:]
    if top > max(sum(below), _LEAST_SATURATED_BLOCKS, _LEAST_SATURATED_SHARE * blocks):
        yield Finding("saturated", some(top, "the largest scale, 448; they were probably clipped"))

    if (largest := format_of(weight).bound(weight)) > _LARGEST_LIKELY_WEIGHT:
        message = f"{module}: weights reach {largest:.3g}; the global scale may be inverted"
        yield Finding("inverted", message)


def check_fused(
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


def check_input_scale(checkpoint: Checkpoint, module: str, layout: Layout) -> Iterator[Finding]:
    if (name := f"{module}.{layout.input_scale}") not in checkpoint:
        return
    dtype, shape = checkpoint.dtype_of(name), checkpoint.shape_of(name)
    if dtype not in FLOAT_DTYPES or math.prod(shape) != 1:
        yield Finding("input-scale", f"{name} is {dtype} of shape {shape}; it must be one float")
    elif (scale := float(checkpoint[name].flat[0])) <= 0:
        yield Finding("zero", f"{name} is not positive; the layer was never calibrated")
    elif math.isfinite(scale):  # any other is flagged as not finite
        amax = 6 * 448 * (1 / scale if layout.divides else scale)
        if not _LIKELY_INPUT_AMAX[0] < amax < _LIKELY_INPUT_AMAX[1]:
            cause = "it may be inverted, or never have been set"
            yield Finding("input-scale", f"{name} is for inputs of up to {amax:.3g}; {cause}")


def _number(checkpoint: Checkpoint, name: str) -> str:
    if name not in checkpoint:
        return "missing"
    is_number = checkpoint.dtype_of(name) in FLOAT_DTYPES and checkpoint[name].size == 1
    return str(checkpoint[name].flat[0]) if is_number else "not one number"
