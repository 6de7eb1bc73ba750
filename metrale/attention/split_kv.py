"""What the decode and the prefill kernel share: their splits, and the kernel that merges them."""

from collections.abc import Mapping
from typing import NamedTuple

from ..kv.view import Target
from ..runtime import Kernel, Launch
from ..runtime.structs import I32, U32, Pointer, Struct
from .inputs import PackedBatch, PackedMask
from .output import Output
from .partials import Partials, merge_launch


class SplitPlan(Struct):
    wave_splits: I32
    wave_steps: I32
    waves: I32


class L2Prefetch(Struct):
    start: Pointer
    bytes: U32


class MergeSplitsParams(Struct):
    batch: PackedBatch
    mask: PackedMask
    plan: SplitPlan
    heads: I32
    exact_splits: I32
    partials: Partials
    output: Output
    upcoming: L2Prefetch


MERGE_SPLITS = Kernel("attention/merge_splits.cu", "attention::merge_splits", MergeSplitsParams)
MERGE_REGISTERS = 64


class Launches(NamedTuple):
    attention: Launch
    merge: Launch[MergeSplitsParams] | None
    """None if the first writes the output itself."""
    plan: SplitPlan
    exact_splits: int
    max_splits: int
    """Of a query, with the exact ones."""


def merge_splits(
    target: Target, splits: Mapping, rows: int, lanes: int, carveout: int = 100
) -> Launch[MergeSplitsParams]:
    """For so many queries of each KV head, after a kernel with these Traits::Splits."""
    form, gpu, queries = target.layout.format, target.gpu, target.heads * rows
    variant = MERGE_SPLITS.variant(
        gpu, Splits=splits, WIDTH=form.width, LANES=lanes, CARVEOUT=carveout
    )
    return merge_launch(variant, target.device, gpu, queries, form.head_dim, lanes, carveout)
