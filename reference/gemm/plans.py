"""How a product is cut up. The cut fixes the order of summation, so kernel and twin share it.

"Rows" are the weight's N rows, and "tokens" the M rows of x. The choice among cuts rests on an
estimate of their time. Its constants were fitted on an H100 (docs/kernels.md), and it uses
integers so that every machine makes the same choice.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ..gpu import H100, Gpu, ceil_div

CHUNK = 64
"""K moves through the kernels in chunks of this many columns."""
STRIP_ROWS = 32
TILED_CHUNK_BYTES = CHUNK * 9 // 16
"""Of one row of NVFP4 weights."""
PLAIN_CHUNK_BYTES = CHUNK * 2
NARROW_TOKENS = 16
"""Up to this many tokens, the cut does not depend on their number."""

_WIDE_TOKENS = 32
_MOST_STRIPS = 8
_MOST_TOKENS = {(2, 1): 256, (1, 1): 192, (3, 1): 192, (2, 2): 128}  # by groups and tiles a warp
_MEMORY_BYTES_PER_NS = 3100


class Shape(NamedTuple):
    tokens: int
    rows: int
    chunks: int
    chunk_bytes: int
    """Of one row of weights."""

    @property
    def is_tiled(self) -> bool:
        return self.chunk_bytes == TILED_CHUNK_BYTES

    @property
    def read_ns(self) -> int:
        return self.rows * self.chunks * self.chunk_bytes // _MEMORY_BYTES_PER_NS


class FewRows(NamedTuple):
    """A block takes `strips` strips for up to `tokens` tokens, and one of `splits` ranges of K.

    Within the range, each of `ways` warps to a strip takes every `ways`-th chunk.
    """

    tokens: int
    strips: int
    ways: int
    splits: int

    def chains(self, k: int) -> list[range]:
        """The chunks that each partial sum runs over, in the order that the sums are added."""
        chunks = ceil_div(k, CHUNK)
        return [
            range(first * self.ways + way, min(end * self.ways, chunks), self.ways)
            for first, end in _even_ranges(ceil_div(chunks, self.ways), self.splits)
            for way in range(self.ways)
        ]

    def blocks(self, n: int) -> int:
        """For each group of tokens."""
        return ceil_div(n, self.strips * STRIP_ROWS) * self.splits

    def stages(self, chunks: int) -> int:
        return ceil_div(chunks, self.ways * self.splits)

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        stages = ceil_div(self.blocks(shape.rows), gpu.sms) * self.stages(shape.chunks)
        chunk_ns = (98 if shape.is_tiled else 36) + 33 * ceil_div(self.tokens, 8)
        multiply = stages * ceil_div(self.strips * self.ways, 4) * chunk_ns
        copied = self.strips * STRIP_ROWS * shape.chunk_bytes + self.tokens * PLAIN_CHUNK_BYTES
        copy = stages * self.ways * copied // 100
        return _overlapped(multiply, copy, shape.read_ns) + 1480 + 16 * self.tokens


class Teamwork(IntEnum):
    """As in kernels/gemm/many_rows/finisher.cuh."""

    ALONE = 0
    SHARE_X = 1
    HALVE_K = 2
    WORKSPACE = 3


class ManyRows(NamedTuple):
    """A block takes patches of `tokens` by `rows`, over one of `splits` ranges of K."""

    tokens: int
    groups: int
    warp_tiles: int
    splits: int = 1
    teamwork: Teamwork = Teamwork.ALONE

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.warp_tiles

    def chains(self, k: int) -> list[range]:
        """The chunks that each partial sum runs over, in the order that the sums are added."""
        return [range(*bounds) for bounds in _even_ranges(ceil_div(k, CHUNK), self.splits)]

    def patches(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.rows)

    def workspace_bytes(self, m: int, n: int) -> int:
        if self.teamwork != Teamwork.WORKSPACE:
            return 0
        return self.splits * ceil_div(m, 8) * 8 * ceil_div(n, 16) * 16 * 4

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        waves = ceil_div(self.patches(shape.tokens, shape.rows) * self.splits, gpu.sms)
        chunks = waves * ceil_div(shape.chunks, self.splits)
        tensor_ns = 24 + self.tokens
        decode_ns = 82 + self.tokens * 3 // 7 if shape.is_tiled else 0
        multiply = chunks * max(self.groups * self.warp_tiles * max(tensor_ns, decode_ns), 144)
        # Weights come from further away than x, which stays in L2.
        copy = (
            chunks
            * (self.tokens * PLAIN_CHUNK_BYTES * 4 + self.rows * shape.chunk_bytes * 5)
            // 360
        )
        finish = self.tokens * self.rows // 25
        if self.teamwork == Teamwork.HALVE_K:
            finish *= 2
        elif self.teamwork == Teamwork.WORKSPACE:
            finish += 1080 + self.workspace_bytes(shape.tokens, shape.rows) // 1900
        return _overlapped(multiply, copy, shape.read_ns) + 1570 + finish + 300 * (waves - 1)


Plan = FewRows | ManyRows


@lru_cache(maxsize=4096)
def plan(m: int, n: int, k: int, *, nvfp4: bool = True, gpu: Gpu = H100) -> Plan:
    """The cut of x [m, k] times NVFP4 or 16-bit weights [n, k]. No size may be zero."""
    shape = Shape(m, n, ceil_div(k, CHUNK), TILED_CHUNK_BYTES if nvfp4 else PLAIN_CHUNK_BYTES)
    if m <= NARROW_TOKENS or not gpu.is_hopper:
        return _few_rows(shape, gpu)
    choices: list[Plan] = [_few_rows(shape, gpu)] if m <= _WIDE_TOKENS else []
    choices += _many_rows(shape, gpu)
    best = min(choices, key=lambda choice: choice.estimate_ns(shape, gpu))
    return _sharing_x_if_free(best, shape, gpu) if isinstance(best, ManyRows) else best


def _few_rows(shape: Shape, gpu: Gpu) -> FewRows:
    tokens = 1 if shape.tokens == 1 else min(ceil_div(shape.tokens, 8) * 8, _WIDE_TOKENS)
    is_wide = tokens > NARROW_TOKENS
    all_strips = ceil_div(shape.rows, STRIP_ROWS)
    most = _MOST_STRIPS if shape.is_tiled else 3
    splits = _splits(all_strips, most, shape.chunks, gpu)

    # The fewest strips to a block that need no more rounds of blocks.
    teams = max(1, gpu.sms // splits // ceil_div(shape.tokens, tokens))
    rounds = ceil_div(all_strips, most * teams)
    strips = ceil_div(all_strips, rounds * teams)
    if not shape.is_tiled:
        # Memory is read best in long runs of a row, so these blocks are narrow and deep.
        strips = 1 if rounds > 1 and shape.tokens <= tokens else strips
        return FewRows(tokens, strips, 4 if strips == 1 else 2, splits)

    # An SM has four schedulers, so 8 or 12 warps are best. More tokens need more registers.
    ways = 4 if strips <= 3 else 2 if strips < _MOST_STRIPS else 1
    if is_wide:
        ways = min(ways, 8 // strips)
    elif strips == 1 and shape.chunks >= 16 * splits:
        ways = 8
    return FewRows(tokens, strips, ways, splits)


def _splits(all_strips: int, most_strips: int, chunks: int, gpu: Gpu) -> int:
    """A cluster that splits K reads less of x, and gives a short matrix to more SMs."""
    if not gpu.is_hopper or chunks < 8 or all_strips > most_strips * (gpu.sms // 2):
        return 1
    # Clusters of more than two cannot use every SM.
    fitting = [s for s in (4, 8) if all_strips * s <= gpu.sms * 7 // 8 and chunks >= 12 * s]
    return max(fitting, default=2)


def _many_rows(shape: Shape, gpu: Gpu) -> Iterator[ManyRows]:
    for (groups, warp_tiles), most_tokens in _MOST_TOKENS.items():
        for tokens in range(32, most_tokens + 1, 32):
            alone = ManyRows(tokens, groups, warp_tiles)
            yield alone
            room = min(gpu.sms // alone.patches(shape.tokens, shape.rows), shape.chunks // 4, 32)
            if room >= 2:
                yield alone._replace(splits=2, teamwork=Teamwork.HALVE_K)
            for splits in range(3, room + 1):
                yield alone._replace(splits=splits, teamwork=Teamwork.WORKSPACE)


def _sharing_x_if_free(cut: ManyRows, shape: Shape, gpu: Gpu) -> ManyRows:
    """Sharing saves power in a long product, unless pairing the blocks up costs another wave."""
    waves = ceil_div(cut.patches(shape.tokens, shape.rows), gpu.sms)
    pairs = ceil_div(shape.tokens, cut.tokens) * ceil_div(shape.rows, 2 * cut.rows)
    is_free = waves > 2 and ceil_div(pairs, max(1, gpu.sms // 2)) == waves
    is_worth_it = cut.tokens * PLAIN_CHUNK_BYTES >= 2 * cut.rows * shape.chunk_bytes
    return cut._replace(teamwork=Teamwork.SHARE_X) if is_free and is_worth_it else cut


def _overlapped(*times: int) -> int:
    """Work that overlaps takes as long as its slowest part, and more if another comes close."""
    *_, second, slowest = sorted(times)
    return slowest + second**4 // (10 * slowest**3)


def _even_ranges(count: int, parts: int) -> Iterator[tuple[int, int]]:
    return pairwise(count * part // parts for part in range(parts + 1))
