"""The cases that time a whole mixture of experts."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from .. import moe, nvfp4, runtime
from ..reference.floats import F32
from .host import eager
from .kernels import NVFP4_BYTES, Result, gaussian, product_result, require_same
from .timing import graph_microseconds


class Model(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    is_gated: bool


MODELS = {
    "nemotron3-nano": Model(2688, 1856, 128, 6, False),
    "qwen3-30b-a3b": Model(2048, 768, 128, 8, True),
    "deepseek-v4-flash": Model(4096, 2048, 256, 6, True),
}
_DISTINCT_MATRICES = 7  # each expert still has memory of its own on the GPU
_ROUTINGS = 32


def forward(name: str, tokens: int, *, is_skewed: bool = False) -> Result:
    """Experts are equally popular or, if skewed, the n-th is 1/n as popular as the first."""
    cp, model = runtime.cupy(), MODELS[name]
    on_host, experts = _experts(model)
    count = _ROUTINGS if tokens < 1024 else 2  # many tokens read all experts anyway
    routings = [_routing(seed, model, tokens, is_skewed) for seed in range(count)]
    x = gaussian(0, tokens, model.hidden)
    ids, weights = routings[0]
    y = moe.forward(x, experts, cp.asarray(ids), cp.asarray(weights))

    ids_of_last = np.where(np.arange(tokens)[:, None] == tokens - 1, ids, -1)
    require_same(y.get()[-1], moe.forward(x.get(), on_host, ids_of_last, weights)[-1])

    calls = [partial(moe.forward, x, experts, *map(cp.asarray, r), out=y) for r in routings]
    expert_weights = (2 + model.is_gated) * model.hidden * model.intermediate
    used = float(np.mean([len(np.unique(ids)) for ids, _ in routings]))
    moved = used * expert_weights * NVFP4_BYTES + x.nbytes + y.nbytes
    return product_result(graph_microseconds(calls), moved, ids.size * expert_weights)


def eager_forward(name: str, tokens: int) -> Result:
    model = MODELS[name]
    routing = map(runtime.cupy().asarray, _routing(0, model, tokens, False))
    x, (_, experts) = gaussian(0, tokens, model.hidden), _experts(model)
    return eager(partial(moe.forward, x, experts, *routing))


@lru_cache(maxsize=1)
def _experts(model: Model) -> tuple[moe.Experts, moe.Experts]:
    """On the host, and on the GPU."""
    shape, sides = (model.intermediate, model.hidden), []
    for side, (n, k) in enumerate([shape, shape[::-1], shape][: 2 + model.is_gated]):
        values = (gaussian(10 * side + i, n, k) for i in range(_DISTINCT_MATRICES))
        tensors = [nvfp4.quantize(v, recipe="modelopt") for v in values]
        sides.append(tensors)

    def layer(device: str) -> moe.Experts:
        placed = [[w.to(device) for w in side] for side in sides]
        up, down, *gate = ([ws[e % len(ws)] for e in range(model.experts)] for ws in placed)
        return moe.Experts(up, down, *gate, activation="silu" if gate else "relu2")

    return layer("cpu"), layer("cuda")


def _routing(
    seed: int, model: Model, tokens: int, is_skewed: bool
) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    ranks = 1 + random.permutation(model.experts) if is_skewed else 1
    arrivals = random.exponential(ranks, (tokens, model.experts))
    ids = np.argpartition(arrivals, model.top_k)[:, : model.top_k].astype(np.int32)
    return ids, random.random(ids.shape, F32)
