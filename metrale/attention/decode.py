"""The launch of attention for few queries, kernels/attention/decode."""

from functools import lru_cache

from ..kv.view import Target
from ..reference.attention.plans import Plan, shared_bytes
from ..reference.gpu import ceil_div
from ..runtime import Kernel, Launch, Variant
from ..runtime.structs import Struct
from .inputs import Inputs
from .partials import Partials
from .split_kv import MERGE_REGISTERS, Launches, SplitPlan, merge_splits

_SCHEDULER_REGISTERS = 512
_STREAMING_CARVEOUT = 57
_STREAMED_BYTES = 16 << 20  # a smaller cache gains more from sharing SMs with the GEMMs


class DecodeParams(Struct):
    inputs: Inputs
    plan: SplitPlan
    partials: Partials


DECODE = Kernel("attention/decode/kernel.cu", "attention::decode::decode_attention", DecodeParams)


def _carveout(target: Target) -> int:
    """Loads in flight are held in L1, so a large 16-bit cache sets aside only what it needs."""
    form = target.layout.format
    size = 4 * form.width * target.heads * target.layout.capacity
    return _STREAMING_CARVEOUT if form.is_dense and size >= _STREAMED_BYTES else 100


def _split_traits(target: Target, plan: Plan) -> dict[str, object]:
    """The code that only a long request needs is left out where the capacity rules it out."""
    form = target.layout.format
    return {
        "STEPS_ARE_GROUPS": form.has_ring,
        "STEP_TOKENS": form.step_tokens,
        "HAS_WAVES": plan.waves_for(form.steps_at(target.layout.capacity)) > 1,
    }


def variant(target: Target, plan: Plan, gqa_ratio: int) -> Variant[DecodeParams]:
    form = target.layout.format
    steps = form.steps_at(target.layout.capacity)
    # A block leaves each of the SM's four schedulers registers for a warp of the merge.
    registers = (_SCHEDULER_REGISTERS - MERGE_REGISTERS) // ceil_div(plan.warps, 4)
    return target.variant(
        DECODE,
        Splits=_split_traits(target, plan),
        GQA_RATIO=gqa_ratio,
        ROWS=plan.rows,
        WARPS=plan.warps,
        KV_WARPS=plan.kv_warps,
        SEGMENT_STEPS=plan.split_steps,
        HAS_SEGMENTS=form.has_ring and steps > plan.splits(steps) * plan.split_steps,
        EXACT_SPLITS=plan.exact_splits,
        HAS_SPARE_WARP=plan.has_spare_warp,
        READ_ONCE=plan.rows < 16,
        SHARED_BYTES=shared_bytes(form, plan.rows, plan.warps, plan.kv_warps),
        REGISTERS=min(registers // 8 * 8, 255),
        CARVEOUT=_carveout(target),
    )


@lru_cache(maxsize=4096)
def launches(target: Target, plan: Plan, tokens: int, gqa_ratio: int) -> Launches:
    form, rows, carveout = target.layout.format, tokens * gqa_ratio, _carveout(target)
    items = target.heads * ceil_div(rows, plan.rows) * plan.wave_splits
    attention = Launch(
        variant(target, plan, gqa_ratio),
        target.device,
        max(target.gpu.sms, ceil_div(items * plan.kv_warps, plan.warps)),
        32 * (plan.warps + plan.has_spare_warp),
        shared_bytes=shared_bytes(form, plan.rows, plan.warps, plan.kv_warps),
        pdl=True,
        carveout=carveout,
    )
    steps = form.steps_at(target.layout.capacity)
    return Launches(
        attention,
        merge_splits(target, _split_traits(target, plan), rows, plan.merge_lanes, carveout),
        SplitPlan(plan.wave_splits, plan.wave_splits * plan.split_steps, plan.waves_for(steps)),
        plan.exact_splits,
        max_splits=max(plan.exact_splits + min(plan.splits(steps), steps), 1),
    )
