"""The launch of attention for few queries, kernels/attention/decode."""

from ..kv.view import Descriptors, Store, Target
from ..reference.attention.order import TILE_TOKENS, chains_of
from ..reference.attention.plans import Plan, Workload, stage_bytes
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import Struct
from .inputs import Inputs
from .partials import Partials, partial_tiles

# A scheduler has 512 for each lane of its four warps. Those leave room for a warp of the merge,
# or even for a small-M GEMM's.
_REGISTERS, _SMALL_REGISTERS = 112, 72
_EARLY_BYTES = 72 << 10  # that an SM prefetches; more would delay the kernel before, and be evicted


class DecodeParams(Struct):
    descriptors: Descriptors
    inputs: Inputs
    partials: Partials


DECODE = Kernel("attention/decode/kernel.cu", "attention::decode::decode_attention", DecodeParams)


def _producers(plan: Plan) -> int:
    return min(plan.stages, 2)


def _warps(target: Target, plan: Plan) -> int:
    """Three roles have four each. Quantisation groups need one more, which finds their biases."""
    return 12 + target.geometry.format.has_ring + _producers(plan)


def variant(target: Target, plan: Plan, gqa_ratio: int, has_cap: bool) -> Variant[DecodeParams]:
    form = target.geometry.format
    tile_bytes = int(TILE_TOKENS * form.token_bytes())
    is_small = plan.splits and plan.buffers == 1 and plan.rows * form.width <= 512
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
        REGISTERS=_SMALL_REGISTERS if is_small else _REGISTERS,
        SHARED_BYTES=plan.shared_bytes(form),
    )


class Decode:
    def __init__(self, target: Target, plan: Plan, work: Workload, has_cap: bool) -> None:
        self.resident_rows = target.gpu.sms * plan.rows
        self._box_tokens = target.box_tokens() if target.gpu.is_hopper else 0
        self._attention = Launch(
            variant(target, plan, work.gqa_ratio, has_cap),
            target.device,
            plan.splits * work.requests * target.geometry.kv_heads or target.gpu.sms,
            32 * _warps(target, plan),
            shared_bytes=plan.shared_bytes(target.geometry.format),
            pdl=True,
        )

    def __call__(self, store: Store, inputs: Inputs, partials: Partials, _: object) -> None:
        self._attention(DecodeParams(store.descriptors(self._box_tokens), inputs, partials))
