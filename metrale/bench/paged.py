"""The cases that time attention over a pool with shuffled blocks."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .. import attention, kv, reference, runtime
from ..common.arrays import Array
from ..reference.attention.mask import NO_WINDOW, Mask
from ..reference.attention.order import chains_of
from ..reference.floats import BF16, F16
from ..reference.kv.ring import SPARE_TOKENS
from .host import eager
from .kernels import Result, gaussian, product_result, require_same
from .timing import graph_microseconds, input_sets

VARIATIONS = {"d": "head_dim", "kv": "kv_heads", "window": "window", "block": "block_tokens"}
_HEADS, _CHECKED_QUERIES = 32, 2


class Model(NamedTuple):
    head_dim: int = 128
    kv_heads: int = 8
    window: int = NO_WINDOW
    block_tokens: int = 64


class _Step:
    """Requests of these lengths, each with so many queries."""

    def __init__(self, kind: str, lengths: list[int], queries: int, model: Model) -> None:
        self.lengths, self.queries, self.model = np.array(lengths), queries, model
        self.dtype = F16 if kind == "fp16" else BF16
        counts = -(-self.lengths // model.block_tokens)
        self.table = np.full((len(lengths), counts.max()), -1)
        is_used = np.arange(counts.max()) < counts[:, None]
        self.table[is_used] = np.random.default_rng(0).permutation(counts.sum())
        sizes = counts.sum(), model.block_tokens, model.kv_heads, model.head_dim
        self.pool = kv.Pool(*sizes, kind, len(lengths), "cuda")
        self.k, self.v = (self._gaussian(seed, sum(lengths), model.kv_heads) for seed in range(2))
        whole = kv.Batch(np.r_[0, self.lengths.cumsum()], self.lengths, self.table)
        self.pool.write(self.k, self.v, whole.to("cuda"))
        self.q = self._gaussian(2, len(lengths) * queries, _HEADS)
        self.starts = np.arange(len(lengths) + 1) * queries
        self.batch = kv.Batch(self.starts, self.lengths, self.table).to("cuda")

    def _gaussian(self, seed: int, tokens: int, heads: int) -> Array:
        return gaussian(seed, tokens, heads, self.model.head_dim).astype(self.dtype)

    def timed(self, writes: bool = False) -> Result:
        """Unless it `writes`, the pool has the queries' tokens already."""
        new = {"k": self.k, "v": self.v} if writes else {}
        call = partial(attention.attend, self.q, batch=self.batch, window=self.model.window, **new)
        out = call(pool=self.pool)
        self._check(out)
        pools = [self.pool, *(self.pool.to("cuda") for _ in range(1, input_sets(self.pool.nbytes)))]
        us = graph_microseconds([partial(call, pool=pool, out=out) for pool in pools])

        form, window = self.pool.view(self.q).store.geometry.format, self.model.window
        read = np.minimum(self.lengths, window + self.queries - 1).tolist()
        moved = self.model.kv_heads * sum(sum(form.payload(length).values()) for length in read)
        seen = np.minimum(self.lengths[:, None] - np.arange(self.queries), window).sum()
        products = 2 * int(seen) * _HEADS * self.model.head_dim
        return product_result(us, moved + 2 * self.q.nbytes, products)

    def _check(self, out: Array) -> None:
        """The twin is given the last queries, and the last KV head."""
        store, ratio = self.pool.view(self.q).store, _HEADS // self.model.kv_heads
        head = {name: array[:, -1:].get() for name, array in store.storage.items()}
        view = reference.kv.View(store.geometry._replace(kv_heads=1), self.dtype, head)
        count, last = min(self.queries, _CHECKED_QUERIES), len(self.lengths) - 1
        request = reference.kv.Request(0, 0, count, self.lengths[-1], last, self.table[-1])
        expected, _ = reference.attention.attend(
            self.q[-count:, -ratio:].get(),
            view,
            [request],
            mask=Mask(window=self.model.window),
            gpu=runtime.current_gpu(),
            chains=chains_of(self.model.kv_heads),
        )
        require_same(out[-count:, -ratio:].get(), expected)


def decode(kind: str, batch: int, length: int, queries: int = 1, **model: int) -> Result:
    return ragged(kind, length, batch - 1, length, queries, **model)


def ragged(kind: str, long: int, others: int, short: int, queries: int, **model: int) -> Result:
    if queries > min(SPARE_TOKENS, long, short):
        raise ValueError(f"a step has at most {SPARE_TOKENS} queries, and no more than its tokens")
    return _Step(kind, [short] * others + [long], queries, Model(**model)).timed()


def prefill(kind: str, length: int, **model: int) -> Result:
    """A format with a ring must be given a prompt's tokens, since its queries need them exact."""
    return _Step(kind, [length], length, Model(**model)).timed(writes=kind.endswith("bit"))


def eager_step(kind: str, length: int) -> Result:
    step = _Step(kind, [length], 1, Model())
    k, v = step.k[-1:], step.v[-1:]
    return eager(partial(attention.attend, step.q, step.pool, step.batch, k=k, v=v))
