"""Correct kernels of many kinds must pass the bounds, and planted bugs must not."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import A100, any_tensor, gaussian, on, wild
from helpers.turboquant import filled, float64_attention
from hypothesis import given
from hypothesis import strategies as st

from metrale import fp8kv, gemm, nvfp4, turboquant
from metrale.reference import H100, tensor_core_dot
from metrale.reference.floats import BF16, F16, F32
from metrale.testing import Bound, assert_within, attention_bound, compare, gemm_bound

halves = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


def product(x, w):
    return x.astype(F32) @ (w.dequantize() if isinstance(w, nvfp4.Tensor) else w.astype(F32)).T


def flash(q, k, v, *, causal=False, tile=64, bug=None):
    """An online softmax with 16-bit probabilities, float32 sums, and an inexact exponential."""
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    k, v = (
        np.tile(x, (1, 1, group, 1)) if bug == "head mapping" else x.repeat(group, 2)
        for x in (k, v)
    )
    q, k, v = (x.astype(F32).swapaxes(1, 2) for x in (q, k, v))
    queries, tokens = q.shape[2], k.shape[2]
    scale = F32.type((q.shape[-1] + 8 * (bug == "padded scale")) ** -0.5)
    seen = np.tri(queries, tokens, tokens - queries * causal + (bug == "mask off by one"), bool)
    top, total, sums = np.full((*q.shape[:3], 1), -1e30, F32), 0, 0
    for start in range(0, tokens - tile * (bug == "dropped tile"), tile):
        part = slice(start, start + tile)
        scores = np.where(seen[:, part], q @ k[:, :, part].swapaxes(2, 3) * scale, -np.inf)
        old, top = top, np.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, fading = np.exp(scores - top) * F32.type(1 + 2**-22), np.exp(old - top)
        total = total * fading + weights.sum(axis=-1, keepdims=True)
        sums = sums * (1 if bug == "no rescaling" else fading)
        sums = sums + weights.astype(dtype).astype(F32) @ v[:, :, part]
    return (sums / total).swapaxes(1, 2).astype(dtype)


def qkv(queries, tokens, dtype=BF16, seed=0, sigma=1.0, head_dim=64):
    q = gaussian(seed, 2, queries, 6, head_dim, dtype=dtype, sigma=sigma)
    return q, *(gaussian(seed + i, 2, tokens, 2, head_dim, dtype=dtype) for i in (1, 2))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_with_no_error_only_the_rounded_value_passes(dtype):
    exact = wild(0, 500, dtype=F32, exponents=(-30, 18)).astype(float)
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
    bound = Bound(exact, np.zeros(500))
    assert_within(rounded, bound)
    for way in (-np.inf, np.inf):
        with np.errstate(over="ignore"):
            neighbours = np.nextafter(rounded, np.array(way, dtype))
        assert bound.check(neighbours).outside == np.count_nonzero(neighbours != rounded)


def test_nan_never_passes_for_a_number():
    bound = Bound(np.array([1, 1, np.nan, np.nan, np.inf]), np.array([np.inf, 1, 1, 1, 1]))
    report = bound.check(np.array([np.nan, np.inf, 0, np.nan, np.inf], F32))
    assert (report.within, report.outside, report.box) == (False, 3, ((0, 3),))


def test_an_infinity_needs_the_same_one():
    bound = Bound(np.full(3, np.inf), np.full(3, np.nan))
    assert bound.check(np.float32([np.nan, -np.inf, np.inf])).box == ((0, 2),)


def test_the_report_says_when_a_verdict_would_mislead():
    x, w = gaussian(0, 2, 64), gaussian(1, 8, 64)
    widened = gemm.linear(x, w).astype(F32)
    assert "outside the bound" in (text := str(gemm_bound(x, w).check(widened)))
    assert "actual passes as bfloat16" in text
    assert not gemm_bound(x, w).check(2 * widened).notes
    x[:, :2] = 3e38
    assert "may overflow" in str(gemm_bound(x, w).check(widened * np.nan))
    x[:, 0] = np.nan
    assert "16 are NaN in float64 too" in str(gemm_bound(x, w).check(widened * np.nan))


def test_the_report():
    bound = Bound(np.full((2, 3), 8.0), np.full((2, 3), 0.25))
    actual = np.array([[8, 8, 8], [8, 9, 8.5]], F32)
    assert json.loads(json.dumps(dataclasses.asdict(bound.check(actual))))["worst_at"] == [1, 1]
    with pytest.raises(AssertionError) as caught:
        assert_within(actual, bound)
    assert str(caught.value) == (
        "2 of 6 values are outside the bound, all within [1:2, 1:3]\n"
        "  worst at [1, 1]: 9 against 8 +- 0.25, which needs 4 times its allowance\n"
        "  the allowance is 0.031 of a typical value"
    )


@given(
    dtype=st.sampled_from([BF16, F16]),
    exponents=st.sampled_from([(0, 1), (-12, 3), (-26, -12)]),
    steps=st.integers(1, 40),
    seed=st.integers(0, 1000),
)
def test_any_order_of_sums_is_within_the_bound(dtype, exponents, steps, seed):
    x, w = (wild(seed + n, n, 16 * steps, dtype=dtype, exponents=exponents) for n in (3, 20))
    bound, order = gemm_bound(x, w), np.random.RandomState(seed).permutation(16 * steps)
    terms = x.astype(F32)[:, None] * w.astype(F32)
    for gpu in H100, A100:
        assert_within(tensor_core_dot(x[:, order], w[:, order], gpu=gpu), bound)
    assert_within(np.sort(terms).cumsum(axis=-1)[..., -1], bound)
    assert_within(product(x, w).astype(dtype), bound)


def test_the_worst_sums_come_near_the_bound():
    """Each small term is just too small to move the sum."""
    x, ones = np.full((1, 4096), 2.0**-25 * 0.996, BF16), np.ones((1, 4096), BF16)
    x[0, 0] = 1
    assert 0.44 < gemm_bound(x, ones).check(tensor_core_dot(x, ones)).worst < 0.45
    x[0, 1:] *= 2
    assert 0.88 < gemm_bound(x, ones).check(x.astype(F32).cumsum(axis=1)[:, -1:]).worst < 0.89
    x[0, 1::8] *= 2  # one unit survives the cut, and is lost as each step ends in a float32
    assert 0.99 < gemm_bound(x, ones).check(tensor_core_dot(x, ones, gpu=A100)).worst <= 1


@pytest.mark.parametrize("negative", range(8))
def test_amperes_worst_sums_of_both_signs_are_within_the_bound(negative):
    x, ones = np.full((512, 8), 2.0**-24 * 0.996, BF16), np.ones((1, 4096), BF16)
    x[:, 7] *= 2
    x[:, :negative], x[0, 0] = -(2.0**-60), 1  # they count as negative, and offset nothing
    x = x.reshape(1, -1)
    assert_within(tensor_core_dot(x, ones, gpu=A100), gemm_bound(x, ones))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_other_rule_is_not_taken_for_a_bug(dtype):
    x, w = gaussian(0, 64, 2048), gaussian(1, 256, 2048)
    report = compare(*(tensor_core_dot(x, w, gpu=gpu).astype(dtype) for gpu in (A100, H100)))
    assert not report.equal
    assert not report.causes


def test_amperes_worst_sums_are_within_the_bound_of_attention():
    v = np.full((1, 4096), 2.0**-24 * 0.996, BF16)
    v[0, 1::8] *= 2
    v[0, 0], zeros = 1, np.zeros((1, 4096, 1, 1), BF16)
    output = tensor_core_dot(v, np.ones_like(v), gpu=A100).reshape(1, 1, 1, 1) / 4096
    exactly = {"probability_roundings": 0, "exp_error": 0}
    assert_within(output, attention_bound(zeros[:, :1], zeros, v.reshape(zeros.shape), **exactly))


@halves
@pytest.mark.parametrize("m", [1, 40])
def test_metrales_products_are_within_the_bound(device, dtype, m):
    x, w, bias = wild(0, m, 576, dtype=dtype), any_tensor(1, 130, 576), gaussian(2, 130, dtype=F32)
    x4, on_device = nvfp4.quantize(x), w.to(device)
    y = gemm.linear(on(device, x), on_device, bias=on(device, bias))
    assert_within(y, gemm_bound(x, on_device, bias=bias))
    assert_within(gemm.linear(x4.to(device), on_device, dtype=dtype), gemm_bound(x4, w))


@halves
def test_roundings_to_16_bits_pass_only_if_they_are_declared(dtype):
    x, w = gaussian(0, 8, 64, dtype=dtype), nvfp4.quantize(gaussian(1, 64, 64))
    parts = [product(x[:, k : k + 32], w.dequantize()[:, k : k + 32]) for k in (0, 32)]
    unscaled = product(x, nvfp4.Tensor(w.codes, w.scales, 2.0**-9)).astype(dtype)
    for option, count, y in [
        ("weight_roundings", 1, product(x, w.dequantize(dtype=dtype)).astype(dtype)),
        ("partial_roundings", 2, parts[0].astype(dtype) + parts[1].astype(dtype)),
        ("output_roundings", 2, unscaled * (w.global_scale * 2**9).astype(dtype)),
    ]:
        assert not gemm_bound(x, w).check(y)
        assert_within(y, gemm_bound(x, w, **{option: count}))


def test_a_narrow_accumulator_passes_only_if_it_is_declared():
    x, w = gaussian(0, 4, 256, dtype=F16), gaussian(1, 32, 256, dtype=F16)
    y = (x[:, None] * w).cumsum(axis=-1, dtype=F16)[..., -1]
    assert not gemm_bound(x, w).check(y)
    assert_within(y, gemm_bound(x, w, accumulator_bits=11))


@pytest.mark.parametrize(
    ("k", "dropped", "options"),
    [(512, 1, {}), (4096, 1, {}), (28672, 64, {}), (4096, 64, {"weight_roundings": 1})],
)
def test_dropped_columns_fail(k, dropped, options):
    x, w = gaussian(0, 16, k), nvfp4.quantize(gaussian(1, 32, k), recipe="modelopt")
    bound = gemm_bound(x, w, **options)
    assert_within(product(x, w).astype(BF16), bound)
    x[:, -dropped:] = 0
    assert bound.check(product(x, w).astype(BF16)).outside > 512 / 50


def test_small_bugs_in_a_product_fail():
    x, w = gaussian(0, 16, 1024), nvfp4.quantize(gaussian(1, 64, 1024))
    bound, y = gemm_bound(x, w), product(x, w)
    assert not bound.check((y.view(np.uint32) >> 16).astype(np.uint16).view(BF16))
    assert not bound.check((y * 1.005).astype(BF16))
    w.scales[37, 5] += 1
    assert bound.check(product(x, w).astype(BF16)).box[1] == (37, 38)


def test_a_product_with_nothing_in_it():
    assert_within(np.zeros((0, 3), BF16), gemm_bound(gaussian(0, 0, 16), gaussian(1, 3, 16)))
    bound = gemm_bound(gaussian(0, 2, 0), gaussian(1, 3, 0))
    assert bound.check(np.zeros((2, 3), BF16))
    assert not bound.check(np.full((2, 3), 1e-30, BF16))


def test_the_exact_attention_is_that_of_a_plain_formula():
    q, k, v = qkv(300, 310, head_dim=8)
    plain, _ = float64_attention(q, k, v, seen=np.arange(11, 311), scale=0.3)
    exact = attention_bound(q, k, v, causal=True, scale=0.3).exact
    np.testing.assert_allclose(exact, plain, atol=1e-12)


@given(
    dtype=st.sampled_from([BF16, F16, F32]),
    tokens=st.integers(5, 300),
    sigma=st.sampled_from([1e-6, 1, 8, 300]),
    tile=st.sampled_from([16, 64]),
    causal=st.booleans(),
)
def test_an_online_softmax_is_within_the_bound(dtype, tokens, sigma, tile, causal):
    q, k, v = qkv(5, tokens, dtype, tokens, sigma)
    assert_within(flash(q, k, v, causal=causal, tile=tile), attention_bound(q, k, v, causal=causal))


@pytest.mark.parametrize(
    "bug", ["head mapping", "dropped tile", "mask off by one", "no rescaling", "padded scale"]
)
@pytest.mark.parametrize("tokens", [256, 2048])
def test_bugs_in_attention_fail(bug, tokens):
    q, k, v = qkv(4, tokens, sigma=2)
    bound = attention_bound(q, k, v, causal=True)
    assert_within(flash(q, k, v, causal=True), bound)
    assert not bound.check(flash(q, k, v, causal=True, bug=bug))


def test_rounded_scores_and_queries_pass_only_if_they_are_declared():
    q, k, v = qkv(4, 40, sigma=8)
    keys, values = (x.repeat(3, axis=2).astype(F32) for x in (k, v))
    scores = np.einsum("bqhd,bthd->bqht", q.astype(F32), keys).astype(BF16).astype(F32) / 8
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    eager = np.einsum("bqht,bthd->bqhd", weights / weights.sum(axis=-1, keepdims=True), values)
    assert not attention_bound(q, k, v).check(eager)
    assert_within(eager, attention_bound(q, k, v, score_roundings=1))
    prescaled = flash((q.astype(F32) * 1.44).astype(BF16), k, v)
    assert not attention_bound(q, k, v, scale=1.44 / 8).check(prescaled)
    assert_within(prescaled, attention_bound(q, k, v, scale=1.44 / 8, query_roundings=1))


@halves
def test_metrales_attention_is_within_the_bound(device, dtype):
    (q, k, v), lengths = qkv(2, 300, dtype, sigma=3), np.array([200, 0])
    cache = filled(device, k, v, counts=lengths.tolist(), bits=16)
    mask = np.arange(300) < lengths[:, None, None, None]
    k[:, 200:], v[:, 200:] = np.nan, np.nan
    bound = attention_bound(q, k, v, mask=mask)
    assert np.isfinite(bound.error).all()
    assert_within(turboquant.attend(on(device, q), cache, dtype=F32), bound)


def test_attention_with_sinks_is_within_the_bound():
    q, sinks, pool = gaussian(0, 1, 8, 512), gaussian(1, 8, sigma=3), fp8kv.new_pool(1, 70)
    indices = np.arange(70)[None]
    fp8kv.write_entries(*pool, gaussian(2, 1, 70, 512), None, indices)
    rows = fp8kv.gather_top_k(*pool, None, indices)[0][:, :, None]
    y = fp8kv.attend(q, fp8kv.TopK(*pool, None, indices), sinks=sinks)[None]
    assert_within(y, attention_bound(q[None], rows, rows, sinks=sinks))
    assert not attention_bound(q[None], rows, rows).check(y)


def test_a_nan_that_is_seen_must_show():
    q, k, v = qkv(3, 9)
    clean = flash(q, k, v, causal=True)
    v[0, -1, 0, 5] = np.nan
    assert attention_bound(q, k, v, causal=True).check(clean).box == (
        (0, 1),
        (2, 3),
        (0, 3),
        (5, 6),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k: gemm_bound(q, k[0, 0, :, :8]), r"w has shape \(2, 8\); it must be \(2, 64\)"),
        (lambda q, k: gemm_bound(q, k[0, 0], weight_roundings=-1), "weight_roundings is -1"),
        (lambda q, k: gemm_bound(q, k[0, 0]).check(q), "actual has shape"),
        (lambda q, k: attention_bound(q[:, :, :5], k, k), "q has 5 heads"),
        (lambda q, k: attention_bound(q, k, k, mask=np.ones(4, bool)), "must broadcast to"),
        (lambda q, k: attention_bound(q, k, k, exp_error=1), "exp_error is 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*qkv(3, 9)[:2])


@pytest.fixture
def torch(torch):
    # cuBLAS may otherwise add its splits in 16 bits.
    flags = torch.backends.cuda.matmul
    names = [f"allow_{half}_reduced_precision_reduction" for half in ("bf16", "fp16")]
    before = {name: getattr(flags, name) for name in names}
    for name in names:
        setattr(flags, name, False)
    yield torch
    for name, value in before.items():
        setattr(flags, name, value)


def in_torch(torch, device, *values):
    return [
        torch.from_numpy(x.astype(F32)).to(device, getattr(torch, x.dtype.name)) for x in values
    ]


@halves
@pytest.mark.parametrize(("m", "n", "k"), [(1, 512, 4096), (129, 464, 2880)])
def test_torchs_products_are_within_the_bound(torch, device, dtype, m, n, k):
    x, w = in_torch(torch, device, gaussian(0, m, k, dtype=dtype), wild(1, n, k, dtype=dtype))
    bound = gemm_bound(x, w)
    assert_within(x @ w.T, bound)
    assert not bound.check(x[:, :-16] @ w[:, :-16].T)


@halves
@pytest.mark.parametrize(("queries", "tokens"), [(1, 2048), (200, 200)])
def test_torchs_attention_is_within_the_bound(torch, device, dtype, queries, tokens):
    q, k, v = in_torch(torch, device, *qkv(queries, tokens, dtype, sigma=2))

    def attend(k, v):
        operands = (x.transpose(1, 2) for x in (q, k, v))
        function = torch.nn.functional.scaled_dot_product_attention
        return function(*operands, is_causal=queries > 1).transpose(1, 2)

    bound = attention_bound(q, k, v, causal=True)
    assert_within(attend(*(x.repeat_interleave(3, dim=2) for x in (k, v))), bound)
    assert not bound.check(attend(*(x.repeat(1, 1, 3, 1) for x in (k, v))))


@pytest.mark.gpu
def test_cublas_in_float32_is_within_the_bound(cp):
    x, w = gaussian(0, 129, 2880, dtype=F32), nvfp4.quantize(gaussian(1, 464, 2880)).to("cuda")
    assert_within(cp.asarray(x) @ w.dequantize().T, gemm_bound(x, w))
