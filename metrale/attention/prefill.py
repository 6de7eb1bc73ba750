"""The launch of attention for many queries, kernels/attention/prefill."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated

import numpy as np

from .. import runtime
from ..kv import kernels
from ..kv.view import DenseRows, Lengths, Target, View
from ..reference.attention.plans import PREFILL_ROWS, PromptPlan
from ..reference.gpu import ceil_div, even_part, round_up
from ..reference.kv.formats import SIDES
from ..reference.slabs import slabs
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import CType, Struct
from .inputs import Inputs
from .output import Output
from .partials import Partials
from .split_kv import Launches, SplitPlan, merge_splits

WORKSPACE_BYTES = 1 << 30
"""Requests whose dequantised tokens pass this are taken a few at a time."""

_THREADS, _TMA_COLUMNS, _BUFFERS, _BARRIER_BYTES = 384, 64, 4, 1024


class PrefillParams(Struct):
    descriptors: Annotated[tuple[bytes, ...], CType("128s", 64, length=2)]
    dense: DenseRows
    inputs: Inputs
    plan: SplitPlan
    partials: Partials
    output: Output


PREFILL = Kernel(
    "attention/prefill/kernel.cu", "attention::prefill::prefill_attention", PrefillParams
)


def _split_traits(plan: PromptPlan) -> dict[str, object]:
    return {"STEPS_ARE_GROUPS": False, "STEP_TOKENS": plan.tile_tokens, "HAS_WAVES": False}


def _shared_bytes(target: Target, plan: PromptPlan) -> int:
    rows = PREFILL_ROWS + _BUFFERS * plan.tile_tokens
    return 2 * rows * round_up(target.layout.format.width, _TMA_COLUMNS) + _BARRIER_BYTES


def variant(
    target: Target, plan: PromptPlan, gqa_ratio: int, output: np.dtype, negates: bool
) -> Variant[PrefillParams]:
    return target.variant(
        PREFILL,
        Splits=_split_traits(plan),
        GQA_RATIO=gqa_ratio,
        IS_SPLIT=plan.splits > 1,
        NEGATES=negates,
        Output=output,
        HEAD_DIM=target.layout.format.head_dim,
        SHARED_BYTES=_shared_bytes(target, plan),
    )


@lru_cache(maxsize=4096)
def launches(
    target: Target,
    plan: PromptPlan,
    requests: int,
    tokens: int,
    gqa_ratio: int,
    output: np.dtype,
    negates: bool,
) -> Launches:
    """Whose `attention` serves so many requests at a time."""
    rows, splits = tokens * gqa_ratio, SplitPlan(plan.splits, wave_steps=0, waves=1)
    items = requests * target.layout.kv_heads * ceil_div(rows, PREFILL_ROWS) * plan.splits
    attention = Launch(
        variant(target, plan, gqa_ratio, output, negates),
        target.device,
        # Persistent blocks save 4 to 6% on one request. On four they lose 18% on an H100, since
        # the GPU balances requests of any lengths better.
        min(items, target.gpu.sms) if requests == 1 else items,
        _THREADS,
        shared_bytes=_shared_bytes(target, plan),
        pdl=True,
    )
    if plan.splits == 1:
        return Launches(attention, None, splits, exact_splits=0, max_splits=0)
    merge = merge_splits(target, _split_traits(plan), rows, plan.merge_lanes)
    return Launches(attention, merge, splits, exact_splits=0, max_splits=plan.splits)


class DenseSource:
    """A view's keys and values as 16-bit rows: its own, or a workspace to dequantise them into."""

    def __init__(self, view: View, target: Target, plan: PromptPlan, lengths: Lengths) -> None:
        layout, form = view.layout, view.layout.format
        self._view, self._lengths = view, lengths.address
        if form.is_dense and layout.capacity:  # a TMA descriptor needs an address
            self.requests, positions = layout.batch, layout.capacity
            self._sides, self._dequantize = [view.storage[side] for side in SIDES], None
        else:
            # Few sizes, so that the chunks of a long prompt reuse the pool's memory.
            rounded = 1 << (lengths.longest() - 1).bit_length()
            positions = max(min(rounded, layout.capacity), 1)
            values = layout.kv_heads * positions * form.width
            self.requests = even_part(layout.batch, max(WORKSPACE_BYTES // (4 * values), 1))
            self._sides = [
                runtime.empty((self.requests, values), view.dtype, target.device, workspace=side)
                for side in SIDES
            ]
            self._dequantize = kernels.dequantize_launch(
                target, self.requests, positions, view.dtype
            )
        self._sizes, pitch = (positions, form.width), 2 * form.width
        sizes = form.width, positions, self.requests * layout.kv_heads
        tile = _TMA_COLUMNS, plan.tile_tokens, 1
        descriptor_of = runtime.tma_descriptors_of(
            runtime.TmaLayout(2, sizes, (pitch, pitch * positions), tile, swizzled=True)
        )
        self.descriptors = tuple(descriptor_of(side.data.ptr) for side in self._sides)

    def filled(self, *, skips_idle: bool) -> Iterator[DenseRows]:
        """The rows of `requests` requests at a time. Each slab overwrites the one before."""
        keys, values = (side.data.ptr for side in self._sides)
        for slab in slabs(self._view.layout.batch, most=self.requests):
            rows = DenseRows(keys, values, *self._sizes, slab.start, slab.stop)
            if self._dequantize:
                params = self._view.packed, self._lengths, rows, skips_idle
                self._dequantize(kernels.DequantizeParams(*params))
            yield rows
