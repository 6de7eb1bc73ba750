"""The launch of attention for few queries, kernels/attention/decode."""

from ..kv.view import Descriptors, Store, Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import Plan, stage_bytes
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import Struct
from .inputs import Inputs
from .partials import MERGE_REGISTERS, Partials, partial_tiles

_SCHEDULER_REGISTERS = 512
_EARLY_BYTES = 72 << 10  # that an SM prefetches; more would delay the kernel before, and be evicted


class DecodeParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    partials: Partials


DECODE = Kernel("attention/decode/kernel.cu", "attention::decode::decode_attention", DecodeParams)


def _warps(target: Target, plan: Plan) -> int:
    """A team has four, a producer and, for quantisation groups, one that finds their biases."""
    return plan.teams * (5 + target.geometry.format.has_ring)


def variant(target: Target, plan: Plan, gqa_ratio: int, has_cap: bool) -> Variant[DecodeParams]:
    form = target.geometry.format
    tile_bytes = int(TILE_TOKENS * form.token_bytes())
    # A block leaves each of the SM's four schedulers registers for a warp of the merge.
    registers = (_SCHEDULER_REGISTERS - MERGE_REGISTERS) // ceil_div(_warps(target, plan), 4)
    return target.variant(
        DECODE,
        target.box_tokens(),
        CHAINS=chains_of(target.geometry.kv_heads),
        GQA_RATIO=gqa_ratio,
        HAS_CAP=has_cap,
        ROWS=plan.rows,
        TEAMS=plan.teams,
        STAGES=plan.stages,
        STAGE_BYTES=stage_bytes(form),
        EARLY_STAGES=max(_EARLY_BYTES * form.tile_stages // (plan.teams * tile_bytes), 1),
        PARTIAL_TILES=partial_tiles(form, plan.rows),
        REGISTERS=min(registers // 8 * 8, 255),
        SHARED_BYTES=plan.shared_bytes(form),
    )


class Decode:
    def __init__(self, target: Target, plan: Plan, gqa_ratio: int, has_cap: bool) -> None:
        self.team_rows = target.gpu.sms * plan.teams * plan.rows
        self._box_tokens = target.box_tokens() if target.gpu.is_hopper else 0
        self._attention = Launch(
            variant(target, plan, gqa_ratio, has_cap),
            target.device,
            target.gpu.sms,
            32 * _warps(target, plan),
            shared_bytes=plan.shared_bytes(target.geometry.format),
            pdl=True,
        )

    def __call__(self, store: Store, inputs: Inputs, partials: Partials, _: object) -> None:
        self._attention(DecodeParams(store.descriptors(self._box_tokens), inputs, partials))
