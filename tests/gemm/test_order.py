"""The order of sums, and that a token's bytes do not depend on the batch, the plan or the SMs."""

from functools import cache

import numpy as np
import pytest
from helpers import A100, any_tensor, assert_same_bytes, on, planned_for, revealing_bias, wild
from hypothesis import given
from hypothesis import strategies as st

from metrale import gemm, reference, runtime
from metrale.formats.weights import format_of
from metrale.gemm import on_gpu
from metrale.reference import H100, Gpu, tensor_core_dot
from metrale.reference.floats import BF16, F32, fma
from metrale.reference.gemm import Decomposition, chain_count, large_m, order, small_m
from metrale.reference.gemm.estimates import Shape

ROWS, DISTINCT_TOKENS = 200, 11
COLUMNS = {1: 400, 2: 1008, 4: 2000, 8: 2768, 16: 5904}
"""By the number of chains. The last is short in each."""


@pytest.mark.parametrize(
    ("n", "k", "count", "columns"),
    [
        (28672, 4096, 1, 4096),
        (16384, 2048, 1, 2048),
        (16383, 2048, 2, 1024),
        (8192, 28672, 2, 14336),
        (8191, 28672, 4, 7168),
        (4096, 4096, 4, 1024),
        (2880, 2880, 4, 768),
        (2048, 8192, 4, 2048),
        (2047, 8192, 8, 1024),
        (1024, 4096, 4, 1024),
        (1024, 65536, 8, 8192),
        (1023, 4096, 8, 512),
        (256, 8192, 16, 512),
        (256, 7168, 8, 896),
        (4096, 1152, 2, 640),
        (1, 513, 2, 384),
        (1, 512, 1, 512),
    ],
)
def test_the_chains_are_those_that_users_have_recorded(n, k, count, columns):
    assert (chain_count(n, k), order.chain_columns(k, count)) == (count, columns)


@given(n=st.integers(1, 1 << 16), k=st.integers(1, 1 << 16))
def test_the_chains_cover_k_and_keep_blocks_of_128_whole(n, k):
    chains = order.chains(k, chain_count(n, k))
    assert [chunk for chain in chains for chunk in chain] == list(range(-(-k // 64)))
    assert all(chain[0] % 2 == 0 for chain in chains)


@cache
def case(count, is_nvfp4=True):
    """Some tokens, and their result under a bias that shows the last bits of each column."""
    k = COLUMNS[count]
    assert chain_count(ROWS, k) == count
    x = wild(0, DISTINCT_TOKENS, k, exponents=(-4, 2))
    w = any_tensor(1, ROWS, k) if is_nvfp4 else wild(1, ROWS, k, exponents=(-4, 2))
    bias = revealing_bias(x, w)
    return x, w, bias, gemm.linear(x, w, bias=bias)


def test_the_twin_is_the_written_order_and_no_other():
    x, w, bias, _ = case(16, is_nvfp4=False)
    padded = [np.pad(each, ((0, 0), (0, 16 * 384 - each.shape[1]))) for each in (x, w)]
    c = [tensor_core_dot(*pair) for pair in zip(*(np.hsplit(a, 16) for a in padded), strict=True)]
    g = [c[i] + c[i + 1] + c[i + 2] + c[i + 3] for i in range(0, 16, 4)]
    y = reference.gemm.linear(x, w, bias=bias)

    def finished(sums):
        return fma(sums, F32.type(1), bias).astype(BF16)

    assert_same_bytes(y, finished(g[0] + g[1] + g[2] + g[3]))
    for other in sum(c), g[0] + (g[1] + (g[2] + g[3])), tensor_core_dot(*padded):
        assert np.count_nonzero(finished(other) != y) > ROWS // 10


def assert_each_token_is_itself(device, count, m, is_nvfp4=True):
    x, w, bias, expected = case(count, is_nvfp4)
    tokens = np.random.RandomState(m).randint(0, DISTINCT_TOKENS, m)
    out = on(device, np.full((m, ROWS), np.nan, BF16))
    gemm.linear(on(device, x[tokens]), on(device, w), bias=on(device, bias), out=out)
    assert_same_bytes(out, expected[tokens])


@pytest.mark.parametrize("count", COLUMNS)
def test_the_twin_ignores_the_batch_and_the_sms(count):
    for m, sms in [(1, 1), (40, 78)]:
        with planned_for(runtime.current_gpu()._replace(sms=sms), "cpu"):
            assert_each_token_is_itself("cpu", count, m)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", [H100, Gpu(90, 78), Gpu(90, 2), A100, Gpu(86, 3)], ids=str)
@pytest.mark.parametrize(("count", "is_nvfp4"), [(1, True), (4, True), (16, True), (8, False)])
def test_a_token_at_any_place_among_up_to_8192_others(gpu, count, is_nvfp4):
    with planned_for(gpu, "cuda"):
        for m in 1, 2, 9, 17, 33, 130, 1000, 8193:
            assert_each_token_is_itself("cuda", count, m, is_nvfp4)


@pytest.fixture
def force_plan(monkeypatch):
    def force(chosen):
        on_gpu.prepare.cache_clear()
        monkeypatch.setattr(on_gpu, "plan_for", lambda *_: chosen)

    yield force
    on_gpu.prepare.cache_clear()


FORMS = [(count, True) for count in COLUMNS] + [(4, False)]


def shape_of(m, count, is_nvfp4):
    return Shape(m, ROWS, COLUMNS[count], format_of(case(count, is_nvfp4)[1]).twin)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(1, 1), (2, 1), (3, 1), (2, 2)], ids=str)
@pytest.mark.parametrize(("count", "is_nvfp4"), FORMS)
def test_every_large_m_plan(force_plan, count, is_nvfp4, tile):
    candidates = large_m.candidates(shape_of(33, count, is_nvfp4), H100)
    plans = [each for each in candidates if (each.warpgroups, each.warp_tiles) == tile]
    plans += [p._replace(decomposition=Decomposition.MULTICAST) for p in plans if p.splits == 1]
    assert plans
    for chosen in plans:
        force_plan(chosen)
        # With two SMs, a block runs several tiles.
        with planned_for(Gpu(90, 2) if chosen.splits == 1 else H100, "cuda"):
            assert_each_token_is_itself("cuda", count, chosen.tokens + 5, is_nvfp4)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", [H100, Gpu(90, 4), Gpu(80, 2)], ids=str)
@pytest.mark.parametrize(("count", "is_nvfp4"), FORMS)
def test_every_small_m_plan(force_plan, count, is_nvfp4, gpu):
    for m in 1, 15, 23, 70:
        plans = list(small_m.candidates(shape_of(m, count, is_nvfp4), gpu))
        assert plans
        for chosen in plans:
            force_plan(chosen)
            with planned_for(gpu, "cuda"):
                assert_each_token_is_itself("cuda", count, m, is_nvfp4)
