"""Attention over each format, against float64."""

import numpy as np
import pytest
from helpers import DATA, assert_all_same, assert_same_bytes, gaussian, host, on, relative_error
from helpers.turboquant import (
    FORMATS,
    attend_on,
    code_formats,
    every_format,
    filled,
    filled_over_nan,
    float64_attention,
    stored,
    tokens,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import turboquant
from metrale.reference.floats import BF16, F16, F32

ROUNDING = 2.0**-7  # of the rotated query, the weights and the output to BF16, with room


def assert_attends_to_what_is_stored(device, q, cache, **options):
    output, lse = attend_on(device, q, cache, **options)
    expected, expected_lse = float64_attention(
        q, *cache.decode(), cache.lengths[:, None], **options
    )
    assert output.dtype == q.dtype
    assert np.linalg.norm(output.astype(float) - expected) <= ROUNDING * np.linalg.norm(expected)
    np.testing.assert_allclose(lse, expected_lse, atol=0.02)


@given(
    bits=st.sampled_from(FORMATS),
    lengths=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    head_dim=st.sampled_from([32, 72, 128]),
    group=st.sampled_from([1, 5]),
    dtype=st.sampled_from([BF16, F32]),
)
def test_ragged_requests(device, bits, lengths, head_dim, group, dtype):
    k, v = tokens(0, len(lengths), max(lengths), 2, head_dim, dtype)
    q = gaussian(5, len(lengths), 2, 2 * group, head_dim, dtype=dtype)
    assert_attends_to_what_is_stored(device, q, filled(device, k, v, counts=lengths, bits=bits))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4096, 5000])
def test_thousands_of_queries_on_one_token(cp, count):
    k, v = tokens(0, 1, 1, 8, 128, BF16)
    output = turboquant.attend(cp.zeros((1, count, 32, 128), BF16), filled("cuda", k, v, bits=16))
    assert_same_bytes(output, v.repeat(count, axis=1).repeat(4, axis=2))


@every_format
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_nine_heads_on_three(device, bits, dtype):
    cache = filled(device, *tokens(0, 1, 700, 3, 96, dtype), bits=bits)
    q = gaussian(5, 1, 1, 9, 96, dtype=dtype)
    assert_attends_to_what_is_stored(device, q, cache, scale=0.2)


@every_format
def test_no_tokens_give_zeros_and_minus_infinity(device, bits):
    cache = turboquant.Cache(2, 1, 64, 0, bits=bits, device=device)
    output, lse = attend_on(device, gaussian(0, 2, 1, 4, 64), cache)
    assert not output.view(np.uint16).any()
    assert (lse == -np.inf).all()
    none = gaussian(0, 2, 0, 1, 64)
    assert [a.shape for a in attend_on(device, none, cache, none, none)] == [none.shape, (2, 0, 1)]


@pytest.mark.parametrize("bits", [4, 16])
def test_one_token_gives_its_value(device, bits):
    k, v = tokens(0, 1, 1, 2, 64)
    assert_same_bytes(attend_on(device, k, filled(device, k, v, bits=bits))[0], v)


@every_format
def test_a_chunk_is_decoding_token_by_token(device, bits):
    (k, v), q = tokens(0, 2, 140, 1, 32), gaussian(5, 2, 75, 3, 32, sigma=2)
    whole = filled(device, k, v, counts=[65, 2], bits=bits)
    stepped = whole.to(device)
    k, v, counts = k[:, 65:], v[:, 65:], np.array([75, 70])
    output, lse = attend_on(device, q, whole, k, v, counts=counts.tolist(), dtype=F32)
    for i in range(75):
        one, taken = np.s_[:, i : i + 1], (i < counts).astype(int).tolist()
        step = attend_on(device, q[one], stepped, k[one], v[one], counts=taken, dtype=F32)
        assert_all_same([output[one], lse[one]], step)
    assert not output[1, 70:].any()
    assert_all_same(stored(whole), stored(stepped))


@every_format
@pytest.mark.parametrize("poison", [1e4, np.inf, np.nan])
def test_no_query_sees_a_later_token(device, bits, poison):
    """Token 49 shares its group with the 13 before it, and its tile of queries too."""
    (k, v), q = tokens(0, 1, 140, 1, 64), gaussian(5, 1, 140, 1, 64)

    def run(k, v):
        return attend_on(device, q, turboquant.Cache(1, 1, 64, 140, bits=bits, device=device), k, v)

    clean = run(k, v)
    for side in range(2):
        sides = [k.copy(), v.copy()]
        sides[side][:, 49:, :, 7] = poison
        output, lse = run(*sides)
        assert_all_same([output[:, :49], lse[:, :49]], [result[:, :49] for result in clean])
    assert (output[:, 49:] != clean[0][:, 49:]).any(axis=-1).all()


@every_format
def test_unused_memory_and_capacity_change_nothing(device, bits):
    (k, v), q = tokens(0, 3, 110, 2, 64), gaussian(5, 3, 9, 8, 64)
    dirty = filled_over_nan(device, k, v, counts=[110, 0, 21], bits=bits)
    clean = filled(device, k, v, counts=[110, 0, 21], spare=9, bits=bits)
    for arguments in [(), (k[:, :9], v[:, :9])]:
        assert_all_same(*(attend_on(device, q, cache, *arguments) for cache in (dirty, clean)))


def attention_error(device, q, k, v, bits):
    output, _ = attend_on(device, q, filled(device, k, v, bits=bits), dtype=F32)
    return relative_error(output, float64_attention(q, k, v)[0])


@code_formats
def test_outlier_channels_cost_little(device, bits):
    (k, v), q = tokens(0, 1, 1000, 1, 128, F32), gaussian(5, 1, 4, 4, 128)
    shifted = k + 100 * np.isin(np.arange(128), [3, 40, 77, 126]).astype(F32)
    usual, found = (
        attention_error(device, q, x.astype(BF16), v.astype(BF16), bits) for x in (k, shifted)
    )
    assert usual < {4: 0.15, 3: 0.28, 2: 0.5}[bits]
    assert found < 1.1 * usual


@pytest.mark.parametrize("layer", [5, 20])
def test_attention_error_on_real_keys(device, layer):
    with np.load(DATA / "smollm2_attention.npz") as recorded:
        q, k, v = (recorded[f"{name}{layer}"].view(BF16) for name in "qkv")
    errors = {bits: attention_error(device, q, k, v, bits) for bits in FORMATS}
    assert errors[16] < 2.0**-9
    assert errors[4] < 0.08
    assert errors[4] < errors[3] < errors[2] < errors["qjl"]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_merged_shards_are_the_whole_context(device, dtype):
    (k, v), q = tokens(0, 2, 300, 2, 80), gaussian(5, 2, 3, 4, 80, sigma=3)
    shards = [
        filled(device, k[:, a:b], v[:, a:b], bits=16) for a, b in [(0, 90), (90, 90), (90, 300)]
    ]
    parts = [turboquant.attend(on(device, q), s, return_lse=True, dtype=dtype) for s in shards]
    parts[1][0][...] = on(device, np.full(q.shape, np.nan, dtype))  # as other libraries leave it
    output, lse = turboquant.merge(*zip(*parts, strict=True))
    expected, expected_lse = float64_attention(q, k, v)
    assert output.dtype == dtype
    assert relative_error(output, expected) < ROUNDING / 2
    np.testing.assert_allclose(host(lse), expected_lse, atol=1e-5)

    output, lse = turboquant.merge([parts[1][0]], [parts[1][1]], dtype=F16)
    assert not host(output).any()
    assert (host(lse) == -np.inf).all()


@given(seed=st.integers(0, 99), parts=st.integers(1, 40), sigma=st.sampled_from([0.1, 10, 1000]))
def test_a_merge_is_a_softmax_of_the_parts(device, seed, parts, sigma):
    outputs, lses = (
        gaussian(seed, parts, 3, 5, dtype=F32),
        gaussian(seed + 1, parts, 3, dtype=F32, sigma=sigma),
    )
    output, lse = turboquant.merge(on(device, outputs), on(device, lses))
    expected_lse = np.logaddexp.reduce(lses.astype(float))
    expected = np.einsum("pq,pqd->qd", np.exp(lses - expected_lse), outputs)
    np.testing.assert_allclose(host(lse), expected_lse, rtol=3e-7, atol=1e-6)
    np.testing.assert_allclose(host(output), expected, atol=1e-6 * (1 + sigma))


@pytest.mark.parametrize("bits", [4, "qjl", 16])
def test_views_and_out(device, bits):
    fused = gaussian(0, 2, 90, 8, 128)
    copies = [
        np.ascontiguousarray(x)
        for x in (fused[:, ::-1, :4, ::2], *(fused[:, :, i : i + 2, 1:65] for i in (4, 6)))
    ]

    def run(q, k, v, out=None):
        cache = turboquant.Cache(2, 2, 64, 90, bits=bits, device=device)
        return [turboquant.attend(q, cache, k=k, v=v, out=out), *stored(cache)]

    expected, fused = run(*(on(device, x) for x in copies)), on(device, fused)
    out = on(device, np.zeros((64, 4, 90, 2), BF16)).T
    assert_all_same(
        run(fused[:, ::-1, :4, ::2], fused[:, :, 4:6, 1:65], fused[:, :, 6:, 1:65], out), expected
    )
    assert_same_bytes(out, expected[0])

    # The output may overwrite any input.
    expected = run(*(on(device, x) for x in (copies[1], *copies[1:])))
    for index in range(3):
        inputs = [on(device, x.copy()) for x in (copies[1], *copies[1:])]
        assert_all_same(run(*inputs, out=inputs[index]), expected)


def test_a_scale_may_be_any_kind_of_number():
    k, v = tokens(0, 1, 9, 1, 32)
    cache = filled("cpu", k, v)
    for scale in (2, np.array(2.0), BF16.type(2)):
        assert_all_same(*(attend_on("cpu", k, cache, scale=each) for each in (scale, 2.0)))


def test_bad_arguments_are_refused():
    k, v = tokens(0, 1, 2, 2, 32)
    cache, lse = filled("cpu", k, v, spare=9), np.zeros((1, 2, 2), F32)
    for call, error, words in [
        (
            lambda: turboquant.attend(gaussian(0, 1, 1, 3, 32), cache),
            ValueError,
            "multiple of the 2",
        ),
        (lambda: turboquant.attend(k[0], cache), ValueError, "batch, tokens, heads, head_dim"),
        (lambda: turboquant.attend(k.view(np.uint16), cache), TypeError, "BF16 bits"),
        (lambda: turboquant.attend(k, cache, k=k), TypeError, "v is a NoneType"),
        (lambda: turboquant.attend(k, cache, counts=[1]), ValueError, "without k and v"),
        (lambda: turboquant.attend(k, cache, scale=np.nan), ValueError, "scale"),
        (lambda: turboquant.attend(k, cache, out=k[:, :1]), ValueError, "out has shape"),
        (lambda: turboquant.attend(k, k), TypeError, "must be a Cache"),
        (lambda: turboquant.merge([], []), ValueError, "empty"),
        (lambda: turboquant.merge([k, k], [lse]), ValueError, "lses has shape"),
        (lambda: turboquant.merge([k, k[:, :1]], [lse, lse]), ValueError, r"outputs\[1\]"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert cache.lengths.tolist() == [2]
