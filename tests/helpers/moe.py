import numpy as np

from helpers import as_float64, gaussian, on
from metrale import moe, nvfp4
from metrale.formats.weights.nvfp4 import Nvfp4
from metrale.formats.weights.unquantized import unquantized
from metrale.gemm import small_m
from metrale.gemm.problem import Problem
from metrale.moe import grouped_gemm, routing, slots
from metrale.reference.floats import BF16, F32
from metrale.reference.moe.plans import plan
from metrale.reference.moe.sizes import Sizes


def layer(count, hidden, intermediate, *, gated=True, stored="modelopt", **options):
    """Experts of different sizes. `stored` is a recipe or a 16-bit type."""

    def matrices(seed, n, k):
        values = [gaussian(seed + e, n, k, sigma=(1 + e % 3) / 2 * k**-0.5) for e in range(count)]
        if isinstance(stored, str):
            return [nvfp4.quantize(v, recipe=stored) for v in values]
        return [v.astype(F32).astype(stored) for v in values]

    up, down = matrices(1000, intermediate, hidden), matrices(2000, hidden, intermediate)
    gate = matrices(3000, intermediate, hidden) if gated else None
    return moe.Experts(up, down, gate, **{"activation": "silu" if gated else "relu2"} | options)


def choices(seed, tokens, top_k, experts):
    """Ids, with repeats and with some just outside the layer, and their weights."""
    random = np.random.RandomState(seed)
    ids = random.randint(0, experts, (tokens, top_k))
    ids.flat[2::7] = np.resize([-1, experts], len(ids.flat[2::7]))
    return ids.astype(np.int32), random.uniform(0.1, 1, ids.shape).astype(F32)


def forward_on(device, x, experts, ids, weights, **options):
    x, ids, weights = (on(device, a) for a in (x, ids, weights))
    return moe.forward(x, experts.to(device), ids, weights, **options)


def exact_forward(x, experts, ids, weights):
    x, clamp = as_float64(x), experts.clamp or np.inf
    y = np.zeros_like(x)
    for index, (up, down) in enumerate(zip(experts.up, experts.down, strict=True)):
        ups = x @ as_float64(up).T
        z = np.minimum(x @ as_float64(experts.gate[index]).T if experts.gate else ups, clamp)
        middle = z / (1 + np.exp(-z)) if experts.activation == "silu" else np.maximum(z, 0) ** 2
        middle *= ups.clip(-clamp, clamp) if experts.gate else 1
        share = np.where(ids == experts.first_id + index, weights, 0).sum(-1, keepdims=True)
        y += share * (middle @ as_float64(down).T)
    return y


def cancelling_layer(count, hidden, intermediate, *, gated, is_nvfp4):
    """For `doubled` tokens every exact sum is zero, so the result is made of rounding errors alone.

    Rounding to 16 bits hides nearly every difference in the order of an ordinary sum.
    """

    def matrix(seed, n, k):
        random = np.random.RandomState(seed)
        codes = random.randint(0, 256, (n // 2, k // 4)).astype(np.uint8)
        scales = random.randint(0, 0x7F, (n // 2, k // 32)).astype(np.uint8)
        codes, scales = np.tile(np.hstack([codes, codes ^ 0x88]), (2, 1)), np.tile(scales, (2, 2))
        tensor = nvfp4.Tensor(codes, scales, random.uniform(1, 2))
        return tensor if is_nvfp4 else tensor.dequantize(dtype=BF16)

    up, gate = ([matrix(s + e, intermediate, hidden) for e in range(count)] for s in (0, 1000))
    down = [matrix(2000 + e, hidden, intermediate) for e in range(count)]
    return moe.Experts(up, down, gate if gated else None, activation="silu")


def doubled(x):
    return np.hstack([x, x])


def variants(gpu):
    yield routing.ROUTE.variant(gpu, Element=F32)
    for index in ("int", "i64"):
        yield from (kernel.variant(gpu, Index=index) for kernel in (slots.SORT, slots.LIST_GROUPS))
        yield slots.SUM.variant(gpu, Element=BF16, Index=index)
    packed, plain = Nvfp4(), unquantized(BF16)
    for weights, tokens in [(packed, 1), (packed, 64), (packed, 4096), (plain, 1), (plain, 4096)]:
        chosen = plan(tokens, 8, Sizes(128, 2048, 768, True, weights.twin), gpu=gpu)
        problem = Problem(8, 8, 2048, BF16, weights, 0, gpu)
        token_id = "int" if chosen.sorts and weights is packed else "Absent"
        types = token_id, "Absent" if chosen.sorts else "i64"
        yield grouped_gemm.variant(problem, chosen.up, "SILU", True, types, small_m.room(gpu, gpu))
