"""Finds the tensors that are quantised, but are no part of a whole NVFP4 layer."""

from .checkpoint import Checkpoint
from .layers import FLOAT_DTYPES

_CODES = ("weight", "weight_packed", "qweight", "W_q")


def other_codes(checkpoint: Checkpoint) -> dict[str, str]:
    """Each one's name, by its module. Masks and tables of ids are integers too, but no codes."""
    nvfp4 = {part for m, layout in checkpoint.nvfp4_modules().items() for part in layout.parts(m)}
    found = {}
    for name in checkpoint:
        dtype, (module, _, field) = checkpoint.dtype_of(name), name.rpartition(".")
        if name in nvfp4 or dtype in FLOAT_DTYPES or len(checkpoint.shape_of(name)) < 2:
            continue
        is_narrow = dtype in ("U8", "I8") or dtype.startswith("F")
        if module and field in _CODES:
            found[module] = name
        elif is_narrow and not any(word in field for word in ("scale", "zero", "bias", "mask")):
            found[name.removesuffix("_blocks")] = name  # a bare parameter, such as a stack
    return found
