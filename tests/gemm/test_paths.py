"""The plans, and each kernel variant against the twin."""

import numpy as np
import pytest
from helpers import (
    any_tensor,
    assert_is_product,
    assert_same_bytes,
    both_architectures,
    gaussian,
    on,
    planned_for,
    revealing_bias,
    wild,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from metrale import gemm, nvfp4
from metrale.formats.weights.nvfp4 import Nvfp4
from metrale.formats.weights.unquantized import unquantized
from metrale.gemm import large_m
from metrale.gemm.occupancy import occupancy
from metrale.gemm.problem import Problem
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16
from metrale.reference.formats.weights import NVFP4, UNQUANTIZED
from metrale.reference.gemm import Decomposition, LargeM, SmallM, chain_count, order, plan, plan_for
from metrale.runtime import compiler

gpus = st.builds(Gpu, st.sampled_from([80, 89, 90, 90, 120]), st.integers(1, 200))
formats = st.sampled_from([NVFP4, UNQUANTIZED])
sizes = st.integers(1, 300) | st.integers(1, 1 << 18)


@settings(max_examples=300)
@given(m=sizes, n=sizes, k=sizes, weights=formats, gpu=gpus)
def test_a_plan_follows_the_order_within_its_limits(m, n, k, weights, gpu):
    chosen = plan_for(weights, m, n, k, gpu)
    assert chosen.chains(k) == order.chains(k, chain_count(n, k))
    if isinstance(chosen, SmallM):
        parts = chosen.splits * chosen.k_warps
        assert chosen.warps <= 14
        assert chosen.stages(k) * chosen.depth * 64 * parts >= k
        assert gpu.is_hopper or chosen.splits == 1
    else:
        parts = chosen.splits * chosen.rounds
        assert gpu.is_hopper
        assert gpu.sms > 1 or chosen.decomposition == Decomposition.DATA_PARALLEL
        assert chosen.splits == 1 or chosen.splits * chosen.tiles(m, n) <= gpu.sms
        assert chosen.workspace_bytes(m, n) <= gpu.sms * 128 * 1024
    assert chosen.chain_count // parts in (1, 4, chosen.chain_count)


@settings(max_examples=300)
@given(m=st.integers(17, 9000), n=st.integers(1, 1 << 15), k=st.integers(1, 1 << 15))
def test_a_large_m_pipeline_of_16_bit_weights_has_three_stages(m, n, k):
    chosen = plan(m, n, k, nvfp4=False)
    assume(isinstance(chosen, LargeM))
    stages, _ = large_m.pipeline(Problem(m, n, k, BF16, unquantized(BF16), 0, H100), chosen)
    assert stages >= 3


@given(m=st.integers(1, 16), n=st.integers(1, 1 << 14), k=st.integers(1, 1 << 14))
def test_an_sm_fits_a_block_of_the_next_launch_but_not_two_of_one(m, n, k):
    chosen = plan(m, n, k)
    assume(chosen.blocks(n) <= H100.sms)
    share = occupancy(Problem(m, n, k, BF16, Nvfp4(), 0, H100), chosen)
    assume(share.has_spare_warps)
    at_start, working = (-(-warps // 4) * share.registers for warps in (share.warps, chosen.warps))
    assert 256 < at_start <= 288
    assert working <= 512 - 288


def assert_kernel_equals_twin(x, w):
    out = on("cuda", np.full((len(x), len(w)), np.nan, x.dtype))
    bias = revealing_bias(on("cuda", x), on("cuda", w))
    gemm.linear(on("cuda", x), on("cuda", w), bias=on("cuda", bias), out=out)
    assert_same_bytes(out, gemm.linear(x, w, bias=bias))


@pytest.mark.gpu
@both_architectures
@pytest.mark.parametrize("is_nvfp4", [True, False])
@pytest.mark.parametrize("dtype", [BF16, F16])
@settings(max_examples=15)
@given(
    m=st.integers(1, 40) | st.integers(1, 600),
    n=st.integers(1, 700),
    blocks=st.integers(1, 70) | st.integers(1, 300),
    sms=st.sampled_from([2, 5, 132]),
)
def test_kernel_equals_twin(gpu, is_nvfp4, dtype, m, n, blocks, sms):
    k = 16 * blocks
    w = any_tensor(1, n, k) if is_nvfp4 else wild(1, n, k, exponents=(-12, 0))
    with planned_for(gpu._replace(sms=sms), "cuda"):
        assert_kernel_equals_twin(wild(0, m, k, dtype=dtype), w)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "sms"), [(700, 2), (300, 132)])
def test_large_m_with_tokens_of_y_at_any_alignment(m, sms):
    gpu = Gpu(90, sms)
    assert isinstance(plan(m, 523, 1040, gpu=gpu), LargeM)
    with planned_for(gpu, "cuda"):
        assert_kernel_equals_twin(wild(0, m, 1040), any_tensor(1, 523, 1040))


@pytest.mark.gpu
@both_architectures
@pytest.mark.parametrize(
    ("m", "n", "k", "kind"),
    [
        (1, 70000, 65536, "nvfp4"),
        (40, 70000, 65536, "nvfp4"),
        (2, 40000, 65536, "bf16"),
        (40, 40000, 65536, "bf16"),
        (70000, 40, 32768, "nvfp4"),
        (70000, 40, 32768, "w4a4"),
        (40000, 70008, 32, "nvfp4"),
        (2200000, 8, 16, "nvfp4"),
    ],
)
def test_sizes_past_two_to_the_31(cp, gpu, m, n, k, kind):
    if cp.cuda.Device().mem_info[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")

    def repeated(seed, rows):
        """Row i is row i % 61 of a small matrix, so a wrapped offset finds other values."""
        small = gaussian(seed, 61, k)
        return small, cp.asarray(small.view(np.uint16))[cp.arange(rows) % 61].view(BF16)

    (small_x, x), (small_w, w) = repeated(0, m), repeated(1, n)
    rule = {"recipe": "modelopt", "amax": 6}
    if kind != "bf16":
        small_w, w = nvfp4.quantize(small_w, **rule), nvfp4.quantize(w, **rule)
        assert_same_bytes(w[n - 1], small_w[(n - 1) % 61])
    options = {"x_recipe": "modelopt", "x_amax": 6} if kind == "w4a4" else {}
    with planned_for(gpu, "cuda"):
        y = gemm.linear(x, w, **options).view(np.uint16)

    corner = y[:61, :61]
    small_x = nvfp4.quantize(small_x, **rule) if options else small_x
    assert_is_product(corner.get().view(BF16), small_x[: len(corner)], small_w[: corner.shape[1]])
    expected = corner[:, cp.arange(n) % 61]
    for start in range(0, m, 1 << 28 if n < 100 else 4096):
        part = y[start : start + (1 << 28 if n < 100 else 4096)]
        assert (part == expected[cp.arange(start, start + len(part)) % 61]).all()
    del x, w, y, corner, part
    cp.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "n", "k", "dtype", "scale"),
    [
        ("modelopt", 70, 16, BF16, None),
        ("compressed-tensors", 200, 8192, F16, 700),
        ("torchao", 4100, 1040, BF16, 0.01),
        ("single-level", 64, 4112, F16, None),
        ("search", 6144, 592, BF16, 0.02),
    ],
)
def test_one_token_is_quantised_inside_the_product(recipe, n, k, dtype, scale):
    x, w = wild(0, 1, k, dtype=dtype, exponents=(-4, 2)), any_tensor(1, n, k)
    scale = scale and np.array(scale, np.float32)

    def run(device):
        given = {"x_recipe": recipe, "x_global_scale": on(device, scale)}
        return gemm.linear(on(device, x), on(device, w), **given)

    assert_same_bytes(run("cuda"), run("cpu"))


@pytest.mark.gpu
def test_two_blocks_to_an_sm():
    gpu, x, w = Gpu(90, 4), gaussian(0, 32, 4096), any_tensor(1, 2350, 4096)
    chosen = plan(32, 2350, 4096, gpu=gpu)
    assert chosen.tiles(32, 2350) > gpu.sms
    assert chosen.registers.blocks_per_sm == 2
    with planned_for(gpu, "cuda"):
        assert_same_bytes(gemm.linear(on("cuda", x), on("cuda", w)), gemm.linear(x, w))


@pytest.mark.gpu
def test_a_new_number_of_tokens_needs_no_compile(cp, monkeypatch):
    w, x = nvfp4.quantize(cp.zeros((300, 2048), BF16)), cp.zeros((16, 2048), BF16)
    gemm.linear(x[:1], w)
    monkeypatch.setattr(compiler, "cubin", lambda *_: pytest.fail("compiled again"))
    for m in range(2, 17):
        assert gemm.linear(x[:m], w).shape == (m, 300)
