"""How a GEMM is divided up. The plan fixes the order of summation, so kernel and twin share it.

"Rows" are the weight's N rows, and "tokens" the M rows of x. The choice rests on an estimate of
each candidate's time: the slowest of arithmetic, loads into the SM and reads from memory, plus a
fixed latency. Its constants were fitted on an H100, to about 1,200 candidates on six weight shapes
at 1 to 1,300 tokens. It uses integers, so that every machine makes the same choice.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ..formats.weights import NVFP4, UNQUANTIZED, WeightFormat
from ..formats.weights.interface import CHUNK, STRIP_ROWS
from ..gpu import H100, Gpu, ceil_div

X_CHUNK_BYTES = CHUNK * 2
"""Of one token."""
NARROW_TOKENS = 16
"""Up to this many tokens, their number chooses only among the NARROW_TILES."""
NARROW_TILES = (1, 8, NARROW_TOKENS)

_WIDE_TOKENS = 32
_MOST_STRIPS = 8
_MOST_TOKENS = {(2, 1): 256, (1, 1): 192, (3, 1): 192, (2, 2): 128}
"""By warpgroups and warp_tiles."""
_MEMORY_BYTES_PER_NS = 3100


class Shape(NamedTuple):
    tokens: int
    rows: int
    chunks: int
    weights: WeightFormat

    @property
    def read_ns(self) -> int:
        return self.rows * self.chunks * self.weights.chunk_bytes // _MEMORY_BYTES_PER_NS


class SmallM(NamedTuple):
    """A block takes `strips` strips for up to `tokens` tokens, and one of `splits` ranges of K.

    Within the range, a strip has `k_warps` warps along K, which take the chunks in turn.
    """

    tokens: int
    strips: int
    k_warps: int
    splits: int

    def chains(self, k: int) -> list[range]:
        """The chunks that each partial sum runs over, in the order that the sums are added."""
        chunks = ceil_div(k, CHUNK)
        return [
            range(first * self.k_warps + warp, min(end * self.k_warps, chunks), self.k_warps)
            for first, end in _even_ranges(ceil_div(chunks, self.k_warps), self.splits)
            for warp in range(self.k_warps)
        ]

    @property
    def warps(self) -> int:
        """With the two producers."""
        return self.strips * self.k_warps + 2

    def blocks(self, n: int) -> int:
        """For each tile of tokens."""
        return ceil_div(n, self.strips * STRIP_ROWS) * self.splits

    def stages(self, chunks: int) -> int:
        return ceil_div(chunks, self.k_warps * self.splits)

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        stages = ceil_div(self.blocks(shape.rows), gpu.sms) * self.stages(shape.chunks)
        chunk_ns = shape.weights.small_m_chunk_ns + 33 * ceil_div(self.tokens, 8)
        multiply = stages * ceil_div(self.strips * self.k_warps, 4) * chunk_ns
        copied = self.strips * STRIP_ROWS * shape.weights.chunk_bytes + self.tokens * X_CHUNK_BYTES
        copy = stages * self.k_warps * copied // 100
        return _overlapped(multiply, copy, shape.read_ns) + 1480 + 16 * self.tokens


class Decomposition(IntEnum):
    """As in kernels/gemm/large_m/problem.cuh."""

    DATA_PARALLEL = 0
    MULTICAST = 1
    CLUSTER_SPLIT_K = 2
    WORKSPACE_SPLIT_K = 3


class LargeM(NamedTuple):
    """A block takes tiles of `tokens` by `rows`, over one of `splits` ranges of K."""

    tokens: int
    warpgroups: int
    warp_tiles: int
    splits: int = 1
    decomposition: Decomposition = Decomposition.DATA_PARALLEL

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.warp_tiles

    @property
    def threads(self) -> int:
        """With the producers' warpgroup."""
        return 128 * (self.warpgroups + 1)

    def chains(self, k: int) -> list[range]:
        """The chunks that each partial sum runs over, in the order that the sums are added."""
        return [range(*bounds) for bounds in _even_ranges(ceil_div(k, CHUNK), self.splits)]

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, self.rows)

    def workspace_bytes(self, m: int, n: int) -> int:
        if self.decomposition != Decomposition.WORKSPACE_SPLIT_K:
            return 0
        return self.splits * ceil_div(m, 8) * 8 * ceil_div(n, 16) * 16 * 4

    def estimate_ns(self, shape: Shape, gpu: Gpu) -> int:
        waves = ceil_div(self.tiles(shape.tokens, shape.rows) * self.splits, gpu.sms)
        chunks = waves * ceil_div(shape.chunks, self.splits)
        tensor_ns = 24 + self.tokens
        decode_ns = shape.weights.large_m_chunk_ns(self.tokens)
        multiply = chunks * max(self.warpgroups * self.warp_tiles * max(tensor_ns, decode_ns), 144)
        # Weights come from further away than x, which stays in L2.
        weight_bytes = self.rows * shape.weights.chunk_bytes
        copy = chunks * (self.tokens * X_CHUNK_BYTES * 4 + weight_bytes * 5) // 360
        epilogue = self.tokens * self.rows // 25
        if self.decomposition == Decomposition.CLUSTER_SPLIT_K:
            epilogue *= 2
        elif self.decomposition == Decomposition.WORKSPACE_SPLIT_K:
            epilogue += 1080 + self.workspace_bytes(shape.tokens, shape.rows) // 1900
        return _overlapped(multiply, copy, shape.read_ns) + 1570 + epilogue + 300 * (waves - 1)


Plan = SmallM | LargeM


def plan(m: int, n: int, k: int, *, nvfp4: bool = True, gpu: Gpu = H100) -> Plan:
    """For x [m, k] times NVFP4 or 16-bit weights [n, k]. No size may be zero."""
    return plan_for(NVFP4 if nvfp4 else UNQUANTIZED, m, n, k, gpu)


@lru_cache(maxsize=4096)
def plan_for(weights: WeightFormat, m: int, n: int, k: int, gpu: Gpu) -> Plan:
    shape = Shape(m, n, ceil_div(k, CHUNK), weights)
    if m <= NARROW_TOKENS or not gpu.is_hopper:
        return _small_m(shape, gpu)
    choices: list[Plan] = [_small_m(shape, gpu)] if m <= _WIDE_TOKENS else []
    choices += _large_m(shape, gpu)
    best = min(choices, key=lambda choice: choice.estimate_ns(shape, gpu))
    return _multicast_if_free(best, shape, gpu) if isinstance(best, LargeM) else best


def _small_m(shape: Shape, gpu: Gpu) -> SmallM:
    tokens = 1 if shape.tokens == 1 else min(ceil_div(shape.tokens, 8) * 8, _WIDE_TOKENS)
    is_wide = tokens > NARROW_TOKENS
    all_strips = ceil_div(shape.rows, STRIP_ROWS)
    most = 3 if shape.weights.is_row_major else _MOST_STRIPS
    splits = _splits(all_strips, most, shape.chunks, gpu)

    # The fewest strips to a block that need no more waves of blocks.
    clusters = max(1, gpu.sms // splits // ceil_div(shape.tokens, tokens))
    waves = ceil_div(all_strips, most * clusters)
    strips = ceil_div(all_strips, waves * clusters)
    if shape.weights.is_row_major:
        # Memory is read best in long runs of a row, so these blocks are narrow and deep.
        strips = 1 if waves > 1 and shape.tokens <= tokens else strips
        return SmallM(tokens, strips, 4 if strips == 1 else 2, splits)

    # An SM has four schedulers, so 8 or 12 warps are best. More tokens need more registers.
    k_warps = 4 if strips <= 3 else 2 if strips < _MOST_STRIPS else 1
    if is_wide:
        k_warps = min(k_warps, 8 // strips)
    elif strips == 1 and shape.chunks >= 16 * splits:
        k_warps = 8
    return SmallM(tokens, strips, k_warps, splits)


def _splits(all_strips: int, most_strips: int, chunks: int, gpu: Gpu) -> int:
    """A cluster that splits K reads less of x, and gives a short matrix to more SMs."""
    if not gpu.is_hopper or chunks < 8 or all_strips > most_strips * (gpu.sms // 2):
        return 1
    # An H100 fits 66 clusters of two, but only 30 of four, so those serve only short matrices.
    fitting = [s for s in (4, 8) if all_strips * s <= gpu.sms * 7 // 8 and chunks >= 12 * s]
    return max(fitting, default=2)


def _large_m(shape: Shape, gpu: Gpu) -> Iterator[LargeM]:
    for (warpgroups, warp_tiles), most_tokens in _MOST_TOKENS.items():
        for tokens in range(32, most_tokens + 1, 32):
            whole_k = LargeM(tokens, warpgroups, warp_tiles)
            yield whole_k
            room = min(gpu.sms // whole_k.tiles(shape.tokens, shape.rows), shape.chunks // 4, 32)
            if room >= 2:
                yield whole_k._replace(splits=2, decomposition=Decomposition.CLUSTER_SPLIT_K)
            for splits in range(3, room + 1):
                yield whole_k._replace(splits=splits, decomposition=Decomposition.WORKSPACE_SPLIT_K)


def _multicast_if_free(best: LargeM, shape: Shape, gpu: Gpu) -> LargeM:
    """A multicast saves power in a long product, unless pairing the blocks costs another wave."""
    waves = ceil_div(best.tiles(shape.tokens, shape.rows), gpu.sms)
    pairs = ceil_div(shape.tokens, best.tokens) * ceil_div(shape.rows, 2 * best.rows)
    is_free = waves > 2 and ceil_div(pairs, max(1, gpu.sms // 2)) == waves
    is_worth_it = best.tokens * X_CHUNK_BYTES >= 2 * best.rows * shape.weights.chunk_bytes
    return best._replace(decomposition=Decomposition.MULTICAST) if is_free and is_worth_it else best


def _overlapped(*times: int) -> int:
    """Work that overlaps takes as long as its slowest part, and more if another comes close."""
    *_, second, slowest = sorted(times)
    return slowest + second**4 // (10 * slowest**3)


def _even_ranges(count: int, parts: int) -> Iterator[tuple[int, int]]:
    return pairwise(count * part // parts for part in range(parts + 1))
