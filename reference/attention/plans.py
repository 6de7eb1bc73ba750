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
_DECODE_PARTIALS, _PREFILL_PARTIALS = 1024, 4096  # bound the workspace of a team
_BYTES_IN_FLIGHT = 64 << 10  # of an SM
_ALIGNMENT, _MOST_STAGES, _PREFILL_SLOTS = 1024, 4, 6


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
    teams: int
    """In a block, which has an SM to itself."""
    stages: int
    """Of each team."""

    def shared_bytes(self, form: Format) -> int:
        """No less than the size of the kernel's Shared."""
        given = 2 * (self.rows + 1) * 2 * form.width if self.rows <= 8 else 0
        row = form.query_copies * 2 * round_up(form.width, 32) + 876
        team = self.stages * stage_bytes(form) + round_up(self.rows * row + given + 640, _ALIGNMENT)
        return self.teams * team + max(form.table_bytes, _ALIGNMENT)


class PromptPlan(NamedTuple):
    """The prefill kernel's."""

    slots: int
    """Each holds a tile's keys or its values."""
    split_rows: int = 0
    """The queries in a unit of a request that is split, or 0 if none is."""

    def shared_bytes(self, form: Format) -> int:
        tile = TILE_TOKENS * round_up(2 * form.width, CHUNK_BYTES)
        staged = round_up(8 * form.staged_bytes(TILE_TOKENS // 4), _ALIGNMENT)
        means = form.has_ring * tile // 16
        notes = round_up(self.slots * (means + 4 * TILE_TOKENS + 32) + 4096, _ALIGNMENT)
        return (form.query_copies + self.slots) * tile + form.table_bytes + staged + notes


class Routing(NamedTuple):
    """A request's queries for one KV head from which the prefill kernel takes it: split among the
    blocks by its tokens too, or in whole units."""

    least_split_rows: int = NEVER
    least_whole_rows: int = NEVER


class Plans(NamedTuple):
    decode: Plan | None
    prefill: PromptPlan | None
    routing: Routing


def stage_bytes(form: Format) -> int:
    return round_up(form.stage_bytes(TILE_TOKENS), _ALIGNMENT)


@lru_cache(maxsize=4096)
def plans(geometry: Geometry, work: Workload, gpu: Gpu) -> Plans:
    form, heads, ratio = geometry.format, geometry.kv_heads, work.gqa_ratio
    rows, chains = ceil_div(work.tokens, work.requests) * ratio, chains_of(heads)
    is_known = work.is_even or work.requests == 1
    # Among steps, a few longer requests do not pay for another launch.
    has_chunk = not is_known and (work.tokens - work.requests) * ratio >= PREFILL_ROWS // 2
    has_prefill = gpu.is_hopper and form.width <= form.prefill_width
    if not has_prefill or (rows <= form.decode_rows and not has_chunk):
        return Plans(_decode_plan(geometry, work, rows, gpu), None, Routing())

    options = map(PromptPlan, range(_PREFILL_SLOTS, 1, -1))
    prefill = next(each for each in options if each.shared_bytes(form) <= gpu.shared_bytes(1))
    busy_rows = max(int(_BUSY_SHARE * gpu.sms * PREFILL_ROWS / heads), PREFILL_ROWS)
    if is_known and (rows >= busy_rows or work.reach <= _SHORT_REACH):
        return Plans(None, prefill, Routing(0, 0))
    prefill = prefill._replace(split_rows=_PREFILL_PARTIALS // chains)
    if is_known or ratio > form.decode_rows:
        return Plans(None, prefill, Routing(0, busy_rows))
    # Beside long chunks, the others are most likely single steps.
    decode = _decode_plan(geometry, work, rows if rows <= form.decode_rows else ratio, gpu)
    return Plans(decode, prefill, Routing(form.decode_rows + 1, busy_rows))


def _decode_plan(geometry: Geometry, work: Workload, rows_needed: int, gpu: Gpu) -> Plan:
    """As many rows and teams as are of use, as far as registers and shared memory allow."""
    form, heads = geometry.format, geometry.kv_heads
    rows_needed = min(rows_needed, _DECODE_PARTIALS // chains_of(heads))
    most_rows = min(max(next_power_of_two(rows_needed), 4), 32 if form.width <= 128 else 16)
    units = (
        work.requests * heads * ceil_div(work.tokens * work.gqa_ratio, work.requests * most_rows)
    )
    teams_needed = ceil_div(units * ceil_div(work.reach, TILE_TOKENS), gpu.sms)
    options = (
        Plan(rows, teams, stages)
        for least_stages in (2, 1)
        for rows in (32, 16, 8, 4)
        for teams in range(2 if teams_needed > 1 else 1, 0, -1)
        for stages in range(_stages_needed(form, teams), least_stages - 1, -1)
        if rows <= most_rows
    )
    return next(each for each in options if each.shared_bytes(form) <= gpu.shared_bytes(1))


def _stages_needed(form: Format, teams: int) -> int:
    """More bytes in flight only lengthen the memory's queues, which cost 3 to 7% on an H100."""
    stage = TILE_TOKENS * form.token_bytes() / form.tile_stages
    held = form.tile_stages == 1  # such a stage is in use throughout its tile
    return min(max(round(_BYTES_IN_FLIGHT / (teams * stage)) + held, 2), _MOST_STAGES)
