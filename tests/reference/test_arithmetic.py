"""The twins' number formats and sums, against the H100's outputs and exact fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from metrale import reference
from metrale.reference import floats
from metrale.reference.floats import BF16, F16, F32


@pytest.mark.parametrize("file", ["h100_mma.npz", "h100_mma_specials.npz"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", BF16), ("f16", F16)])
@pytest.mark.parametrize("batched", [True, False])
def test_a_step_gives_the_h100s_bits(file, name, dtype, batched):
    recorded = np.load(DATA / file)
    a, b, c, d = (recorded[f"{name}_{part}"] for part in "abcd")
    a, b = a.view(dtype), b.view(dtype)
    if batched:
        sums = reference.tensor_core_dot(a, b, c)
    else:  # alone, most cases take the float32 route
        sums = np.stack([reference.tensor_core_dot(*case) for case in zip(a, b, c, strict=True)])
    assert_same_bytes(floats.round_to(sums, F32), d)


def test_the_recorded_specials_hold_each_kind():
    recorded = np.load(DATA / "h100_mma_specials.npz")
    a, b = (recorded[f"bf16_{part}"].view(BF16).astype(F32) for part in "ab")
    c, d = recorded["bf16_c"], recorded["bf16_d"]
    finite = np.isfinite(a).all((1, 2)) & np.isfinite(b).all((1, 2))
    assert np.isnan(d).any()
    assert (np.isinf(d) & np.isfinite(c))[finite].any(), "overflow gives infinity"
    assert np.signbit(c[d == 0]).any()
    assert not np.signbit(d[d == 0]).any(), "a zero sum is always +0"


def test_a_chain_is_its_steps_in_order():
    a, b = gaussian(0, 3, 64), gaussian(1, 9000, 64)
    sums = None
    for k in range(0, 64, 16):
        sums = reference.tensor_core_dot(a[:, k : k + 16], b[:, k : k + 16], sums)
    assert_same_bytes(reference.tensor_core_dot(a, b), sums)
    assert_same_bytes(reference.tensor_core_dot(b, a).T, sums)


def test_blas_arithmetic_is_close_but_not_the_same():
    a, b = gaussian(0, 8, 512), gaussian(1, 8, 512)
    exact = reference.tensor_core_dot(a, b)
    with reference.arithmetic("blas"):
        plain = reference.tensor_core_dot(a, b)
    assert 0 < relative_error(plain, exact) < 1e-5
    assert_same_bytes(reference.tensor_core_dot(a, b), exact)
    with pytest.raises(ValueError, match="'fast'"), reference.arithmetic("fast"):
        pass


def nearest_float32(exact):
    guess = np.float32(float(exact))
    neighbours = [np.nextafter(guess, -np.float32("inf")), guess, np.nextafter(guess, np.inf)]
    return min(neighbours, key=lambda v: (abs(Fraction(float(v)) - exact), v.view("u4") & 1))


moderate = st.floats(-(2.0**60), 2.0**60, width=32)


@settings(max_examples=300)
@given(moderate, moderate, moderate)
def test_fma_rounds_once(a, b, c):
    assert reference.fma(a, b, c) == nearest_float32(Fraction(a) * Fraction(b) + Fraction(c))


@pytest.mark.parametrize("nudge", [2.0**-90, -(2.0**-90)])
@pytest.mark.parametrize("a", [1 + 2.0**-23, 1 + 3 * 2.0**-23, -1 - 2.0**-23])
def test_fma_breaks_a_tie_that_float64_cannot_see(a, nudge):
    exact = Fraction(a) * Fraction(1.5) + Fraction(nudge)
    assert reference.fma(a, 1.5, nudge) == nearest_float32(exact)
    assert reference.fma(a, 1.5, nudge) != reference.fma(a, 1.5, -nudge)


def test_fma_keeps_specials():
    result = reference.fma([np.inf, np.inf, -0.0, 3e38], [1, 0, 1, 2], [1, 1, -0.0, -3e38])
    expected = np.array([np.inf, np.nan, -0.0, 3e38], F32)
    assert_same_bytes(floats.round_to(result, F32), floats.round_to(expected, F32))


def test_e4m3_saturates():
    assert floats.encode_e4m3([448, 464, 465, 1e6, np.inf]).tolist() == [0x7E] * 5


def test_e2m1_agrees_with_ml_dtypes_on_every_bf16():
    values = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(F32)
    values = values[np.isfinite(values)]
    assert_same_bytes(floats.encode_e2m1(values), values.astype(ml_dtypes.float4_e2m1fn).view("u1"))
