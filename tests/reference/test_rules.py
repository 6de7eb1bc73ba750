"""Each architecture's tensor-core rule against exact fractions, and the twins' use of it."""

import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import A100, assert_same_bytes, wild
from helpers.fp8kv import filled_pool
from helpers.turboquant import every_format, filled, tokens
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import fp8kv, runtime, turboquant
from metrale.reference import H100, Gpu, sums, tensor_core_dot
from metrale.reference.floats import BF16, F16, F32
from metrale.reference.rules import AMPERE
from metrale.testing import Case

# The products of a step, the bits kept below the top exponent, and the lowest top.
NUMBERS = dict.fromkeys([80, 86, 87, 89], (8, 24, -132))
NUMBERS |= dict.fromkeys([90, 100, 103, 120], (16, 25, -133))
TRUE_A100 = A100._replace(tensor_cores=80)


def exponent(value, lowest):
    return max(math.frexp(value)[1] - 1, lowest)


def cut(value, power):
    unit = Fraction(2) ** power
    return math.trunc(value / unit) * unit


def in_fractions(a, b, c, arch):
    """For one finite row of each side."""
    (size, bits, lowest_top), lowest = NUMBERS[arch], -126 if a.dtype == BF16 else -14
    pairs, total = list(zip(map(float, a), map(float, b), strict=True)), Fraction(float(c))
    for first in range(0, len(pairs), size):
        step = [(x, y) for x, y in pairs[first : first + size] if x and y]
        tops = [exponent(x, lowest) + exponent(y, lowest) for x, y in step]
        top = max(lowest_top, *tops, exponent(total, -126) if total else lowest_top)
        terms = [total, *(Fraction(x) * Fraction(y) for x, y in step)]
        total = sum(cut(term, top - bits) for term in terms)
        total = cut(total, exponent(total, -126) - 23)
        if abs(total) >= 2**128:
            return math.copysign(math.inf, total)
    return float(total)


@pytest.mark.parametrize("arch", NUMBERS)
@pytest.mark.parametrize(
    ("dtype", "middle"), [(BF16, 0), (BF16, -70), (BF16, 60), (F16, 0), (F16, -16)], ids=str
)
@settings(max_examples=10)
@given(seed=st.integers(0, 1 << 16), spread=st.integers(1, 10), steps=st.integers(1, 3))
def test_the_sums_are_those_of_exact_fractions(arch, dtype, middle, seed, spread, steps):
    def drawn(*shape, dtype, gain=1):
        powers = (middle + random.randint(-spread, spread, shape)) * gain
        values = np.ldexp(random.uniform(-2, 2, shape), powers.clip(max=126))
        return (values * (random.random_sample(shape) > 0.2)).astype(dtype)

    random, k = np.random.RandomState(seed), steps * NUMBERS[arch][0]
    a, b, c = drawn(4, k, dtype=dtype), drawn(5, k, dtype=dtype), drawn(4, 5, dtype=F32, gain=2)
    expected = [[in_fractions(a[i], b[j], c[i, j], arch) for j in range(5)] for i in range(4)]
    assert_same_bytes(tensor_core_dot(a, b, c, gpu=Gpu(arch, 1)), np.array(expected, F32))


@pytest.mark.parametrize(
    ("terms", "ampere", "hopper"),
    [
        ({0: 1, 1: -1, 2: 2.0**-24}, 2.0**-24, 2.0**-24),
        ({0: 1, 1: -1, 2: 2.0**-25}, 0, 2.0**-25),  # Hopper keeps one more bit
        ({0: 1, 1: -1, 7: 2.0**-30}, 0, 0),
        ({0: 1, 1: -1, 8: 2.0**-30}, 2.0**-30, 0),  # Ampere's second step has its own top
        ({0: 1, 1: 2.0**-24, 8: 2.0**-24}, 1, 1 + 2.0**-23),  # its first ends in a float32
        ({0: 2.0**-30, 8: 1, 9: -1}, 0, 0),  # the low half of k comes first
        ({0: 2.0**127, 1: 2.0**127, 8: -(2.0**127)}, np.inf, 2.0**127),
    ],
)
def test_a_worked_example(terms, ampere, hopper):
    a, ones = np.zeros((1, 16), BF16), np.ones((1, 16), BF16)
    a[0, list(terms)] = list(terms.values())
    assert [tensor_core_dot(a, ones, gpu=gpu).item() for gpu in (A100, H100)] == [ampere, hopper]
    assert tensor_core_dot(a, ones, gpu=A100._replace(tensor_cores=90)).item() == hopper


def test_other_tensor_cores_change_no_plan():
    assert (
        H100._replace(tensor_cores=80).clusters(4) == H100.clusters(4) != Gpu(90, 131).clusters(4)
    )


@pytest.fixture
def rules_used(monkeypatch):
    seen, chain = set(), sums._chain
    monkeypatch.setattr(sums, "_chain", lambda *given: seen.add(given[-1]) or chain(*given))
    return seen


@every_format
@pytest.mark.parametrize("arch", [80, 90], ids=["decode", "prefill"])
def test_a_cache_and_its_attention_use_only_their_gpus_rule(rules_used, bits, arch):
    (k, v), q = tokens(0, 1, 70, 1, 32), wild(2, 1, 70, 4, 32)
    with runtime.assume(Gpu(arch, 2, tensor_cores=80)):
        turboquant.attend(q, filled("cpu", k, v, spare=70, bits=bits), k=k, v=v)
    assert rules_used == {AMPERE}


@pytest.mark.parametrize(
    "operation", ["fp8kv.attend", "gemm.linear", "moe.forward", "moe.grouped_up", "decode.mlp"]
)
def test_an_operation_uses_only_its_gpus_rule(rules_used, operation):
    with runtime.assume(TRUE_A100):
        Case(operation, 1, plain=True, values="gaussian").expected()
    assert rules_used == {AMPERE}


def plain_score(q):
    ones = np.ones((1, 1, 1, len(q)), BF16)
    cache = filled("cpu", ones, ones, bits=16)
    return turboquant.attend(q[None, None, None], cache, scale=1, return_lse=True)[1].item()


def fp8_score(q):
    pool = filled_pool(np.ones((1, 1, len(q)), BF16), "float32", 64)
    selection = fp8kv.TopK(*pool, None, np.zeros(1, np.int32))
    return fp8kv.attend(q[None], selection, scale=1, return_lse=True)[1].item()


@pytest.mark.parametrize(("score", "width", "run"), [(plain_score, 32, 2), (fp8_score, 128, 2)])
def test_a_dimension_has_the_k_that_the_kernel_gives_it(score, width, run):
    """Lanes take turns at runs of dimensions. Lane t's first pair is k = 2t, its next 2t + 8."""
    for lane, own in np.ndindex(4, 4):
        q = np.zeros(width, BF16)
        other = (lane + 1) % 4 * run
        q[[other, other + 1, own // run * 4 * run + lane * run + own % run]] = (
            2.0**30,
            -(2.0**30),
            1,
        )
        with runtime.assume(TRUE_A100):  # 1 is lost in the step of the large products
            assert round(score(q)) == own // 2
