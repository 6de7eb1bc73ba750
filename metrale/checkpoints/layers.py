"""What a tensor is for. No code of a model is run, so that is told from names and shapes."""

import re
from collections.abc import Iterable

import numpy as np

from .. import nvfp4
from ..common.arrays import FLOATS
from ..reference.nvfp4 import BLOCK

TOWER_WORDS = ("vision", "visual", "audio", "projector")
OTHER_TOWER = re.compile(rf"(.*({'|'.join(TOWER_WORDS)})|(.*\.)?mtp\.)")
"""Matches the start of what is no part of the language model proper."""
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
"""As safetensors names them."""

_LOOKUP_TABLE = re.compile(r"(embed_tokens|embed_in|embed_positions|embeddings?|wte|wpe|^shared)$")
_CALIBRATION = re.compile(
    r"""(^|\.)_?(
        (q|k|v|p|kv|query|key|value|prob|softmax|fa_[qkv]|input|output)
        (_cache|_output|_bmm|_global|_quantizer)*
        [._]_?(scale(_2|_inv|_input)?|scaling_factor|zero_point|offset|a?max|bias_value)
        | k_proj\.k_bias | v_proj\.v_bias  # the offsets of ModelOpt's affine cache
    )$""",
    re.VERBOSE,
)


def is_lookup_table(module: str) -> bool:
    return bool(_LOOKUP_TABLE.search(module))


def is_calibration(name: str) -> bool:
    """Whether a tensor only says how to quantise activations, attention or the KV cache."""
    return bool(_CALIBRATION.search(name))


def why_unfit(weight: np.ndarray | nvfp4.Tensor) -> str | None:
    """Why this cannot be an NVFP4 linear layer, if it cannot."""
    if len(weight.shape) != 2 or 0 in weight.shape or weight.shape[1] % BLOCK:
        return f"shape {weight.shape} is not (N, a multiple of {BLOCK})"
    if isinstance(weight, np.ndarray) and weight.dtype not in FLOATS:
        return f"dtype {weight.dtype} cannot be quantised"
    return None


def kind_of(name: str) -> str:
    """What the layers have in common: "model.layers.3.mlp.experts.0.w1" gives "mlp.experts.w1"."""
    *parents, last = name.split(".")
    start = next((i + 1 for i, part in enumerate(parents) if part.isdecimal()), 0)
    return ".".join(part for part in (*parents[start:], last) if not part.isdecimal()) or name


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted, with layer 2 before layer 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def largest_magnitude(values: np.ndarray) -> float:
    """Of signed floats; NaN if any is. Their bits are in order, so nothing is converted."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    bits = max(
        int(signed.max(initial=0)), int(unsigned.max(initial=0)) & np.iinfo(signed.dtype).max
    )
    return float(np.array(bits, unsigned.dtype).view(values.dtype))
