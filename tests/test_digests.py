"""Holds the twins to what the kernels gave on an H100, on machines that have no GPU."""

import hashlib
import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import helpers.decode
import helpers.fp8kv
import helpers.paged
import helpers.turboquant
import numpy as np
import pytest
from helpers import DATA, PORTABLE_ON_H100, any_tensor, host, on, planned_for, revealing_bias, wild
from helpers.moe import cancelling_layer, choices, doubled, forward_on

from metrale import gemm, moe, nvfp4, reference, runtime
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.formats.weights import NVFP4
from metrale.reference.gemm import Decomposition, SmallM, plan
from metrale.reference.moe.sizes import Sizes

RECORD = DATA / "h100_digests.json"


def quantized(recipe, dtype, device):
    x = wild(0, 70, 208, dtype=dtype)
    x[3, 5] = float("nan")
    w = nvfp4.quantize(on(device, x), recipe=recipe)
    return [w.codes, w.scales, w.global_scale, w.dequantize(dtype=dtype)]


def rearranged(device):
    w = on(device, any_tensor(0, 130, 80))
    swizzled = nvfp4.swizzle_scales(w.scales)
    return [swizzled, nvfp4.unswizzle_scales(swizzled, (130, 5)), nvfp4.transpose(w[7:99].codes)]


def product(gpu, m, n, k, kind, dtype, device):
    x = on(device, wild(0, m, k, dtype=dtype, exponents=(-4, 2)))
    w = on(device, wild(1, n, k, exponents=(-8, 0)) if kind == "bf16" else any_tensor(1, n, k))
    recipe = "modelopt" if kind == "w4a4" else None
    with planned_for(gpu, device):
        bias = on(device, revealing_bias(x, w, x_recipe=recipe))
        return [gemm.linear(x, w, bias=bias, x_recipe=recipe)]


def mixture(gpu, tokens, top_k, count, kind, device):
    experts = cancelling_layer(count, 1632, 288, gated=kind != "ungated", is_nvfp4=kind != "bf16")
    x = doubled(wild(0, tokens, 816, exponents=(-4, 2)))
    with planned_for(gpu, device):
        y = host(forward_on(device, x, experts, *choices(0, tokens, top_k, count)))
    assert np.isfinite(y).all()
    assert np.count_nonzero(y) > y.size / 2
    return [y]


def routed(scoring, device):
    logits, bias = on(device, wild(0, 9, 96, exponents=(0, 4))), on(device, wild(1, 96, dtype=F32))
    ids, weights = moe.route(logits, 6, scoring=scoring, bias=bias, groups=8, kept_groups=3)
    return [ids, weights, *moe.sort(ids, 40, first_id=20)]


MIXTURES = [
    (H100, 1, 6, 4),
    (H100, 1, 40, 4),
    (H100, 9, 3, 9),
    (H100, 18, 4, 9),
    (Gpu(90, 2), 11, 5, 9),
    (Gpu(90, 2), 17, 4, 9),
    (Gpu(90, 2), 170, 2, 3),
    (PORTABLE_ON_H100, 1, 6, 4),
    (PORTABLE_ON_H100, 40, 2, 3),
]
PRODUCTS = [
    (H100, 1, 4096, 1024),
    (H100, 7, 130, 6416),
    (H100, 16, 6150, 528),
    (H100, 24, 464, 576),
    (H100, 70, 200, 1040),
    (Gpu(90, 8), 128, 128, 2048),
    (Gpu(90, 8), 64, 250, 8192),
    (Gpu(90, 2), 256, 512, 2048),
    (Gpu(90, 2), 200, 520, 144),
    (Gpu(90, 2), 256, 768, 576),
    (PORTABLE_ON_H100, 1, 464, 2880),
    (PORTABLE_ON_H100, 70, 130, 1040),
]
CASES = {
    **{
        f"quantize/{recipe}/{dtype}": partial(quantized, recipe, dtype)
        for recipe in nvfp4.RECIPES
        for dtype in (BF16, F16, F32)
    },
    "rearrange": rearranged,
    **{
        f"linear/sm{gpu.arch}x{gpu.sms}/m{m}/n{n}/k{k}/{kind}/{dtype}": partial(
            product, gpu, m, n, k, kind, dtype
        )
        for gpu, m, n, k in PRODUCTS
        for kind, dtype in [("w4a16", BF16), ("w4a4", F16), ("bf16", BF16)]
    },
    **{
        f"moe/sm{gpu.arch}x{gpu.sms}/t{tokens}/top{top_k}/e{count}/{kind}": partial(
            mixture, gpu, tokens, top_k, count, kind
        )
        for gpu, tokens, top_k, count in MIXTURES
        for kind in ("gated", "ungated", "bf16")
    },
    **{f"route/{name}": partial(routed, name) for name in reference.moe.routing.SCORINGS},
    **helpers.turboquant.DIGEST_CASES,
    **helpers.paged.DIGEST_CASES,
    **helpers.fp8kv.DIGEST_CASES,
    **helpers.decode.DIGEST_CASES,
}


def digest(name, device):
    with runtime.assume(H100) if device == "cpu" else nullcontext():  # whatever card is here
        results = CASES[name](device)
    return hashlib.sha256(b"".join(host(a).tobytes() for a in results)).hexdigest()


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_digest(device, name):
    assert digest(name, device) == json.loads(RECORD.read_text())[name]


def test_the_cases_take_every_path():
    plans = [plan(m, n, k, gpu=gpu) for gpu, m, n, k in PRODUCTS]
    assert {each.decomposition for each in plans if not isinstance(each, SmallM)} == set(
        Decomposition
    )
    assert {each.tokens for each in plans if isinstance(each, SmallM)} == {1, 8, 16, 24, 32}


def test_the_mixtures_take_every_path():
    plans = [
        reference.moe.plan(tokens, top_k, Sizes(count, 1632, 288, True, NVFP4), gpu=gpu)
        for gpu, tokens, top_k, count in MIXTURES
    ]
    assert {each.sorts for each in plans} == {False, True}
    assert {each.up.tokens for each in plans} == {1, 8, 16, 32, 128}


@pytest.mark.gpu
def test_recording(request):
    path = request.config.getoption("--record-digests")
    if path is None:
        pytest.skip("give --record-digests")
    digests = {name: digest(name, "cuda") for name in CASES}
    assert digests == {name: digest(name, "cpu") for name in CASES}
    Path(path).write_text(json.dumps(digests, indent=1) + "\n")
