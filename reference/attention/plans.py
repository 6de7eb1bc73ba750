"""How the attention kernels share out a call. No plan changes a result.

The host knows only a call's sizes. Which kernel serves a request, and which block takes which of
its tiles, is decided on the GPU from the true lengths.
"""

from functools import lru_cache
from typing import NamedTuple

from ..gpu import Gpu, ceil_div, next_power_of_two, round_up
from ..kv.formats import CHUNK_BYTES, Format, Geometry
from .order import TILE_TOKENS, chains_of

PREFILL_ROWS = 128
"""The queries in a work item of the prefill kernel."""
NEVER = (1 << 31) - 1

_BUSY_SHARE = 0.6  # of the SMs, from which a request's whole units beat its split ones
_SHORT_REACH = 4 * TILE_TOKENS  # is not worth a merge
_PREFILL_PARTIALS = 4096  # bound a block's workspace
_MOST_QUERY_TILES = 4  # beyond which the prefill kernel is faster, since each reads the tokens anew
_REUSED_ROWS = 4 * PREFILL_ROWS  # from which expanding a tile once pays for another launch
_MOST_EXPANDED_A_QUERY, _MOST_EXPANDED = 8, 1 << 16  # tokens, which bound that workspace
_SCORE_ROW_BYTES, _WORK_AND_BARRIER_BYTES = 560, 1216  # in the decode kernel's Shared
_BYTES_IN_FLIGHT = 64 << 10  # of an SM
_ALIGNMENT, _MOST_STAGES, _STAGES_IN_USE, _PREFILL_SLOTS = 1024, 8, 2, 6


class Workload(NamedTuple):
    requests: int
    tokens: int
    """The queries of all requests."""
    gqa_ratio: int
    reach: int
    """The most tokens that a query can see."""
    is_even: bool = False
    """Whether each request has the same room for queries, as in a cache."""


class Plan(NamedTuple):
    """The decode kernel's."""

    rows: int
    """The queries in a tile."""
    stages: int
    buffers: int
    """Each holds a tile's scores."""
    splits: int = 0
    """The blocks for each KV head of each request (split-KV), or 0 for stream-K."""

    def shared_bytes(self, form: Format) -> int:
        """No less than the size of the kernel's Shared."""
        staged = 4 * (self.rows + 1) * 2 * form.width if self.rows <= 8 and form.width <= 128 else 0
        queries = (self.rows + ceil_div(self.rows, 8)) * 2 * round_up(form.width, 32)
        scores = self.buffers * self.rows * _SCORE_ROW_BYTES
        rest = form.query_copies * queries + scores + staged + _WORK_AND_BARRIER_BYTES
        return self.stages * stage_bytes(form) + form.table_bytes + round_up(rest, _ALIGNMENT)


class PromptPlan(NamedTuple):
    """The prefill kernel's."""

    slots: int
    """Each holds a tile's keys or its values."""
    split_rows: int = 0
    """The queries in a unit of a request that is split, or 0 if none is."""
    expanded_tokens: int = 0
    """For each query, that a kernel before it expands into a workspace."""

    def shared_bytes(self, form: Format) -> int:
        queries = form.query_copies * PREFILL_ROWS * round_up(2 * form.width, CHUNK_BYTES)
        return queries + self.slots * slot_bytes(form) + expander_bytes(form, 2) + 5 * _ALIGNMENT


class Routing(NamedTuple):
    """A request's queries for one KV head from which the prefill kernel takes it: split among the
    blocks by its tokens too, or in whole units."""

    least_split_rows: int = NEVER
    least_whole_rows: int = NEVER
    short_tiles: int = 0
    """With no more than these it is not split, whatever its rows."""


class Plans(NamedTuple):
    decode: Plan | None
    prefill: PromptPlan | None
    routing: Routing


def stage_bytes(form: Format) -> int:
    return round_up(form.stage_bytes(TILE_TOKENS), _ALIGNMENT)


def slot_bytes(form: Format) -> int:
    """The size of its Expander's Slot: rows, their scales, and perhaps eight rows for means."""
    rows, has_scales = TILE_TOKENS + 8 * form.has_ring, form.staged_bytes(TILE_TOKENS) > 0
    return rows * round_up(2 * form.width, CHUNK_BYTES) + has_scales * _ALIGNMENT


def expander_bytes(form: Format, sides: int) -> int:
    """Of shared memory, for the tables and for so many sides of a stored tile."""
    return form.table_bytes + round_up(4 * sides * form.staged_bytes(TILE_TOKENS // 4), _ALIGNMENT)


@lru_cache(maxsize=4096)
def plans(geometry: Geometry, work: Workload, gpu: Gpu) -> Plans:
    form, heads, ratio = geometry.format, geometry.kv_heads, work.gqa_ratio
    rows, chains = ceil_div(work.tokens, work.requests) * ratio, chains_of(heads)
    is_known = work.is_even or work.requests == 1
    # Among steps, a few longer requests do not pay for another launch.
    has_chunk = not is_known and (work.tokens - work.requests) * ratio >= PREFILL_ROWS // 2
    has_prefill = gpu.is_hopper and form.width <= form.prefill_width
    if not has_prefill or (rows <= form.decode_rows and not has_chunk):
        decode = _decode_plan(form, rows, gpu)
        return Plans(_with_splits(decode, geometry, work, gpu), None, Routing())

    options = map(PromptPlan, range(_PREFILL_SLOTS, 1, -1))
    prefill = next(each for each in options if each.shared_bytes(form) <= gpu.shared_bytes(1))
    busy_rows = max(int(_BUSY_SHARE * gpu.sms * PREFILL_ROWS / heads), PREFILL_ROWS)
    most_rows = rows if is_known else (work.tokens - work.requests + 1) * ratio
    if form.staged_bytes(TILE_TOKENS) and most_rows >= max(busy_rows, _REUSED_ROWS):
        prefill = prefill._replace(expanded_tokens=_expanded_tokens(work))
    if is_known and (rows >= busy_rows or work.reach <= _SHORT_REACH):
        return Plans(None, prefill, Routing(0, 0))
    prefill = prefill._replace(split_rows=_PREFILL_PARTIALS // chains)
    short_tiles = min(work.reach // chains, _SHORT_REACH) // TILE_TOKENS
    if is_known or ratio > form.decode_rows:
        return Plans(None, prefill, Routing(0, busy_rows, short_tiles))
    # Beside long chunks, the others are most likely single steps.
    decode = _decode_plan(form, rows if rows <= form.decode_rows else ratio, gpu)
    decode_rows = min(form.decode_rows, _MOST_QUERY_TILES * decode.rows)
    return Plans(decode, prefill, Routing(decode_rows + 1, busy_rows, short_tiles))


def _expanded_tokens(work: Workload) -> int:
    """For each query: as many as the requests can see, within the workspace's bounds."""
    useful = ceil_div(work.requests * work.reach, work.tokens)
    tokens = min(useful, _MOST_EXPANDED_A_QUERY, max(_MOST_EXPANDED // work.tokens, 1))
    return tokens if tokens * work.tokens >= TILE_TOKENS else 0


def _decode_plan(form: Format, rows_needed: int, gpu: Gpu) -> Plan:
    """As many rows and stages as are of use, as far as registers and shared memory allow."""
    most_rows = min(max(next_power_of_two(rows_needed), 4), 32 if form.width <= 128 else 16)
    options = (
        Plan(rows, stages, min(stages, 4 - form.tile_stages))
        for least_stages in (3, 2, 1)
        for rows in (32, 16, 8, 4)
        for stages in range(_stages_needed(form), least_stages - 1, -1)
        if rows <= most_rows
    )
    return next(each for each in options if each.shared_bytes(form) <= gpu.shared_bytes(1))


def _with_splits(plan: Plan, geometry: Geometry, work: Workload, gpu: Gpu) -> Plan:
    """Split-KV starts sooner than stream-K, so it is used where no lengths can unbalance it."""
    form, heads = geometry.format, geometry.kv_heads
    tiles = ceil_div(work.reach, TILE_TOKENS)
    chains = min(chains_of(heads), tiles)
    splits = min(gpu.sms // (work.requests * heads), chains + form.has_ring)
    if not splits or work.tokens * work.gqa_ratio > work.requests * plan.rows:
        return plan
    if ceil_div(chains, splits) > max(ceil_div(heads * chains, gpu.sms), 2 * (tiles == chains)):
        return plan
    return plan._replace(splits=splits)


def _stages_needed(form: Format) -> int:
    """More bytes in flight only lengthen the memory's queues, which cost 3 to 7% on an H100."""
    stage = TILE_TOKENS * form.token_bytes() / form.tile_stages
    in_flight = max(round(_BYTES_IN_FLIGHT / stage), 2)
    return min(round_up(in_flight, form.tile_stages) + _STAGES_IN_USE, _MOST_STAGES)
