"""Holds the twins to what the kernels gave on an H100, on machines that have no GPU."""

import hashlib
import json
from functools import partial
from pathlib import Path

import pytest
from helpers import A100, DATA, any_tensor, host, on, planned_for, revealing_bias, wild

from metrale import gemm, nvfp4
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.gemm import FewRows, Teamwork, plan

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


PRODUCTS = [
    (H100, 1, 4096, 1024),
    (H100, 7, 130, 6416),
    (H100, 16, 6150, 528),
    (H100, 24, 464, 576),
    (H100, 70, 200, 1040),
    (H100, 64, 250, 8192),
    (Gpu(90, 2), 200, 520, 144),
    (Gpu(90, 2), 256, 768, 576),
    (A100, 1, 464, 2880),
    (A100, 70, 130, 1040),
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
}


def digest(name, device):
    return hashlib.sha256(b"".join(host(a).tobytes() for a in CASES[name](device))).hexdigest()


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_digest(device, name):
    assert digest(name, device) == json.loads(RECORD.read_text())[name]


def test_the_cases_take_every_path():
    cuts = [plan(m, n, k, gpu=gpu) for gpu, m, n, k in PRODUCTS]
    assert {cut.teamwork for cut in cuts if not isinstance(cut, FewRows)} == set(Teamwork)
    assert {cut.tokens for cut in cuts if isinstance(cut, FewRows)} == {1, 8, 16, 24, 32}


@pytest.mark.gpu
def test_recording(request):
    path = request.config.getoption("--record-digests")
    if path is None:
        pytest.skip("give --record-digests")
    digests = {name: digest(name, "cuda") for name in CASES}
    assert digests == {name: digest(name, "cpu") for name in CASES}
    Path(path).write_text(json.dumps(digests, indent=1) + "\n")
