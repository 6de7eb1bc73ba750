from functools import partial

import numpy as np
import pytest

from helpers import PORTABLE_ON_H100, as_float64, assert_all_same, gaussian, host, on, planned_for
from metrale import turboquant
from metrale.attention import decode, partials, prefill
from metrale.attention.merging import MERGE
from metrale.kv import kernels
from metrale.kv.view import Target
from metrale.reference import H100, Gpu
from metrale.reference.attention.plans import Workload, plans
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.kv import Fp8, Geometry
from metrale.reference.turboquant.layout import Layout, format_of
from metrale.turboquant.qjl import ROTATE

FORMATS = [4, 3, 2, "qjl", 16]
every_format = pytest.mark.parametrize("bits", FORMATS)
code_formats = pytest.mark.parametrize("bits", FORMATS[:3])


def tokens(seed, batch, count, heads, head_dim, dtype=BF16):
    """Keys and values."""
    return [gaussian(2 * seed + i, batch, count, heads, head_dim, dtype=dtype) for i in range(2)]


def filled(device, k, v, *, counts=None, spare=0, **options):
    batch, count, heads, head_dim = k.shape
    cache = turboquant.Cache(batch, heads, head_dim, count + spare, device=device, **options)
    cache.append(on(device, k), on(device, v), counts=counts)
    return cache


def filled_over_nan(device, k, v, *, counts, bits):
    """With far more room than it needs, and NaN of every float type wherever it holds no token."""
    batch, _, heads, head_dim = k.shape
    cache = turboquant.Cache(batch, heads, head_dim, 9000, bits=bits, dtype=BF16, device=device)
    for name, array in cache.view(BF16).store.storage.items():
        if name != "counters":
            array.view(np.uint8)[...] = 0xFF
    cache.append(on(device, k), on(device, v), counts=counts)
    return cache


def both(run):
    assert_all_same(run("cuda"), run("cpu"))


def attend_on(device, q, cache, k=None, v=None, **options):
    """The output and the log-sum-exp, on the host."""
    results = turboquant.attend(
        on(device, q), cache, k=on(device, k), v=on(device, v), return_lse=True, **options
    )
    return [host(result) for result in results]


def stored(cache):
    """All that a cache holds, on the host."""
    return [
        cache.lengths,
        *(host(view).copy() for views in cache.used() for view in views.values()),
    ]


def float64_attention(q, k, v, seen=None, scale=None):
    """`seen` is how many tokens each query [batch, tokens] sees; all by default."""
    q, k, v = map(as_float64, (q, k, v))
    k, v = (side.repeat(q.shape[2] // side.shape[2], axis=2) for side in (k, v))
    scores = np.einsum("bqhd,bthd->bqht", q, k, optimize=True)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if seen is not None:
        scores = np.where(
            np.arange(k.shape[1]) < np.asarray(seen)[..., None, None], scores, -np.inf
        )
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    weights = np.exp(scores - np.nan_to_num(lse)[..., None])
    return np.einsum("bqht,bthd->bqhd", weights, v, optimize=True), lse


def exercise(gpu, bits, lengths, heads, group, count, head_dim, device):
    """Appends, attends to the whole cache, and then attends causally."""
    batch = len(lengths)
    k, v = tokens(0, batch, max(lengths), heads, head_dim)
    q = gaussian(9, batch, count, heads * group, head_dim, sigma=2)
    counts = [count - request % 3 * count // 2 for request in range(batch)]
    cache = filled(device, k, v, counts=lengths, spare=count, bits=bits)
    with planned_for(gpu, device):
        whole = attend_on(device, q[:, :3], cache, dtype=F32, scale=0.2)
        new = tokens(1, batch, count, heads, head_dim)
        causal = attend_on(device, q, cache, *new, counts=counts, dtype=F32)
    merged = turboquant.merge(
        *([on(device, a[:, 0]), on(device, b[:, 0])] for a, b in zip(whole, causal, strict=True))
    )
    return [*whole, *causal, *merged, *stored(cache), *cache.decode()]


DIGEST_CASES = {
    f"turboquant/{bits}/{name}": partial(exercise, gpu, bits, *sizes)
    for bits in FORMATS
    for name, (gpu, *sizes) in {
        "decode": (H100, [600], 8, 4, 1, 128),
        "ragged": (Gpu(90, 1), [3300, 30, 0, 70, 9, 200], 1, 8, 1, 32),
        "chunk": (Gpu(90, 2), [100, 3], 1, 3, 40, 80),
        "prompt": (Gpu(90, 2), [300, 3], 1, 4, 70, 80),
        "long chunk": (Gpu(90, 4), [600], 1, 2, 128, 128),
        "portable": (PORTABLE_ON_H100, [300, 50], 2, 2, 2, 64),
    }.items()
}


def variants(gpu):
    """Of the kernels that pools and caches share."""
    yield MERGE.variant(gpu, Element=F16)
    for form, dtype, block_tokens, tokens, has_cap in [
        (format_of(3, 80, 0, 0), F16, 48, 2, False),
        (format_of(2, 256, 0, 0), BF16, 256, 2, False),
        (format_of("qjl", 64, 0, 0), BF16, 4096, 100, False),
        (format_of(16, 40, 0, 0), F16, 17, 2, True),
        (Fp8(128), BF16, 16, 4, False),
    ]:
        target = Target(Geometry(form, 9, block_tokens, 2, 2), dtype, 0, gpu)
        few, many = (
            plans(target.geometry, Workload(1, count, 4, 256 if has_cap else 4096), gpu)
            for count in (tokens, 512)
        )
        yield target.variant(kernels.APPEND)
        yield target.variant(kernels.DEQUANTIZE)
        yield partials.variant(target, has_few_queries=tokens == 2)
        yield decode.variant(target, few.decode, 4, has_cap)
        if many.prefill:
            yield prefill.variant(target, many.prefill, 4, has_cap, dtype)
        if many.prefill and form.staged_bytes(1):
            yield prefill.expand_variant(target)
        if form.has_ring:
            yield target.variant(kernels.ADVANCE_RING)
    yield Target(Layout(1, 1, 64, 1, "qjl").geometry, BF16, 0, gpu).variant(ROTATE)
