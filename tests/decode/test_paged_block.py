"""The attention block on a pool, and its window, sinks, soft cap and partial RoPE."""

import pickle

import numpy as np
import pytest
from helpers import as_float64, assert_same_bytes, gaussian, host, on, relative_error
from helpers.decode import attention_weights, float64_block, gains, normed, turned
from helpers.paged import batch_of, new_pool

from metrale import decode, kv, turboquant
from metrale.reference.floats import F16

TABLE = [[3, 0, 5, 7, 8], [1, 4, 2, 6, 9]]
OPTIONS = {
    "none": {},
    "rope_dim": {"rope_dim": 8},
    "window": {"window": 5},
    "softcap": {"softcap": 0.5},
    "sinks": {"sinks": np.array([2, -1, 0, 4], np.float32)},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}


def in_steps(device, block, pool, x, steps, rope):
    """For x [2, tokens, hidden]. A step has a count for each request, and one padding token."""
    y, lengths = np.zeros_like(x), np.zeros(2, int)
    for counts in steps:
        is_new = np.arange(x.shape[1]) >= lengths[:, None]
        lengths += counts
        is_new &= np.arange(x.shape[1]) < lengths[:, None]
        packed = on(device, np.concatenate([x[is_new], x[0, :1]]))
        batch = batch_of(device, counts, lengths, TABLE)
        y[is_new] = host(decode.attention(packed, block, pool, batch, rope=rope, residual=None))[
            :-1
        ]
    return y


@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_against_float64(device, name, has_extras):
    weights, options = attention_weights(96, 4, 2, 32, has_extras), OPTIONS[name]
    block = pickle.loads(pickle.dumps(decode.Attention(**weights, **options))).to(device)
    x, pool = gaussian(0, 2, 20, 96), kv.Pool(10, 16, 2, 32, device=device)
    rope = decode.rope_tables(20, options.get("rope_dim", 32), device=device)
    y = in_steps(device, block, pool, x, [(18, 0), (1, 7), (1, 13)], rope)
    assert relative_error(y, float64_block(as_float64(x), weights, True, **options)) < 2.0**-7


@pytest.mark.parametrize(("form", "bits"), [("bf16", 16), ("4bit", 4)])
@pytest.mark.parametrize("name", ["none", "all"])
def test_steps_on_a_pool_give_the_bytes_of_a_prompt_on_a_cache(device, form, bits, name):
    options = OPTIONS[name] | ({"window": 50} if name == "all" else {})
    block = decode.Attention(**attention_weights(96, 4, 2, 32, False), **options).to(device)
    x, rope = gaussian(0, 2, 80, 96), decode.rope_tables(80, block.rope_dim or 32, device=device)
    cache = turboquant.Cache(2, 2, 32, 80, bits=bits, device=device)
    expected = decode.attention(on(device, x), block, cache, rope=rope, residual=None)
    pool, steps = new_pool(device, form, 10, 16, 2, 32, 2), [(67, 3), (1, 1), (0, 70), (12, 6)]
    assert_same_bytes(in_steps(device, block, pool, x, steps, rope), expected)


@pytest.mark.parametrize(("head_dim", "rope_dim"), [(64, 16), (80, 2), (33, 32)])
def test_partial_rope_turns_only_the_first_dimensions(device, head_dim, rope_dim):
    qkv, weight = gaussian(0, 1, 9, 3 * head_dim, dtype=F16), gains(1, head_dim)
    options = {"rope": decode.rope_tables(9, rope_dim, device=device), "rope_dim": rope_dim}
    options |= {"starts": on(device, np.array([0])), "k_norm": on(device, weight)}
    q, k, _ = map(host, decode.split_heads(on(device, qkv), 1, 1, **options))
    given_q, given_k, _ = np.split(qkv[:, :, None], 3, axis=-1)
    assert_same_bytes(q[..., rope_dim:], given_q[..., rope_dim:])
    for found, exact in (q, as_float64(given_q)), (k, normed(as_float64(given_k), weight)):
        np.testing.assert_allclose(found, turned(exact, rope_dim), rtol=2.0**-11, atol=1e-6)


def test_bad_arguments_are_refused():
    weights, x = attention_weights(64, 2, 1, 32), gaussian(0, 3, 64)
    block, pool, batch = (
        decode.Attention(**weights),
        kv.Pool(1, 16, 1, 32),
        kv.Batch([0, 3], [3], [[0]]),
    )
    for options, words in [
        ({"rope_dim": 7}, "rope_dim is 7; RoPE needs an even one"),
        ({"rope_dim": 34}, "rope_dim is 34"),
        ({"window": 0}, "window is 0"),
        ({"softcap": -1}, "softcap is -1"),
        ({"sinks": gaussian(0, 3)}, "sinks has shape"),
    ]:
        with pytest.raises(ValueError, match=f"decode.Attention: {words}"):
            decode.Attention(**weights, **options)
    for changes, error, words in [
        ({"batch": None}, TypeError, "batch is a NoneType"),
        ({"cache": turboquant.Cache(3, 1, 32, 9)}, TypeError, "a batch is given with a Cache"),
        ({"cache": kv.Pool(1, 16, 2, 32)}, ValueError, r"kv_heads and head_dim are \(2, 32\)"),
        ({"cache": kv.Pool(1, 16, 1, 32, "fp16")}, TypeError, "x has dtype bfloat16"),
        ({"x": x[None]}, ValueError, "packed tokens"),
        ({"batch": kv.Batch([0, 3], [3], [[1]])}, ValueError, r"block_table\[0, 0\] is 1"),
        ({"rope": decode.rope_tables(2, 32)}, ValueError, "2 positions, but a request has 3"),
        ({"rope": decode.rope_tables(3, 16)}, ValueError, "cos has shape"),
    ]:
        with pytest.raises(error, match=f"decode.attention: .*{words}"):
            decode.attention(**{"x": x, "block": block, "cache": pool, "batch": batch} | changes)
    assert not any(array.any() for array in pool.arrays.values())
