"""The cache on the host, and attention over it."""

import numpy as np
from numpy.typing import DTypeLike

from .. import attention
from ..attention import plans
from ..floats import BF16
from ..gpu import H100, Gpu
from ..kv.batch import Request, packed
from ..kv.formats import Storage
from ..kv.view import View
from .layout import BEFORE, LENGTH, Layout


class Cache(View):
    """A pool that keeps its own lengths. It allocates its arrays, unless it is given them."""

    def __init__(
        self, layout: Layout, dtype: DTypeLike = BF16, storage: Storage | None = None
    ) -> None:
        storage = storage or {name: np.zeros(*kind) for name, kind in layout.arrays().items()}
        super().__init__(layout.geometry, dtype, storage)
        self.layout = layout

    @property
    def lengths(self) -> np.ndarray:
        return self.storage["counters"][:, LENGTH]

    def used(self, request: int) -> Storage:
        return self.layout.used(self.storage, request, int(self.lengths[request]))

    def requests(self, tokens: int = 0, counts: np.ndarray | None = None) -> list[Request]:
        """Each has a run of so many packed tokens, of which its `counts` are its last."""
        each = [tokens] * self.layout.batch if counts is None else counts.tolist()
        pairs = enumerate(zip(each, self.lengths.tolist(), strict=True))
        return [Request(r, r * tokens, *sizes, r, np.array([r])) for r, sizes in pairs]

    def grown(self, tokens: int, counts: np.ndarray | None) -> list[Request]:
        """Advances the lengths for an append."""
        self.storage["counters"][:, BEFORE] = self.lengths
        self.lengths[:] += tokens if counts is None else counts
        return self.requests(tokens, counts)

    def append(
        self, k: np.ndarray, v: np.ndarray, *, counts: np.ndarray | None = None, gpu: Gpu = H100
    ) -> None:
        """k and v are [batch, tokens, kv_heads, head_dim]. A request takes its first `counts`."""
        self.write(self.grown(k.shape[1], counts), packed(k), packed(v), gpu=gpu)

    def decode(self) -> tuple[np.ndarray, np.ndarray]:
        """float32 keys and values [batch, longest, kv_heads, head_dim]; zeros past a length."""
        return self.read(self.requests())


def attend(
    q: np.ndarray,
    cache: Cache,
    *,
    k: np.ndarray | None = None,
    v: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    scale: float | None = None,
    dtype: DTypeLike | None = None,
    gpu: Gpu = H100,
) -> tuple[np.ndarray, np.ndarray]:
    """The output [batch, tokens, heads, head_dim] and its log-sum-exp. Appends k and v if given."""
    if k is None or v is None:
        requests, mask = cache.requests(q.shape[1]), attention.Mask(is_causal=False)
    else:
        requests, mask = cache.grown(q.shape[1], counts), attention.Mask()
        k, v = packed(k), packed(v)
    output, lse = attention.attend(
        packed(q), cache, requests, k=k, v=v, mask=mask, scale=scale, dtype=dtype, gpu=gpu
    )
    return output.reshape(q.shape), lse.reshape(q.shape[:-1])


def plan(
    layout: Layout, tokens: int, gqa_ratio: int, *, gpu: Gpu = H100
) -> plans.Plan | plans.PromptPlan:
    """Of the kernel for `tokens` queries a request, in a full cache. It changes no result."""
    work = plans.Workload(layout.batch, layout.batch * tokens, gqa_ratio, layout.capacity, True)
    found = plans.plans(layout.geometry, work, gpu)
    chosen = found.decode or found.prefill
    assert chosen
    return chosen
