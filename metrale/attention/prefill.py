"""The launch of attention for many queries, kernels/attention/prefill."""

import numpy as np

from .. import runtime
from ..common.arrays import Array
from ..kv.view import Descriptors, Store, Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import (
    PREFILL_ROWS,
    PromptPlan,
    Workload,
    expander_bytes,
    slot_bytes,
)
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import I32, U32, Pointer, Struct, zeroed
from .inputs import Inputs
from .output import Output
from .partials import Partials, partial_tiles

_THREADS, _EXPAND_THREADS, _PRODUCER_TOKENS = 384, 128, TILE_TOKENS // 4


class ExpandedTiles(Struct):
    slots: Pointer
    tokens_per_query: U32


class ExpandParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    expanded: ExpandedTiles
    gqa_ratio: I32


class PrefillParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    output: Output
    partials: Partials
    expanded: ExpandedTiles
    resident: U32


PREFILL = Kernel(
    "attention/prefill/kernel.cu", "attention::prefill::prefill_attention", PrefillParams
)
EXPAND = Kernel("attention/prefill/expand.cu", "attention::prefill::expand_tiles", ExpandParams)
_NOTHING_EXPANDED = zeroed(ExpandedTiles)


def _expand_bytes(target: Target) -> int:
    form = target.geometry.format
    return slot_bytes(form) + expander_bytes(form, 1) + 1024


def expand_variant(target: Target) -> Variant[ExpandParams]:
    box_tokens = target.box_tokens(_PRODUCER_TOKENS)
    return target.variant(
        EXPAND,
        box_tokens,
        SLOT_BYTES=slot_bytes(target.geometry.format),
        SHARED_BYTES=_expand_bytes(target),
    )


def variant(
    target: Target, plan: PromptPlan, gqa_ratio: int, has_cap: bool, output: np.dtype
) -> Variant[PrefillParams]:
    form = target.geometry.format
    return target.variant(
        PREFILL,
        target.box_tokens(_PRODUCER_TOKENS),
        CHAINS=chains_of(target.geometry.kv_heads),
        GQA_RATIO=gqa_ratio,
        HAS_CAP=has_cap,
        SLOTS=plan.slots,
        SPLITS=plan.split_rows > 0,
        UNIT_ROWS=plan.split_rows,
        PARTIAL_TILES=partial_tiles(form, plan.split_rows // 4),
        Output=output,
        HEAD_DIM=form.head_dim,
        SHARED_BYTES=plan.shared_bytes(form),
    )


class Expansion:
    """Expands compressed tiles once, into a workspace."""

    def __init__(self, target: Target, plan: PromptPlan, work: Workload) -> None:
        (form, _, _, kv_heads, _), self._device = target.geometry, target.device
        tiles = work.tokens * plan.expanded_tokens // TILE_TOKENS
        self._shape = tiles, kv_heads, 2, slot_bytes(form)
        self._tokens_per_query, self._ratio = plan.expanded_tokens, work.gqa_ratio
        self._expand = Launch(
            expand_variant(target),
            target.device,
            (2 * tiles, kv_heads),
            _EXPAND_THREADS,
            shared_bytes=_expand_bytes(target),
            pdl=True,
        )

    def workspace(self) -> Array:
        return runtime.empty(self._shape, np.dtype("u1"), self._device, workspace="expanded tiles")

    def __call__(self, descriptors: Descriptors, inputs: Inputs, workspace: Array) -> ExpandedTiles:
        expanded = ExpandedTiles(workspace.data.ptr, self._tokens_per_query)
        self._expand(ExpandParams(descriptors, inputs, expanded, self._ratio))
        return expanded


class Prefill:
    def __init__(
        self, target: Target, plan: PromptPlan, work: Workload, has_cap: bool, output: np.dtype
    ) -> None:
        (form, _, _, kv_heads, _), self._sms = target.geometry, target.gpu.sms
        items = ceil_div(work.tokens * work.gqa_ratio, PREFILL_ROWS) * kv_heads
        # Persistent blocks save 4 to 6% on one request. On four they lose 18% on an H100,
        # since the GPU balances requests of any lengths better.
        blocks = min(items, self._sms) if work.requests == 1 else items
        self.resident_rows = self._sms * plan.split_rows
        self._box_tokens = target.box_tokens(_PRODUCER_TOKENS)
        self._attention = Launch(
            variant(target, plan, work.gqa_ratio, has_cap, output),
            target.device,
            max(blocks, self._sms) if plan.split_rows else blocks,
            _THREADS,
            shared_bytes=plan.shared_bytes(form),
            pdl=True,
        )
        self.expansion = Expansion(target, plan, work) if plan.expanded_tokens else None

    def __call__(
        self, store: Store, inputs: Inputs, partials: Partials, output: Output, workspace: Array
    ) -> None:
        descriptors, expanded = store.descriptors(self._box_tokens), _NOTHING_EXPANDED
        if self.expansion:
            expanded = self.expansion(descriptors, inputs, workspace)
        self._attention(PrefillParams(descriptors, inputs, output, partials, expanded, self._sms))
