"""`Case.check` passes a correct function with its own arithmetic, and fails real bugs."""

from functools import partial

import numpy as np
import pytest
from helpers import gaussian
from helpers.moe import choices, exact_forward, forward_on, layer
from helpers.turboquant import float64_attention
from hypothesis import given
from hypothesis import strategies as st

from metrale import attention, fp8kv, gemm, moe, nvfp4, reference, runtime, turboquant
from metrale.reference import Gpu
from metrale.reference.floats import BF16, F16, F32, round_to
from metrale.testing import Case, assert_within, experts_bound
from metrale.testing.tolerances import BOUNDS

SEEDS = range(10)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def failures(function, operation, seeds=SEEDS, same_bytes=False, **options):
    """The seeds that fail."""
    found = []
    options |= {} if operation == "decode.split_heads" else {"out": False}
    for seed in seeds:
        try:
            with np.errstate(all="ignore"):
                Case(operation, seed, **options).check(function, same_bytes=same_bytes)
        except AssertionError:
            found.append(seed)
    return found


def floats(value):
    return value.dequantize() if isinstance(value, nvfp4.Tensor) else value.astype(F32)


def float32_moe(x, experts, ids, weights, *, bug=None, narrow=F32):
    tokens, clamp = floats(x), experts.clamp or np.inf
    y, gates, ups = np.zeros_like(tokens), experts.gate, experts.up
    if bug == "swapped":
        gates, ups = ups, gates
    if bug == "no clamp":
        clamp = np.inf

    def project(rows, w):
        return floats((rows @ floats(w).T).astype(narrow))

    for index, down in enumerate(experts.down):
        up = project(tokens, ups[index])
        z = np.minimum(project(tokens, gates[index]) if gates else up, clamp)
        sigmoid = 1 / (1 + np.exp(-1.702 * z if bug == "gelu" else -z))
        middle = z * sigmoid if experts.activation == "silu" else np.maximum(z, 0) ** 2
        middle *= up.clip(-clamp, clamp) if gates else 1
        if bug == "last block":
            middle[..., -16:] = 0
        result = project(floats(middle.astype(narrow)), down) * (1.05 if bug == "scale" else 1)
        for slot in range(ids.shape[-1] - (bug == "last slot")):
            used = ids[..., slot] == experts.first_id + index
            y[used] += floats(weights)[..., slot][used, None] * result[used]
    return y.astype(x.dtype)


def test_a_float32_moe_passes():
    assert failures(float32_moe, "moe.forward", range(30), plain=True) == []
    assert failures(float32_moe, "moe.forward", plain=True, clamp=1.5, stray_indices=True) == []
    assert len(failures(float32_moe, "moe.forward", same_bytes=True, plain=True)) > 5


@pytest.mark.parametrize("bug", ["swapped", "no clamp", "gelu", "last block", "scale", "last slot"])
def test_a_wrong_moe_fails_on_every_seed(bug):
    options = {"gated": True, "activation": "silu", "clamp": 1.5, "values": "gaussian", "tokens": 9}
    wrong = partial(float32_moe, bug=bug)
    assert failures(wrong, "moe.forward", range(6), plain=True, **options) == [*range(6)]


@given(
    tokens=st.sampled_from([0, 1, 20]),
    gated=st.booleans(),
    stored=st.sampled_from(["modelopt", BF16]),
    clamp=st.sampled_from([None, 0.5]),
    dtype=st.sampled_from([BF16, F16]),
)
def test_the_experts_bound_is_around_float64(device, tokens, gated, stored, clamp, dtype):
    experts = layer(3, 64, 48, gated=gated, stored=stored, clamp=clamp)
    given = gaussian(0, tokens, 64, dtype=dtype), experts, *choices(0, tokens, 2, 3)
    bound = experts_bound(*given, weight_roundings=int(stored == BF16 != dtype))
    exact = exact_forward(*given[:3], given[3].astype(float))
    np.testing.assert_allclose(bound.exact, exact, rtol=1e-9, atol=1e-12)
    assert_within(forward_on(device, *given), bound)


def test_projections_in_16_bits_need_their_option():
    given = gaussian(0, 400, 16), layer(3, 16, 16), *choices(0, 400, 1, 3)
    y = float32_moe(*given, narrow=BF16)
    assert not experts_bound(*given).check(y)
    assert_within(y, experts_bound(*given, projection_roundings=1))


def test_a_bad_argument_of_the_experts_bound_is_named():
    x, experts, (ids, weights) = gaussian(0, 4, 16), layer(3, 16, 16), choices(0, 4, 2, 3)
    with pytest.raises(ValueError, match="experts_bound: expert_ids has shape"):
        experts_bound(x, experts, ids[:3], weights)
    with pytest.raises(TypeError, match="experts_bound: experts is a list"):
        experts_bound(x, experts.up, ids, weights)


def in_another_order(operation):
    def run(*args, **options):
        with runtime.assume(Gpu(80, 3)), reference.arithmetic("blas"):
            return operation(*args, **options)

    return run


def rms_norm(x, weight, eps=1e-6):
    values = floats(x)
    factors = 1 / np.sqrt((values * values).cumsum(-1)[..., -1:] / x.shape[-1] + F32.type(eps))
    return round_to(values * (factors * floats(weight)), x.dtype)


def add(x, residual, factor=1.0):
    return round_to(x.astype(float) * float(F32.type(factor)) + residual.astype(float), x.dtype)


def gate(x):
    gates, ups = np.split(floats(x), 2, axis=-1)
    return round_to(gates * ups / (1 + np.exp(-gates)), x.dtype)


def split_heads(qkv, heads, kv_heads, rope=None, starts=None, q_norm=None, k_norm=None):
    by_head = floats(qkv).reshape(*qkv.shape[:2], heads + 2 * kv_heads, -1)
    q, k, v = np.split(by_head, [heads, heads + kv_heads], axis=2)
    for x, weight in (q, q_norm), (k, k_norm):
        x[...] = x if weight is None else rms_norm(x, weight)
        if rope is not None:
            cos, sin = (t[starts[:, None] + np.arange(x.shape[1]), None] for t in rope)
            low, high = np.split(x.astype(float), 2, axis=-1)
            x[...] = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return tuple(round_to(x, qkv.dtype) for x in (q, k, v))


def route(logits, top_k):
    ids = np.argsort(-floats(logits), kind="stable")[..., :top_k]
    chosen = np.take_along_axis(floats(logits), ids, -1)
    weights = np.exp(chosen - chosen[..., :1])
    return ids.astype(np.int32), weights / weights.sum(-1, keepdims=True)


def merge(outputs, lses):
    lse = np.logaddexp.reduce(lses.astype(float))
    shares = np.exp(lses - lse)[..., None]
    return round_to((shares * floats(outputs)).sum(0), outputs.dtype), lse.astype(F32)


GAUSSIAN = {"plain": True, "values": "gaussian"}
ATTENDING = {"plain": True, "return_lse": True}
OTHERS = {
    "gemm.linear": (in_another_order(gemm.linear), {"values": "blocks"}),
    "moe.forward": (in_another_order(moe.forward), {"values": "ties", "intermediate_recipe": None}),
    "moe.grouped_up": (in_another_order(moe.grouped_up), {"values": "blocks"}),
    "moe.grouped_down": (in_another_order(moe.grouped_down), {"values": "blocks"}),
    "moe.route": (route, GAUSSIAN | {"dtype": BF16}),
    "attention.attend": (in_another_order(attention.attend), ATTENDING | {"sinks": True}),
    "turboquant.attend": (in_another_order(turboquant.attend), ATTENDING | {"appends": True}),
    "turboquant.merge": (merge, {"plain": True}),
    "fp8kv.attend": (
        in_another_order(fp8kv.attend),
        ATTENDING | {"sinks": True, "inverse_rope": True},
    ),
    "decode.rms_norm": (rms_norm, GAUSSIAN | {"width": 9000, "dtype": F16}),
    "decode.add": (add, {"plain": True, "factor": 0.3}),
    "decode.gate": (gate, {"plain": True, "dtype": F16}),
    "decode.split_heads": (split_heads, GAUSSIAN | {"dtype": F16, "k_norm": True, "tokens": 20}),
}


@pytest.mark.parametrize("operation", BOUNDS)
def test_another_order_of_arithmetic_passes(operation):
    function, options = OTHERS[operation]
    assert failures(function, operation, **options) == []
    assert failures(function, operation, same_bytes=True, **options)


@pytest.mark.parametrize("operation", BOUNDS)
def test_a_result_that_is_a_tenth_off_fails_on_every_seed(operation):
    function, options = OTHERS[operation]

    def wrong(*args, **given):
        results = function(*args, **given)
        first = next(y for y in as_tuple(results) if y is not None and y.dtype != np.int32)
        first[...] = floats(first) * 1.1
        return results

    assert failures(wrong, operation, range(5), **options | GAUSSIAN) == [*range(5)]


@pytest.mark.parametrize(
    "operation", ["attention.attend", "turboquant.attend", "turboquant.merge", "fp8kv.attend"]
)
def test_a_log_sum_exp_in_another_base_fails(operation):
    function, options = OTHERS[operation]

    def wrong(*args, **given):
        output, lse = function(*args, **given)
        return output, lse / np.log(F32.type(2))

    assert failures(wrong, operation, range(3), **options | GAUSSIAN) == [0, 1, 2]


def decoded_attention(q, cache, *, lag=0):
    seen = cache.lengths[:, None] - lag
    return round_to(float64_attention(q, *cache.decode(), seen)[0], q.dtype)


def test_attention_over_the_decoded_cache_passes_unless_it_misses_a_token():
    assert failures(decoded_attention, "turboquant.attend", plain=True) == []
    wrong = partial(decoded_attention, lag=1)
    assert failures(wrong, "turboquant.attend", **GAUSSIAN, length=100) == [*SEEDS]


@pytest.mark.parametrize("form", ["fp16", "fp8", "4bit"])
@pytest.mark.parametrize(
    ("option", "value", "mistaken"), [("window", 40, 41), ("softcap", 2.0, None)]
)
def test_a_window_and_a_cap_are_held_to(form, option, value, mistaken):
    def wrong(*args, **given):
        return attention.attend(*args, **given | {option: mistaken})

    options = GAUSSIAN | {"format": form, "length": 100, "requests": 2, "tokens": 3, option: value}
    assert failures(in_another_order(attention.attend), "attention.attend", [0], **options) == []
    assert failures(wrong, "attention.attend", [0], **options) == [0]


def test_partial_rope_has_a_bound():
    def partly(qkv, heads, kv_heads, rope_dim, **options):
        whole = split_heads(floats(qkv), heads, kv_heads, k_norm=options.pop("k_norm"))
        first = np.concatenate([x[..., :rope_dim] for x in whole], axis=2)
        turned = split_heads(first.reshape(*qkv.shape[:2], -1), heads, kv_heads, **options)
        pairs = zip(turned, whole, strict=True)
        return tuple(round_to(np.block([a, b[..., rope_dim:]]), qkv.dtype) for a, b in pairs)

    options = OTHERS["decode.split_heads"][1] | {"rope": True, "head_dim": 128, "rope_dim": 42}
    assert failures(partly, "decode.split_heads", **options) == []
    assert failures(partly, "decode.split_heads", same_bytes=True, **options)


def test_metrales_own_operation_gets_no_bound(monkeypatch):
    options = OTHERS["decode.add"][1]
    seed = failures(add, "decode.add", same_bytes=True, **options)[0]
    twin_then_another = iter([reference.decode.add, add])
    monkeypatch.setattr(reference.decode, "add", lambda *a, **o: next(twin_then_another)(*a, **o))
    assert failures(None, "decode.add", [seed], **options) == [seed]
