"""The launch of attention for few queries, kernels/attention/decode."""

from ..kv.view import Descriptors, Store, Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import Plan, Workload, stage_bytes
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import Struct
from .inputs import Inputs
from .partials import Partials, partial_tiles

_REGISTERS, _MOST_REGISTERS = 112, 128  # the first leaves an SM room for a block of the merge
_EARLY_BYTES = 72 << 10  # that an SM prefetches; more would delay the kernel before, and be evicted


class DecodeParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    partials: Partials


DECODE = Kernel("attention/decode/kernel.cu", "attention::decode::decode_attention", DecodeParams)


def _producers(plan: Plan) -> int:
    return min(plan.stages, 2)


def _warps(target: Target, plan: Plan) -> int:
    """Three roles have four each, and the scheduler one. The groups' biases take another."""
    return 13 + target.geometry.format.has_ring + _producers(plan)


def variant(target: Target, plan: Plan, gqa_ratio: int, has_cap: bool) -> Variant[DecodeParams]:
    form = target.geometry.format
    tile_bytes = int(TILE_TOKENS * form.token_bytes())
    return target.variant(
        DECODE,
        target.box_tokens(),
        CHAINS=chains_of(target.geometry.kv_heads),
        GQA_RATIO=gqa_ratio,
        HAS_CAP=has_cap,
        ROWS=plan.rows,
        IS_SPLIT_KV=plan.splits > 0,
        PRODUCERS=_producers(plan),
        BUFFERS=plan.buffers,
        STAGES=plan.stages,
        STAGE_BYTES=stage_bytes(form),
        EARLY_STAGES=max(_EARLY_BYTES * form.tile_stages // (_producers(plan) * tile_bytes), 1),
        PARTIAL_TILES=partial_tiles(form, plan.rows),
        REGISTERS=_REGISTERS if plan.rows * form.width <= 2048 else _MOST_REGISTERS,
        SHARED_BYTES=plan.shared_bytes(form),
    )


class Decode:
    def __init__(self, target: Target, plan: Plan, work: Workload, has_cap: bool) -> None:
        self.resident_rows = target.gpu.sms * plan.rows
        self._box_tokens = target.box_tokens() if target.gpu.is_hopper else 0
        # The merge's blocks would crowd onto a few SMs that had none of these.
        blocks = plan.splits * work.requests * target.geometry.kv_heads
        self._attention = Launch(
            variant(target, plan, work.gqa_ratio, has_cap),
            target.device,
            blocks if 0 < blocks <= target.gpu.sms * 3 // 4 else target.gpu.sms,
            32 * _warps(target, plan),
            shared_bytes=plan.shared_bytes(target.geometry.format),
            pdl=True,
        )

    def __call__(self, store: Store, inputs: Inputs, partials: Partials, *_: object) -> None:
        self._attention(DecodeParams(store.descriptors(self._box_tokens), inputs, partials))
