"""The decoder's stages and blocks, against float64. The digests hold the kernels' bytes."""

import numpy as np
import pytest
from helpers import (
    as_float64,
    assert_all_same,
    assert_same_bytes,
    gaussian,
    host,
    on,
    relative_error,
)
from helpers.decode import (
    attention_weights,
    float64_block,
    gains,
    mlp_weights,
    normed,
    projected,
    quantized,
)
from helpers.turboquant import stored
from hypothesis import given
from hypothesis import strategies as st

from metrale import decode, gemm, nvfp4, reference, turboquant
from metrale.reference.floats import BF16, F16, F32

ROUNDING = 2.0**-8


@given(width=st.sampled_from([1, 7, 64, 576, 5000]), dtype=st.sampled_from([BF16, F16]))
def test_rms_norm(device, width, dtype):
    x, weight = gaussian(0, 2, 3, width, dtype=dtype, sigma=50), gains(1, width)
    y = decode.rms_norm(on(device, x), on(device, weight), eps=0.5)
    np.testing.assert_allclose(as_float64(y), normed(as_float64(x), weight, 0.5), rtol=ROUNDING)


@pytest.mark.parametrize("is_nvfp4", [False, True])
@pytest.mark.parametrize(("has_extras", "has_rope"), [(False, True), (True, True), (True, False)])
def test_attention_from_a_prompt_and_by_steps(device, is_nvfp4, has_extras, has_rope):
    weights = attention_weights(96, 4, 2, 32, has_extras)
    weights = quantized(weights) if is_nvfp4 else weights
    block, x = decode.Attention(**weights).to(device), gaussian(0, 3, 9, 96)
    cache = turboquant.Cache(3, 2, 32, 9, bits=16, device=device)
    rope = decode.rope_tables(9, 32, device=device) if has_rope else None
    steps = [x[:, :7], x[:, 7], x[:, 8]]
    ys = [decode.attention(on(device, s), block, cache, rope=rope, residual=None) for s in steps]
    y = np.concatenate([host(each).reshape(3, -1, 96) for each in ys], axis=1)
    assert relative_error(y, float64_block(as_float64(x), weights, has_rope)) < 2 * ROUNDING
    assert cache.lengths.tolist() == [9] * 3


def test_requests_have_their_own_positions(device):
    block = decode.Attention(**attention_weights(64, 2, 1, 32)).to(device)
    rope, x = decode.rope_tables(8, 32, device=device), on(device, gaussian(0, 2, 64))
    both, alone = (turboquant.Cache(n, 1, 32, 8, bits=16, device=device) for n in (2, 1))
    earlier = on(device, gaussian(1, 2, 5, 1, 32))
    both.append(earlier, earlier, counts=[0, 5])
    alone.append(earlier[1:], earlier[1:])
    y = decode.attention(x, block, both, rope=rope)
    assert_same_bytes(y[1:], decode.attention(x[1:], block, alone, rope=rope))


@given(
    tokens=st.sampled_from([0, 1, 16, 24, 70]),
    inner=st.sampled_from([48, 50]),
    has_extras=st.booleans(),
)
def test_the_mlp_and_its_residuals(device, tokens, inner, has_extras):
    weights = mlp_weights(72, inner, has_extras)
    block, (x, other) = decode.Mlp(**weights).to(device), gaussian(0, 2, tokens, 72)
    gate, up = (
        projected(normed(as_float64(x), weights["norm"]), weights, k) for k in ("gate", "up")
    )
    expected = projected(gate / (1 + np.exp(-gate)) * up, weights, "down") * weights["factor"]
    for residual, added in [(None, 0 * x), (True, x), (on(device, other), other)]:
        y, whole = decode.mlp(on(device, x), block, residual=residual), expected + as_float64(added)
        assert np.linalg.norm(as_float64(y) - whole) <= 2 * ROUNDING * np.linalg.norm(whole)
    in_place = on(device, x.copy())
    assert decode.mlp(in_place, block, out=in_place) is in_place
    assert_same_bytes(in_place, decode.mlp(on(device, x), block))


def test_head_major_weights_with_nan_in_their_padding():
    weights = attention_weights(40, 4, 2, 36, False)
    stacks = [weights[key].reshape(-1, 36, 40) for key in "qkv"]
    stacks.append(weights["o"].reshape(40, 4, 36).swapaxes(0, 1))
    padded = (
        np.pad(s.astype(F32), [(0, 0), (0, 4), (0, 8)], constant_values=np.nan) for s in stacks
    )
    for key, w in zip("qkvo", decode.from_head_major(*padded, hidden=40, head_dim=36), strict=True):
        assert_same_bytes(w, weights[key])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [1, 8, 0, 4, 2, 0, 1]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 0, 1]),
        ({"temperature": 1, "top_k": 3}, [0, 8, 0, 4, 2, 0, 0]),
        ({"temperature": 1, "top_k": 4}, [1, 8, 0, 4, 2, 0, 1]),
        ({"temperature": 1, "top_p": 0.6}, [0, 8, 0, 4, 0, 0, 0]),
        ({"temperature": 1, "top_p": 1e-30}, [0, 1, 0, 0, 0, 0, 0]),
        ({}, [0, 1, 0, 0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [F16, F32])
def test_samples_follow_the_distribution(device, options, expected, dtype):
    logits = np.array([0, 3, -np.inf, 2, 1, np.nan, 0]) * np.log(2)
    ids = host(decode.sample(on(device, np.tile(logits, (1000, 1)).astype(dtype)), **options))
    shares, expected = np.bincount(ids, minlength=7) / 1000, np.divide(expected, sum(expected))
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 1000)).all()


def test_float32_logits_keep_their_last_bits(device):
    logits = np.full((200, 3000), 9, F32) + np.arange(3000, dtype=F32) * 2.0**-20
    assert set(host(decode.sample(on(device, logits)))) == {2999}
    assert set(host(decode.sample(on(device, logits), temperature=1, top_k=2))) == {2998, 2999}


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_nothing_to_choose_gives_no_token(device, dtype, temperature):
    nan, inf = np.nan, np.inf
    logits = np.array([[nan] * 3, [-inf] * 3, [nan, -inf, nan], [nan, -inf, -9], [0, inf, inf]])
    ids = decode.sample(on(device, logits.astype(dtype)), temperature=temperature)
    assert host(ids).tolist() == [-1, -1, -1, 2, 1]


def test_an_id_past_the_table_is_never_zeros(device):
    table, ids = gaussian(0, 5, 8), np.array([4, -1, 5, 1 << 40])
    expected = reference.decode.embed(ids, table)
    assert_same_bytes(expected[:2], np.stack([table[4], np.zeros(8, BF16)]))
    assert np.isnan(expected[2:]).all()
    if device == "cpu":
        with pytest.raises(ValueError, match="ids has 5, but the table has 5 rows"):
            decode.embed(ids[:3], table)
    else:
        assert_same_bytes(decode.embed(on(device, ids), on(device, table)), expected)


def test_the_seed_and_the_position_change_the_draw(device):
    def draws(seed, position):
        logits, positions = on(device, np.zeros((8, 999), BF16)), on(device, np.full(8, position))
        return tuple(host(decode.sample(logits, temperature=1, seed=seed, positions=positions)))

    assert len({draws(0, 0), draws(0, 1), draws(1, 0), draws(0, 0)}) == 3


def test_a_position_outside_the_tables_gives_nan(device):
    qkv, rope = on(device, gaussian(0, 2, 3, 24)), decode.rope_tables(4, 8, device=device)
    q, _, v = decode.split_heads(qkv, 1, 1, rope=rope, starts=on(device, np.array([-1, 2])))
    assert np.isnan(host(q)).all(axis=(2, 3)).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert_same_bytes(host(v)[:, :, 0], host(qkv)[..., 16:])


def test_bad_arguments_are_refused():
    weights, x = attention_weights(64, 2, 1, 32), gaussian(0, 1, 64)
    block, cache = decode.Attention(**weights), turboquant.Cache(1, 1, 32, 8)
    short, mixed = decode.rope_tables(7, 32), weights | {"k": quantized(weights)["k"]}
    for call, error, words in [
        (lambda: decode.Attention(**weights | {"heads": 3}), ValueError, "must be 3 heads"),
        (lambda: decode.Attention(**mixed), TypeError, "q, k, v must have the same format"),
        (lambda: decode.Attention(**weights | {"o_bias": x}), ValueError, "o_bias has shape"),
        (lambda: decode.attention(x, block, cache, rope=short), ValueError, "room for 8"),
        (lambda: decode.attention(x[:, :9], block, cache), ValueError, "x has shape"),
        (lambda: decode.attention(x, block, cache, residual=x[0]), ValueError, "residual"),
        (lambda: decode.attention(x, block, cache, out=x[0]), ValueError, "out has shape"),
        (lambda: decode.mlp(x, block), TypeError, "must be a Mlp"),
        (lambda: decode.rope_tables(4, 33), ValueError, "even"),
        (lambda: decode.rope_tables(4, 8, scaling={"type": "dynamic"}), ValueError, "'dynamic'"),
        (lambda: decode.sample(x, top_p=0), ValueError, "top_p"),
        (lambda: decode.gate(x, run=5), ValueError, "whole runs"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not cache.lengths.any()


@pytest.mark.gpu
@pytest.mark.parametrize("is_nvfp4", [False, True])
@pytest.mark.parametrize(("hidden", "dtype"), [(16, BF16), (592, F16), (4112, BF16), (8192, BF16)])
def test_one_token_with_its_norm_inside_the_product(hidden, dtype, is_nvfp4):
    weights = mlp_weights(hidden, 96)
    block = decode.Mlp(**quantized(weights) if is_nvfp4 else weights)
    x = gaussian(0, 1, hidden, dtype=dtype, sigma=9)
    assert_same_bytes(decode.mlp(on("cuda", x), block.to("cuda")), decode.mlp(x, block))


@pytest.mark.parametrize(
    ("hidden", "heads", "head_dim", "has_rope", "is_nvfp4", "dtype"),
    [
        (64, 2, 32, True, False, BF16),
        (592, 6, 96, True, True, F16),
        (2048, 16, 128, True, True, BF16),
        (4112, 4, 64, False, False, BF16),
    ],
)
def test_rope_inside_the_product_gives_the_stages_bytes(
    device, hidden, heads, head_dim, has_rope, is_nvfp4, dtype
):
    weights = attention_weights(hidden, heads, 2, head_dim, has_extras=False)
    weights = quantized(weights) if is_nvfp4 else weights
    block = decode.Attention(**weights).to(device)
    qkv = (nvfp4.concatenate if is_nvfp4 else np.concatenate)([weights[key] for key in "qkv"])
    cache, staged = (
        turboquant.Cache(1, 2, head_dim, 5, bits=16, device=d) for d in (device, "cpu")
    )
    rope, host_rope = (
        decode.rope_tables(5, head_dim, device=d) if has_rope else None for d in (device, "cpu")
    )
    for seed, tokens in enumerate([1, 3, 1]):
        x, starts = gaussian(seed, 1, tokens, hidden, dtype=dtype), staged.lengths
        product = gemm.linear(decode.rms_norm(x, weights["norm"]), qkv)
        options = {"rope": host_rope, "starts": starts} if has_rope else {}
        q, k, v = decode.split_heads(product, heads, 2, **options)
        attended = turboquant.attend(q, staged, k=k, v=v).reshape(1, tokens, -1)
        y = decode.attention(on(device, x), block, cache, rope=rope, residual=None)
        assert_same_bytes(y, gemm.linear(attended, weights["o"]))
    assert_all_same(stored(cache), stored(staged))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "has_extras", "requests"), [(2, True, "0, 1"), (1, False, "0")])
def test_replayed_steps_stop_at_the_capacity(cp, batch, has_extras, requests):
    block = decode.Attention(**attention_weights(64, 5, 1, 32, has_extras))
    x = gaussian(0, batch, 64)
    twin, cache = (turboquant.Cache(batch, 1, 32, 4, bits=16, device=d) for d in ("cpu", "cuda"))
    rope, moved = decode.rope_tables(4, 32), block.to("cuda")
    given, tables = on("cuda", x), [on("cuda", table) for table in rope]
    with cp.cuda.Stream() as stream:
        decode.attention(given, moved, cache, rope=tables)
        stream.begin_capture()
        y = decode.attention(given, moved, cache, rope=tables)
        graph = stream.end_capture()
        decode.attention(x, block, twin, rope=rope)
        for _ in range(3):
            graph.launch()
            assert_same_bytes(y, decode.attention(x, block, twin, rope=rope))
        graph.launch()
        with pytest.raises(ValueError, match=f"request {requests} was dropped"):
            _ = cache.lengths
        assert cache.lengths.tolist() == [4] * batch
        for found, expected in zip(cache.decode(), twin.decode(), strict=True):
            assert_same_bytes(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@given(
    size=st.sampled_from([2, 9, 257, 8200, 50257]),
    spread=st.sampled_from([0, 1e-4, 3, 300]),
    centre=st.sampled_from([0, -20]),
    top_k=st.sampled_from([0, 1, 50, 40000]),
    top_p=st.sampled_from([1, 0.5, 0.999]),
)
def test_sampling_across_many_ranks(dtype, size, spread, centre, top_k, top_p):
    logits = (gaussian(size, 4, size, dtype=F32) * spread + centre).astype(dtype)
    logits[1, ::3], logits[2, 1:], logits[3, 1::2] = np.nan, -np.inf, -0.0
    options = {"temperature": 0.3 + spread, "top_k": top_k, "top_p": top_p, "seed": size}
    assert_same_bytes(
        decode.sample(on("cuda", logits), **options), decode.sample(logits, **options)
    )
