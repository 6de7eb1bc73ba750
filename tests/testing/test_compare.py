"""Each kind of bug is planted, and must be caught and named; noise must get no name."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import gaussian, on, wild, with_peak
from hypothesis import given
from hypothesis import strategies as st

from metrale import nvfp4
from metrale.reference.floats import BF16, E4M3, E4M3_VALUES, F16, F32, U8, encode_e2m1
from metrale.testing import assert_same, compare


def weight(n=130, k=80, recipe="modelopt"):
    return nvfp4.quantize(wild(0, n, k), recipe=recipe)


def triple(w, **changes):
    parts = {"codes": w.codes, "scales": w.scales, "global_scale": w.global_scale}
    return tuple((parts | changes).values())


def causes(actual, expected):
    report = compare(actual, expected)
    assert not report.equal
    assert all(name in str(report) for name in report.causes)
    return set(report.causes)


def packed(nibbles):
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def test_equal_things_are_equal(device):
    x, w = wild(0, 5, 32), weight()
    assert_same(on(device, x), x)
    assert_same(on(device, x).T, x.T.copy())
    assert_same(on(device, x[:0]), x[:0])
    assert_same(w.to(device), w)
    assert_same(tuple(on(device, part) for part in triple(w)), w)
    assert_same((w.codes, w.scales.view(E4M3).ravel(), float(w.global_scale)), w)
    assert_same(w.scales.view(E4M3), w.scales)
    assert_same(triple(weight(recipe="compressed-tensors")), weight(recipe="compressed-tensors"))


def test_the_report_says_how_many_where_and_how_far():
    expected = np.ones((3, 4, 5), BF16)
    actual = expected.copy()
    actual.view(np.uint16)[[1, 2], [3, 0], [2, 4]] += np.uint16([3, 1])
    report = compare(actual, expected)
    assert not report
    assert str(report) == (
        "2 of 60 values differ, by at most 3 ulps\n"
        "  first at [1, 3, 2]: 1.0234375 (0x3f83), expected 1.0 (0x3f80)\n"
        "  all within [1:3, 0:4, 2:5]"
    )
    assert json.loads(json.dumps(dataclasses.asdict(report)))["differences"][0]["count"] == 2
    assert str(report) in report._repr_html_()
    with pytest.raises(AssertionError, match="2 of 60 values differ"):
        assert_same(actual, expected)


def test_codes_are_counted_by_value():
    w = weight()
    codes = w.codes.copy()
    codes[7, 3] ^= 0x10
    (difference,) = compare(triple(w, codes=codes), w).differences
    assert (difference.part, difference.count, difference.total) == ("codes", 1, 130 * 80)
    assert (difference.first, difference.largest, difference.unit) == ((7, 7), 1, "codes")


@given(
    st.sampled_from([BF16, F16, F32, E4M3, np.dtype(float), np.dtype(np.int8)]),
    st.lists(st.integers(0, 5), max_size=3),
    st.integers(0, 1000),
)
def test_counts_are_those_of_a_plain_comparison(dtype, shape, seed):
    random = np.random.default_rng(seed)
    actual, other = (
        random.integers(0, 256, (*shape, dtype.itemsize), U8).view(dtype)[..., 0] for _ in range(2)
    )
    expected = np.where(random.random(shape) < 0.5, actual, other)
    bits = f"u{dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(actual) & np.isnan(expected)
    places = np.argwhere((actual.view(bits) != expected.view(bits)) & ~both_nan)
    found = [(d.count, d.first) for d in compare(actual, expected).differences]
    assert found == ([(len(places), tuple(places[0]))] if len(places) else [])


@pytest.mark.parametrize(
    ("actual", "expected", "distance"),
    [
        (F32.type(1e-45), F32.type(-1e-45), 2),
        (F16.type(np.inf), F16.type(65504), 1),
        (F16.type(np.inf), F16.type(-np.inf), 2 * 0x7C00),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2**64 - 1),
    ],
)
def test_distances_cross_zero_and_do_not_overflow(actual, expected, distance):
    assert compare(actual, expected).differences[0].largest == distance


@pytest.mark.parametrize("dtype", [BF16, F16, F32, E4M3])
def test_nan_passes_only_for_nan(dtype):
    nans, numbers = np.float32([np.nan, -np.nan]).astype(dtype), np.float32([0, 448]).astype(dtype)
    assert_same(nans, nans[::-1])
    assert compare(nans, numbers).differences[0].nans == 2
    assert compare(numbers, nans).differences[0].nans == 2


def test_shapes_and_dtypes_must_agree():
    x = gaussian(0, 4, 6)
    assert "shape (4, 6), not (24,)" in str(compare(x, x.ravel()))
    assert "dtype is uint16, expected bfloat16" in str(compare(x.view(np.uint16), x))
    report = compare(x, gaussian(0, 4, 6, dtype=F32))
    assert (report.equal, report.differences) == (False, [])


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ("text", 1.0, "actual is a str"),
        (np.ones(2), np.ones(2, complex), "expected has dtype complex128"),
        (np.ones(2, np.longdouble), 1.0, "actual has dtype float128"),
        (weight(), np.ones(2), "two arrays or two tensors"),
        ((1, 2), weight(), "actual is a tuple of 2"),
        (triple(weight(), scales=np.ones(2)), weight(), "scales are float64"),
    ],
)
def test_what_cannot_be_compared_is_refused(actual, expected, message):
    with pytest.raises(TypeError, match=message):
        compare(actual, expected)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    w, x = weight(), gaussian(0, 4, 16)
    assert_same(torch.from_numpy(x.astype(F32)).bfloat16().requires_grad_(), x)
    scales = torch.from_numpy(w.scales).view(torch.float8_e4m3fn)
    assert_same((torch.from_numpy(w.codes), scales, torch.tensor([float(w.global_scale)])), w)


def test_swapped_nibbles():
    w = weight()
    swapped = w.codes << 4 | w.codes >> 4
    assert causes(triple(w, codes=swapped), w) == {"swapped nibbles"}
    assert causes(swapped, w.codes) == {"swapped nibbles"}
    decoded = nvfp4.Tensor(*triple(w, codes=swapped)).dequantize()
    assert causes(decoded, w.dequantize()) == {"swapped nibbles"}


@pytest.mark.parametrize(
    ("n", "k", "shape"),
    [(130, 80, -1), (130, 80, (256, 8)), (128, 128, -1), (128, 128, (128, 8)), (1, 256, -1)],
)
def test_swizzled_scales(n, k, shape):
    w = weight(n, k)
    swizzled = nvfp4.swizzle_scales(w.scales).reshape(shape)
    assert causes(triple(w, scales=swizzled.view(E4M3)), w) == {"swizzled scales"}
    assert causes(w, triple(w, scales=swizzled)) == {"swizzled scales"}
    assert causes(swizzled, w.scales) == {"swizzled scales"}


@pytest.mark.parametrize("shape", [-1, (5, 130), (130, 5)])
def test_transposed_scales(shape):
    w = weight()
    assert causes(triple(w, scales=w.scales.T.reshape(shape)), w) == {"transposed scales"}


def test_transposed_codes_and_values():
    w, x = weight(), gaussian(0, 9, 9)
    assert causes(triple(w, codes=w.codes.T), w) == {"transposed codes"}
    assert causes(x.T, x) == {"transposed values"}


def test_an_inverted_global_scale():
    w, inverted = weight(), {"inverted global scale"}
    assert causes(triple(w, global_scale=1 / w.global_scale), w) == inverted
    assert causes(nvfp4.Tensor(*triple(w), divides=True), w) == inverted
    assert causes(1 / w.global_scale, w.global_scale) == inverted
    assert causes(triple(w, global_scale=2 * w.global_scale), w) == set()
    decoded = nvfp4.Tensor(*triple(w), divides=True).dequantize(dtype=BF16)
    assert causes(decoded, w.dequantize(dtype=BF16)) == {"a constant factor"}


def test_a_reciprocal_is_right_across_conventions():
    w = weight()
    report = compare(nvfp4.Tensor(*triple(w, global_scale=1 / w.global_scale), divides=True), w)
    assert (report.equal, report.causes) == (False, {})
    assert report.mismatches == ["the global scale divides; expected's multiplies"]


def test_a_few_coincidences_are_no_cause():
    even = np.arange(0x3F80, 0x3FA8, 2, dtype=np.uint16)
    odd = even + np.resize(np.int16([1, -1]), 20).view(np.uint16)
    assert causes(odd.view(BF16), even.view(BF16)) == set()
    after_relu = np.float32([0.3, *[0] * 8])
    assert causes(after_relu, gaussian(0, 9, dtype=F32)) == set()


def test_an_empty_array_takes_no_memory():
    empty = np.empty((0, 2**40), U8)
    assert_same(empty, empty)
    assert_same(empty.T, empty.T)


def test_another_tie_rule():
    x = gaussian(0, 64, 256)
    w = nvfp4.quantize(x, recipe="modelopt", global_scale=2.0**-8)
    scaled = x.astype(F32) / (E4M3_VALUES[w.scales] * w.global_scale).repeat(16, axis=1)
    inward = triple(w, codes=packed(encode_e2m1(scaled, ties_down=True)))
    outward = triple(w, codes=packed(encode_e2m1(scaled * F32.type(1 + 2.0**-22))))
    assert causes(inward, w) == causes(outward, w) == {"another tie rule"}
    assert "actual rounds them toward zero" in str(compare(inward, w))
    assert "expected rounds them away from zero" in str(compare(w, outward))


def test_truncation():
    x = gaussian(0, 200, dtype=F32)
    truncated = (x.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    assert causes(truncated, x.astype(BF16)) == {"truncation"}


def test_signed_zeros():
    w = weight()
    nibbles = np.stack([w.codes & 15, w.codes >> 4], -1).reshape(w.shape)
    assert causes(triple(w, codes=packed(nibbles * (nibbles != 8))), w) == {"signed zeros"}
    assert causes(w.dequantize() + 0, w.dequantize()) == {"signed zeros"}


def test_flushed_subnormals():
    w, x = weight(), wild(0, 8, 64, dtype=F16, exponents=(-18, -8))
    assert causes(triple(w, scales=w.scales * (w.scales >= 8)), w) == {"flushed subnormals"}
    flushed = np.where(np.abs(x) < 2.0**-14, F16.type(0), x)
    assert causes(flushed, x) == causes(x, flushed) == {"flushed subnormals", "signed zeros"}


@pytest.mark.parametrize("filling", [0, np.nan])
@pytest.mark.parametrize("written", [np.s_[:128], np.s_[:, :64], np.s_[:128, :64]])
def test_an_unwritten_tail_tile(filling, written):
    expected, actual = gaussian(0, 130, 80), np.full((130, 80), filling, BF16)
    assert causes(actual, expected) == {"unwritten output"}
    actual[written] = expected[written]
    assert causes(actual, expected) == {"unwritten tail tile"}


def test_a_tail_tile_of_leftovers():
    expected, actual = gaussian(0, 130, 80), gaussian(1, 130, 80)
    actual[:128] = expected[:128]
    assert causes(actual, expected) == {"wrong tail tile"}


def test_several_bugs_at_once():
    w = weight()
    codes = w.codes << 4 | w.codes >> 4
    codes[128:] = 0xFF
    assert causes((codes, nvfp4.swizzle_scales(w.scales), 1 / w.global_scale), w) == {
        "swapped nibbles",
        "unwritten tail tile",
        "swizzled scales",
        "inverted global scale",
    }


@given(st.integers(1, 140), st.integers(1, 9), st.integers(0, 1000))
def test_no_cause_is_named_for_unrelated_data_or_noise(n, blocks, seed):
    x, other = (gaussian(seed + i, n, 16 * blocks, dtype=F32) for i in range(2))
    assert causes(other.astype(BF16), x.astype(BF16)) == set()
    assert causes(nvfp4.quantize(other), nvfp4.quantize(x)) == set()
    assert causes(nvfp4.quantize(x, recipe="modelopt"), nvfp4.quantize(x)) == set()
    assert compare(np.maximum(other[:, 0], 0), np.maximum(x[:, 0], 0)).causes == {}
    assert compare((x * (1 + other / 1000)).astype(BF16), x.astype(BF16)).causes == {}


@pytest.mark.parametrize("shape", [(2048, 4096), (1 << 23,)])
def test_memory_stays_near_the_size_of_one_side(shape):
    actual, expected = (np.random.default_rng(i).random(shape, F32) for i in range(2))
    actual.flat[:200_001] = expected.flat[:200_001]
    report, peak = with_peak(lambda: compare(actual, expected))
    assert report.differences[0].first == np.unravel_index(200_001, shape)
    assert peak < 1.5 * actual.nbytes
