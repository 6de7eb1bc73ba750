"""The launch of attention for many queries, kernels/attention/prefill."""

import numpy as np

from ..kv.view import Descriptors, Store, Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import PREFILL_ROWS, PromptPlan, Workload
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import U32, Struct
from .inputs import Inputs
from .output import Output
from .partials import Partials, partial_tiles

_THREADS, _PRODUCER_TOKENS = 384, TILE_TOKENS // 4


class PrefillParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    output: Output
    partials: Partials
    teams: U32


PREFILL = Kernel(
    "attention/prefill/kernel.cu", "attention::prefill::prefill_attention", PrefillParams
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


class Prefill:
    def __init__(
        self, target: Target, plan: PromptPlan, work: Workload, has_cap: bool, output: np.dtype
    ) -> None:
        (form, _, _, kv_heads, _), self._teams = target.geometry, target.gpu.sms
        items = ceil_div(work.tokens * work.gqa_ratio, PREFILL_ROWS) * kv_heads
        # Persistent blocks save 4 to 6% on one request. On four they lose 18% on an H100,
        # since the GPU balances requests of any lengths better.
        blocks = min(items, self._teams) if work.requests == 1 else items
        self.team_rows = self._teams * plan.split_rows
        self._box_tokens = target.box_tokens(_PRODUCER_TOKENS)
        self._attention = Launch(
            variant(target, plan, work.gqa_ratio, has_cap, output),
            target.device,
            max(blocks, self._teams) if plan.split_rows else blocks,
            _THREADS,
            shared_bytes=plan.shared_bytes(form),
            pdl=True,
        )

    def __call__(self, store: Store, inputs: Inputs, partials: Partials, output: Output) -> None:
        descriptors = store.descriptors(self._box_tokens)
        self._attention(PrefillParams(descriptors, inputs, output, partials, self._teams))
