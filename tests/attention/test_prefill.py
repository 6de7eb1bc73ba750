"""Attention for many queries: against float64, and its kernel against the twin."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_all_same, gaussian, on, planned_for, relative_error, wild
from helpers.turboquant import (
    FORMATS,
    attend_on,
    both,
    every_format,
    exercise,
    filled,
    filled_over_nan,
    float64_attention,
    stored,
    tokens,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import turboquant
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.turboquant import Layout, PromptPlan, plan

ONE_SM = Gpu(90, 1)
on_any_gpu = pytest.mark.parametrize("gpu", [H100, ONE_SM], ids=["many-sms", "one-sm"])


@pytest.mark.parametrize("gpu", [H100, ONE_SM])
def test_these_tests_take_the_prefill_kernel(gpu):
    """QJL has none: its prompts go to the decode kernel."""
    for bits in FORMATS:
        found = plan(Layout(2, 1, 32, 256, bits), 64, 4, gpu=gpu)
        assert isinstance(found, PromptPlan) == (bits != "qjl")


def test_fp16_weights_survive_beside_a_strong_sink(device):
    k, v = np.zeros((2, 1, 500, 1, 32), F16)
    k[:, 0, :, 0], v[:, 1:] = 18, 1
    q = np.ones((1, 64, 1, 32), F16)
    with planned_for(ONE_SM, device):
        output, _ = attend_on(device, q, filled(device, k, v, bits=16), scale=1, dtype=F32)
    assert relative_error(output, float64_attention(q, k, v, scale=1)[0]) < 2.0**-10


@pytest.mark.parametrize("offset", [20, 100])
def test_rounding_rotated_queries_costs_little_beside_their_codes(device, offset):
    (k, v), q = tokens(0, 1, 500, 1, 64, F32), gaussian(5, 1, 64, 4, 64)
    k, v = (k + offset * (np.arange(64) % 20 == 3)).astype(BF16), v.astype(BF16)
    cache, expected = filled(device, k, v), float64_attention(q, k, v)[0]
    from_codes = relative_error(float64_attention(q, *cache.decode())[0], expected)
    assert relative_error(attend_on(device, q, cache, dtype=F32)[0], expected) < 1.1 * from_codes


@on_any_gpu
@pytest.mark.parametrize("scale", [0, 1e-42, -0.3, 40, 1e9, -1e30])
def test_any_scale(device, gpu, scale):
    (k, v), q = tokens(0, 1, 150, 1, 32), gaussian(5, 1, 150, 1, 32)
    cache = turboquant.Cache(1, 1, 32, 150, bits=16, device=device)
    with planned_for(gpu, device):
        output, lse = attend_on(device, q, cache, k, v, scale=scale, dtype=F32)
    expected, expected_lse = float64_attention(q, k, v, np.arange(1, 151)[None], scale)
    assert relative_error(output, expected) < 2.0**-8
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-5)


@settings(max_examples=12)
@given(
    bits=st.sampled_from(FORMATS),
    before=st.integers(0, 300),
    shape=st.sampled_from([(260, 1), (90, 3), (64, 4)]),
    dtype=st.sampled_from([BF16, F16]),
    gpu=st.sampled_from([H100, ONE_SM]),
)
def test_each_query_attends_to_the_cache_as_it_then_was(device, bits, before, shape, dtype, gpu):
    count, group = shape
    k, v = tokens(0, 1, before + count, 1, 40, dtype)
    q = gaussian(5, 1, count, group, 40, dtype=dtype)
    cache = filled(device, k, v, counts=[before], bits=bits)
    with planned_for(gpu, device):
        output, lse = attend_on(device, q, cache, k[:, before:], v[:, before:], dtype=F32)
    for i in range(0, count, 13):
        then = filled("cpu", k, v, counts=[before + i + 1], bits=bits)
        expected, expected_lse = float64_attention(q[:, [i]], *then.decode())
        # Only the weights are rounded and, in a compressed cache, the rotated queries: to BF16.
        rounding = 2.0 ** (-11 if dtype == F16 and bits == 16 else -8)
        assert relative_error(output[:, [i]], expected) < 1.5 * rounding
        np.testing.assert_allclose(lse[:, [i]], expected_lse, atol=1e-5 if bits == 16 else rounding)


@every_format
@on_any_gpu
def test_a_query_is_spoiled_only_by_what_it_sees(device, bits, gpu):
    (k, v), q = tokens(0, 1, 300, 1, 32), gaussian(5, 1, 300, 1, 32)

    def run(k, v):
        with planned_for(gpu, device):
            cache = turboquant.Cache(1, 1, 32, 300, bits=bits, device=device)
            return attend_on(device, q, cache, k, v)

    clean = run(k, v)
    for side, poison, token in [(0, np.nan, 140), (1, np.inf, 140), (1, np.nan, 2)]:
        sides = [k.copy(), v.copy()]
        sides[side][:, token, :, 7] = poison
        for result, expected in zip(run(*sides), clean, strict=True):
            assert_all_same([result[:, :token]], [expected[:, :token]])
            assert np.isnan(result[:, token:].astype(F32)).all()


@pytest.mark.parametrize("bits", [4, 2])
def test_the_largest_fp16_values_stay_finite(device, bits):
    k, v = tokens(0, 1, 200, 1, 32, F16)
    cache = filled(device, k, np.copysign(F16.type(65504), v), bits=bits)
    assert np.isfinite(attend_on(device, k.repeat(2, axis=2), cache, dtype=F32)[0]).all()


@every_format
@on_any_gpu
def test_unused_memory_and_capacity_change_nothing(device, bits, gpu):
    (k, v), q = tokens(0, 3, 140, 1, 32), gaussian(5, 3, 64, 4, 32)
    dirty = filled_over_nan(device, k, v, counts=[140, 0, 21], bits=bits)
    clean = filled(device, k, v, counts=[140, 0, 21], spare=64, bits=bits)
    with planned_for(gpu, device):
        for arguments in [(), (k[:, :64], v[:, :64])]:
            assert_all_same(*(attend_on(device, q, cache, *arguments) for cache in (dirty, clean)))
        nothing = turboquant.Cache(3, 1, 32, 0, bits=bits, device=device)
        output, lse = attend_on(device, q, nothing)
    assert not output.view(np.uint16).any()
    assert (lse == -np.inf).all()


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [(32, F16), (48, BF16), (77, F16), (96, F32), (128, BF16), (144, BF16), (256, F16)],
)
def test_every_head_size(bits, head_dim, dtype):
    k, v, q = (
        wild(i, 2, 290, 1 + 2 * (i == 2), head_dim, dtype=dtype, exponents=(-5, 2))
        for i in range(3)
    )

    def run(device):
        cache = filled(device, k, v, counts=[200, 67], bits=bits, seed=7)
        with planned_for(Gpu(90, 3), device):
            return attend_on(device, q[:, 200:], cache, k[:, 200:], v[:, 200:])

    both(run)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(
    ("gpu", "lengths", "heads", "group", "count"),
    [
        (H100, [2000], 1, 4, 64),  # too few queries for so many SMs
        (H100, [0, 1, 5, 68, 127, 128, 300], 1, 5, 70),
        (Gpu(90, 12), [900], 2, 1, 300),
        (Gpu(90, 3), [0, 500, 30, 260], 2, 2, 200),
        (ONE_SM, [40], 1, 1, 700),
        (ONE_SM, [300, 67], 1, 256, 1),
    ],
)
def test_every_way_of_sharing_out(bits, gpu, lengths, heads, group, count):
    both(partial(exercise, gpu, bits, lengths, heads, group, count, 64))


@pytest.mark.gpu
@every_format
@on_any_gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_extreme_values(bits, gpu, dtype):
    k, v = tokens(0, 8, 270, 1, 32, F32)
    huge, tiny = (1e30, 1e-38) if dtype == BF16 else (15000, 1e-7)
    k[0], v[1], k[2], v[2] = k[0] * huge, v[1] * huge, k[2] * tiny, v[2] * tiny
    k[3], v[3, 30:] = k[3] * 30, -0.0
    k, v = (side.clip(-4 * huge, 4 * huge).astype(dtype) for side in (k, v))
    k[4, 50, 0, 3], v[5, 50, 0, 3], v[6, 9, 0, 0], k[7, 110, 0, 1] = np.nan, np.inf, np.nan, -np.inf
    q = gaussian(5, 8, 270, 1, 32, dtype=dtype)

    def run(device):
        cache = turboquant.Cache(8, 1, 32, 270, bits=bits, device=device)
        with planned_for(gpu, device):
            return attend_on(device, q, cache, k, v, dtype=F32, scale=-0.3)

    both(run)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("overwritten", range(3))
def test_the_output_may_overwrite_an_input(bits, overwritten):
    def run(device):
        q, k, v = inputs = [on(device, gaussian(i, 1, 400, 1, 32)) for i in range(3)]
        cache = turboquant.Cache(1, 1, 32, 400, bits=bits, device=device)
        with planned_for(ONE_SM, device):
            return [turboquant.attend(q, cache, k=k, v=v, out=inputs[overwritten]), *stored(cache)]

    both(run)


@pytest.mark.gpu
@every_format
def test_a_graph_takes_a_prompt_piece_by_piece(cp, bits):
    (k, v), q = tokens(0, 1, 70, 2, 64), gaussian(5, 1, 70, 8, 64)
    twin = turboquant.Cache(1, 2, 64, 999, bits=bits, dtype=BF16)
    cache, (gpu_q, gpu_k, gpu_v) = twin.to("cuda"), (on("cuda", x) for x in (q, k, v))
    turboquant.attend(gpu_q, twin.to("cuda"), k=gpu_k, v=gpu_v)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        outputs = [turboquant.attend(gpu_q, cache, k=gpu_k, v=gpu_v) for _ in range(2)]
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
            assert_all_same(outputs, [turboquant.attend(q, twin, k=k, v=v) for _ in range(2)])


@pytest.mark.gpu
def test_an_idle_request_takes_no_workspace(cp):
    (k, v), q = tokens(0, 2, 20000, 1, 32), gaussian(5, 2, 64, 4, 32)
    twin = filled("cpu", k, v, counts=[20000, 10], spare=64)
    cache, chunk, pool = twin.to("cuda"), (k[:, :64], v[:, :64]), cp.cuda.MemoryPool()
    with planned_for(ONE_SM, "cuda"):
        with cp.cuda.using_allocator(pool.malloc):
            found = attend_on("cuda", q, cache, *chunk, counts=[0, 64])
        assert_all_same(found, attend_on("cpu", q, twin, *chunk, counts=[0, 64]))
    assert pool.total_bytes() < k.nbytes / 10
