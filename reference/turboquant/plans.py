"""How attention is shared out, which fixes the order of its sums.

A job is one split of one KV head's tokens for a tile of queries, and a team of warps does it. The
splits of a request follow from its own length, never from the capacity or the other requests'.
Many queries have a kernel of their own, in which a block does a job.
"""

from functools import lru_cache
from typing import NamedTuple

from ..attention import join_lanes
from ..gpu import H100, Gpu, ceil_div
from .layout import GROUP, PAGE_TOKENS, PLAIN, RING_TOKENS, Layout, pages_at

RING_STEPS = RING_TOKENS // GROUP

_LEVEL_TABLE_BYTES = 256 * 128

# A warp's steps in one round: enough to make a job's start and end cheap beside them.
_WARP_STEPS, _PLAIN_WARP_STEPS = 48, 128
_MOST_ROUNDS, _ROUNDS_BYTES = 16, 32 << 20  # each round needs workspace
_FULL_ENOUGH = 0.9

PROMPT_ROWS = 128
"""The queries in a job of a prompt."""
# The queries of a KV head from which that kernel wins. A compressed cache is decoded for it.
_LEAST_PLAIN_ROWS, _LEAST_COMPRESSED_ROWS = 64, 256


class Plan(NamedTuple):
    rows: int
    """The queries in a tile."""
    warps: int
    """In a block, which has an SM to itself."""
    team: int
    round_splits: int
    """The splits of a KV head that fill the GPU once."""
    rounds: int
    """The most that a request can take. Further rounds balance a ragged batch."""
    most_steps: int
    """Of a split, unless the rounds have run out."""
    exact_splits: int
    """Of the sinks and the ring, each for one warp."""
    has_spare_warp: bool
    """Whether each block has a further warp for those, or the teams take them first."""
    join_lanes: int
    """That share a query's parts at the end."""

    def rounds_for(self, steps: int) -> int:
        return max(min(ceil_div(steps, self.round_splits * self.most_steps), self.rounds), 1)

    def splits(self, steps: int) -> int:
        """They take the steps in turn."""
        return self.rounds_for(steps) * self.round_splits


class PromptPlan(NamedTuple):
    tile_tokens: int
    splits: int
    """They take the tiles in turn. A request has no more of them than tiles."""
    join_lanes: int


def step_tokens(layout: Layout) -> int:
    return GROUP if layout.bits == PLAIN else PAGE_TOKENS


def steps_at(layout: Layout, length: int) -> int:
    """The steps that the splits share, for a query that sees this many tokens."""
    return pages_at(length) if layout.has_pages else ceil_div(length, step_tokens(layout))


def shared_bytes(layout: Layout, rows: int, warps: int, team: int) -> int:
    """No less than the size of the kernel's Shared."""
    needed = 4 * layout.width + warps * rows * 4 * (layout.width + 7) + 256
    if layout.bits == PLAIN:
        return needed
    queries, biases = rows * 2 * (layout.width + 32), team * _WARP_STEPS * rows * 4
    per_team = queries + (biases if layout.has_pages else queries)
    return needed + _LEVEL_TABLE_BYTES + warps // team * per_team


def _block(layout: Layout, rows_needed: int, gpu: Gpu) -> tuple[int, int]:
    """The rows of a tile and the warps of a block, as registers and shared memory allow."""
    most_rows = 4 if rows_needed <= 4 else 8 if rows_needed <= 8 or layout.width > 128 else 16
    is_light = most_rows <= 8 and layout.width <= (64 if layout.bits == PLAIN else 128)
    return next(
        (rows, warps)
        for warps in ((12, 8, 4) if is_light else (8, 4))
        for rows in (16, 8, 4)
        if rows <= most_rows and shared_bytes(layout, rows, warps, 1) <= gpu.shared_bytes(1)
    )


def _team(jobs: int, warps: int, sms: int) -> int:
    """The largest that keeps the GPU busy, since large teams leave the fewest parts to join."""

    def fullness(team: int) -> float:
        teams = sms * warps // team
        return min(teams // jobs * jobs / teams, _FULL_ENOUGH)

    return (
        max((n for n in (12, 8, 6, 4, 2, 1) if warps % n == 0), key=fullness) if fullness(1) else 1
    )


@lru_cache(maxsize=4096)
def plan(layout: Layout, tokens: int, group: int, *, gpu: Gpu = H100) -> Plan | PromptPlan:
    """For `tokens` queries a request, with `group` query heads to a KV head."""
    least_rows = _LEAST_PLAIN_ROWS if layout.bits == PLAIN else _LEAST_COMPRESSED_ROWS
    is_prompt = gpu.is_hopper and tokens * group >= least_rows
    return (_prompt_plan if is_prompt else _step_plan)(layout, tokens, group, gpu)


def _prompt_plan(layout: Layout, tokens: int, group: int, gpu: Gpu) -> PromptPlan:
    streams = layout.batch * layout.kv_heads
    return PromptPlan(
        tile_tokens=128 if layout.width <= 128 else 64,  # as registers allow
        splits=max(gpu.sms // (streams * ceil_div(tokens * group, PROMPT_ROWS)), 1),
        join_lanes=join_lanes(streams * tokens * group * layout.width, gpu),
    )


def _step_plan(layout: Layout, tokens: int, group: int, gpu: Gpu) -> Plan:
    rows, warps = _block(layout, tokens * group, gpu)
    streams, tiles = layout.batch * layout.kv_heads, ceil_div(tokens * group, rows)
    jobs = streams * tiles
    team = _team(jobs, warps, gpu.sms)
    has_spare_warp = layout.has_pages and team == warps and RING_STEPS * jobs <= gpu.sms
    if has_spare_warp:
        warps = team = warps - 1
    exact_warps = gpu.sms * (1 if has_spare_warp else warps)
    exact_splits = next((n for n in (RING_STEPS + 1, RING_STEPS, 2) if n * jobs <= exact_warps), 1)
    queries, round_splits = streams * tokens * group, max(gpu.sms * warps // team // jobs, 1)
    affordable = max(_ROUNDS_BYTES // (4 * queries * layout.width * round_splits), 1)
    return Plan(
        rows,
        warps,
        team,
        round_splits,
        rounds=min(layout.batch, _MOST_ROUNDS, affordable),
        most_steps=team * (_PLAIN_WARP_STEPS if layout.bits == PLAIN else _WARP_STEPS),
        exact_splits=exact_splits if layout.has_pages else 0,
        has_spare_warp=has_spare_warp,
        join_lanes=join_lanes(queries * layout.width, gpu),
    )
