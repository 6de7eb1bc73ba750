"""How attention is shared out, which fixes the order of its sums.

A work item is one split of one KV head's tokens for a tile of queries. In the decode kernel a
worker of several warps does it, and in the prefill kernel a block. The splits of a request follow
from its own length, never from the capacity or the other requests'.
"""

from functools import lru_cache
from typing import NamedTuple

from ..gpu import H100, Gpu, ceil_div
from ..kv.formats import RING_TOKENS, SLICE, Format, Geometry
from .softmax import merge_lanes

RING_STEPS = RING_TOKENS // SLICE
PREFILL_ROWS = 128
"""The queries in a work item of the prefill kernel."""

_MOST_WAVES, _WAVES_BYTES = 16, 32 << 20  # each wave needs workspace
_FULL_ENOUGH = 0.9


class Plan(NamedTuple):
    """The decode kernel's."""

    rows: int
    """The queries in a tile."""
    warps: int
    """In a block, which has an SM to itself."""
    kv_warps: int
    """In a worker."""
    wave_splits: int
    """The splits of a KV head that fill the GPU once."""
    waves: int
    """The most that a request can take. Further waves balance a ragged batch."""
    split_steps: int
    """Of a split, unless the waves have run out."""
    exact_splits: int
    """Of the exact prefix and the ring, each for one warp."""
    has_spare_warp: bool
    """Whether each block has a further warp for those, or the workers take them first."""
    merge_lanes: int
    """That share a query's partials at the end."""

    def waves_for(self, steps: int) -> int:
        return max(min(ceil_div(steps, self.wave_splits * self.split_steps), self.waves), 1)

    def splits(self, steps: int) -> int:
        """They take the steps in turn."""
        return self.waves_for(steps) * self.wave_splits


class PromptPlan(NamedTuple):
    """The prefill kernel's."""

    tile_tokens: int
    splits: int
    """They take the tiles in turn. A request has no more of them than tiles."""
    merge_lanes: int


def shared_bytes(form: Format, rows: int, warps: int, kv_warps: int) -> int:
    """No less than the size of the decode kernel's Shared."""
    needed = 4 * form.width + warps * rows * 4 * (form.width + 7) + 256
    return needed + form.reader_bytes(rows, kv_warps, warps // kv_warps)


def _block(form: Format, rows_needed: int, gpu: Gpu) -> tuple[int, int]:
    """The rows of a tile and the warps of a block, as registers and shared memory allow."""
    most_rows = 4 if rows_needed <= 4 else 8 if rows_needed <= 8 or form.width > 128 else 16
    is_light = most_rows <= 8 and form.width <= form.light_width
    return next(
        (rows, warps)
        for warps in ((12, 8, 4) if is_light else (8, 4))
        for rows in (16, 8, 4)
        if rows <= most_rows and shared_bytes(form, rows, warps, 1) <= gpu.shared_bytes(1)
    )


def _kv_warps(items: int, warps: int, sms: int) -> int:
    """The most that keep the GPU busy, since large workers leave the fewest partials."""

    def fullness(kv_warps: int) -> float:
        workers = sms * warps // kv_warps
        return min(workers // items * items / workers, _FULL_ENOUGH)

    return (
        max((n for n in (12, 8, 6, 4, 2, 1) if warps % n == 0), key=fullness) if fullness(1) else 1
    )


@lru_cache(maxsize=4096)
def plan(layout: Geometry, tokens: int, gqa_ratio: int, *, gpu: Gpu = H100) -> Plan | PromptPlan:
    """For `tokens` queries a request, with `gqa_ratio` query heads to a KV head."""
    is_prefill = gpu.is_hopper and tokens * gqa_ratio >= layout.format.least_prefill_rows
    return (_prefill_plan if is_prefill else _decode_plan)(layout, tokens, gqa_ratio, gpu)


def _prefill_plan(layout: Geometry, tokens: int, gqa_ratio: int, gpu: Gpu) -> PromptPlan:
    heads, form = layout.batch * layout.kv_heads, layout.format
    return PromptPlan(
        tile_tokens=128 if form.width <= 128 else 64,  # as registers allow
        splits=max(gpu.sms // (heads * ceil_div(tokens * gqa_ratio, PREFILL_ROWS)), 1),
        merge_lanes=merge_lanes(heads * tokens * gqa_ratio * form.width, gpu),
    )


def _decode_plan(layout: Geometry, tokens: int, gqa_ratio: int, gpu: Gpu) -> Plan:
    form = layout.format
    rows, warps = _block(form, tokens * gqa_ratio, gpu)
    heads, tiles = layout.batch * layout.kv_heads, ceil_div(tokens * gqa_ratio, rows)
    items = heads * tiles
    kv_warps = _kv_warps(items, warps, gpu.sms)
    has_spare_warp = form.has_ring and kv_warps == warps and RING_STEPS * items <= gpu.sms
    if has_spare_warp:
        warps = kv_warps = warps - 1
    exact_warps = gpu.sms * (1 if has_spare_warp else warps)
    exact_splits = next((n for n in (RING_STEPS + 1, RING_STEPS, 2) if n * items <= exact_warps), 1)
    queries, wave_splits = heads * tokens * gqa_ratio, max(gpu.sms * warps // kv_warps // items, 1)
    affordable = max(_WAVES_BYTES // (4 * queries * form.width * wave_splits), 1)
    return Plan(
        rows,
        warps,
        kv_warps,
        wave_splits,
        waves=min(layout.batch, _MOST_WAVES, affordable),
        split_steps=kv_warps * form.warp_steps,
        exact_splits=exact_splits if form.has_ring else 0,
        has_spare_warp=has_spare_warp,
        merge_lanes=merge_lanes(queries * form.width, gpu),
    )
