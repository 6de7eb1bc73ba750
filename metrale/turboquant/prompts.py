"""The launches of attention for many queries, kernels/turboquant/prompt."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from .. import runtime
PARTS = RESULTS = ""
from ..common.arrays import KERNEL_TYPE
from ..reference.gpu import ceil_div, even_part, round_up
from ..reference.slabs import slabs
from ..reference.turboquant import PromptPlan
from ..reference.turboquant.layout import PLAIN, SIDES
from ..reference.turboquant.plans import PROMPT_ROWS
from . import kernels
from .cache import Cache, Chunk
from .kernels import CACHE, CHUNK, DECODED, PLAN, QUERIES, Attention, Site

SOURCE = "turboquant/prompt/kernel.cu"
WORKSPACE_BYTES = 1 << 30
"""Requests whose decoded tokens pass this are taken a few at a time."""

_CALL = f"128s128s{DECODED}{CACHE}{CHUNK}{QUERIES}{PLAN}{PARTS}{RESULTS}"
_THREADS, _BOX_COLUMNS, _BUFFERS, _BARRIER_BYTES = 384, 64, 4, 1024


def defines(
    site: Site, cut: PromptPlan, group: int, output: np.dtype, negates: bool
) -> dict[str, object]:
    return _step_defines(site, cut) | {
        "HEAD_GROUP": group,
        "IS_SPLIT": int(cut.splits > 1),
        "NEGATES": int(negates),
        "OUTPUT": KERNEL_TYPE[output],
        "HEAD_DIM": site.layout.head_dim,
        "SHARED_BYTES": _shared_bytes(site, cut),
    }


def _step_defines(site: Site, cut: PromptPlan) -> dict[str, object]:
    steps = {"STEPS_ARE_PAGES": 0, "STEP_TOKENS": cut.tile_tokens, "HAS_ROUNDS": 0}
    return kernels.defines(site) | steps


def _shared_bytes(site: Site, cut: PromptPlan) -> int:
    rows = PROMPT_ROWS + _BUFFERS * cut.tile_tokens
    return 2 * rows * round_up(site.layout.width, _BOX_COLUMNS) + _BARRIER_BYTES


@lru_cache(maxsize=4096)
def attention(
    site: Site,
    cut: PromptPlan,
    requests: int,
    tokens: int,
    group: int,
    output: np.dtype,
    negates: bool,
) -> Attention:
    """Whose `attend` serves so many requests at a time."""
    jobs = requests * site.layout.kv_heads * ceil_div(tokens * group, PROMPT_ROWS) * cut.splits
    attend = runtime.Launch(
        runtime.kernel(
            SOURCE, "attend", _CALL, site.device, **defines(site, cut, group, output, negates)
        ),
        # Requests of any lengths are balanced best by the GPU, but blocks that stay are quicker.
        min(jobs, site.gpu.sms) if requests == 1 else jobs,
        _THREADS,
        shared_bytes=_shared_bytes(site, cut),
        dependent=True,
    )
    if cut.splits == 1:
        return Attention(attend, None, (1, 0, 1), 0, 0)
    finish = kernels.finish(site, _step_defines(site, cut), tokens * group, cut.join_lanes)
    return Attention(attend, finish, (cut.splits, 0, 1), 0, cut.splits)


class Settled:
    """A cache's keys and values as 16-bit rows: its own, or a workspace to decode them into."""

    def __init__(self, cache: Cache, site: Site, cut: PromptPlan, chunk: Chunk | None) -> None:
        layout, self._cache, self._is_causal = site.layout, cache, chunk is not None
        if layout.bits == PLAIN and layout.capacity:  # a tensor map needs an address
            self.requests, positions = layout.batch, layout.capacity
            self._sides, self._decode = [cache._storage[side] for side in SIDES], None
        else:
            # Few sizes, so that the pieces of a long prompt reuse the pool's memory.
            rounded = 1 << (cache._longest_seen(chunk) - 1).bit_length()
            positions = max(min(rounded, layout.capacity), 1)
            values = layout.kv_heads * positions * layout.width
            self.requests = even_part(layout.batch, max(WORKSPACE_BYTES // (4 * values), 1))
            self._sides = [
                runtime.empty((self.requests, values), site.dtype, site.device, workspace=side)
                for side in SIDES
            ]
            self._decode = kernels.decode(site, self.requests, positions, site.dtype)
        self._rows = *(side.data.ptr for side in self._sides), positions, layout.width
        sizes, pitch = (layout.width, positions, self.requests * layout.kv_heads), 2 * layout.width
        box = _BOX_COLUMNS, cut.tile_tokens, 1
        tensor_map = runtime.tma_descriptors_of(
            runtime.TmaLayout(2, sizes, (pitch, pitch * positions), box, True)
        )
        self._maps = [tensor_map(address) for address in self._rows[:2]]

    def fillings(self) -> Iterator[tuple]:
        """For so many `requests` at a time, the first fields of the kernel's Call."""
        for slab in slabs(self._cache.batch, most=self.requests):
            rows = *self._rows, slab.start, slab.stop, self._is_causal
            if self._decode:
                self._decode(self._cache._argument, *rows)
            yield *self._maps, *rows
