import numpy as np
import pytest
from helpers import DATA, assert_same_bytes, gaussian, host, on, relative_error, wild
from helpers.batches import assert_batch_invariant, rows_of
from hypothesis import given
from hypothesis import strategies as st

from metrale import nvfp4
from metrale.reference.floats import BF16, F16, F32

VENDORS = np.load(DATA / "nvfp4_recipes.npz")
RECIPE_OF = {
    "modelopt": "modelopt",
    "ct": "compressed-tensors",
    "ct_f32": "compressed-tensors",
    "torchao": "torchao",
}
every_recipe = pytest.mark.parametrize("recipe", nvfp4.RECIPES)


@pytest.mark.parametrize("vendor", RECIPE_OF)
def test_vendor_recipes_give_the_vendors_bytes(device, vendor):
    for case in VENDORS["cases"]:
        x = VENDORS[f"{case}/input"].view(BF16).astype(F32 if vendor == "ct_f32" else BF16)
        amax = VENDORS[f"{case}/amax"] if case == "saturating" else None
        w = nvfp4.quantize(on(device, x), recipe=RECIPE_OF[vendor], amax=amax)
        for part in ("codes", "scales", "global_scale"):
            assert_same_bytes(getattr(w, part), VENDORS[f"{case}/{vendor}/{part}"])
        values = host(w.dequantize(dtype=BF16 if vendor.startswith("ct") else F32)).astype(F32)
        np.testing.assert_array_equal(values, VENDORS[f"{case}/{vendor}/dequant"])


TIES = np.array(
    [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.75, -3.5, -0.0, -0.1, 5.5]
)


@pytest.mark.parametrize(
    ("values", "scale", "codes"),
    [
        (TIES, 0x38, "072143658fb90d78"),
        (np.zeros(16), 0x38, "0000000000000000"),
        (TIES * 2.0**-11, 0x00, "0000000000000000"),
        (TIES * 1024, 0x7E, "175376779feb0f78"),
        (np.arange(-8.0, 8), 0x3B, "ffeecd9b10436576"),
    ],
)
def test_single_level_vectors(device, values, scale, codes):
    w = host(nvfp4.quantize(on(device, values.astype(BF16)), recipe="single-level"))
    assert (w.scales.tolist(), w.codes.tobytes().hex(), w.global_scale) == ([scale], codes, 1)


def test_block_scales_saturate(device):
    x = np.outer([448, 464, 465, 1e6, 5e37], np.full(16, 6.0)).astype(F32)
    w = nvfp4.quantize(on(device, x), recipe="single-level")
    assert host(w.scales).ravel().tolist() == [0x7E] * 5
    # Here the wanted scale is infinite.
    w = nvfp4.quantize(on(device, x), recipe="modelopt", amax=1e-30)
    assert host(w.scales).ravel().tolist() == [0x7E] * 5


@pytest.mark.parametrize("sigma", [1e-20, 0.001, 0.02, 1, 1e20])
def test_search_has_its_error_at_any_size(device, sigma):
    x = gaussian(0, 128, 512, sigma=sigma)
    assert relative_error(nvfp4.quantize(on(device, x)), x) <= 0.083


def test_single_level_loses_small_weights(device):
    w = nvfp4.quantize(on(device, gaussian(0, 8, 64, sigma=0.001)), recipe="single-level")
    assert not host(w.dequantize()).any()


@every_recipe
@pytest.mark.parametrize("value", [0, 1e-38, 1e-44, 3e38])
def test_extreme_tensors_stay_finite(device, recipe, value):
    w = nvfp4.quantize(on(device, np.full((3, 32), value, F32)), recipe=recipe)
    assert host(w.scales).max() < 0x7F
    assert 0 < host(w.global_scale) < np.inf
    assert np.all(np.abs(host(w.dequantize()).astype(float) - value) <= 1.001 * value)


@every_recipe
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_broken_value_spoils_only_its_block(device, recipe, poison):
    x = gaussian(0, 3, 48)
    x[1, 20] = 0
    clean = host(nvfp4.quantize(on(device, x), recipe=recipe).dequantize())
    x[1, 20] = poison
    w = nvfp4.quantize(on(device, x), recipe=recipe)
    clean[1, 16:32] = np.nan
    assert host(w.scales)[1, 1] == 0x7F
    np.testing.assert_array_equal(host(w.dequantize()), clean)


@pytest.mark.parametrize("option", ["amax", "global_scale"])
def test_a_number_may_take_any_form(device, option):
    x = on(device, gaussian(0, 4, 32))
    expected = nvfp4.quantize(x, **{option: 2})
    arrays = [on(device, np.array(2, dtype)) for dtype in (F32, BF16, np.float64, np.int64)]
    for two in [2.0, np.float32(2), BF16.type(2), np.array([2.0]), *arrays]:
        assert_same_bytes(nvfp4.quantize(x, **{option: two}), expected)


@pytest.mark.parametrize("recipe", nvfp4.RECIPES[:4])
def test_a_global_scale_stands_in_for_its_amax(device, recipe):
    x = on(device, gaussian(0, 4, 32))
    w = nvfp4.quantize(x, recipe=recipe, amax=7)
    assert_same_bytes(nvfp4.quantize(x, recipe=recipe, global_scale=w.global_scale), w)


def test_out_is_overwritten(device):
    w, x = nvfp4.quantize(on(device, gaussian(0, 40, 80))), on(device, gaussian(1, 40, 80, sigma=9))
    assert nvfp4.quantize(x, out=w) is w
    assert_same_bytes(w, nvfp4.quantize(x))
    with pytest.raises(ValueError, match="divides=True"):
        nvfp4.quantize(x, recipe="compressed-tensors", out=w)


@pytest.mark.parametrize("shape", [(16,), (2, 3, 32), (0, 32), (3, 0), (2, 0, 16)])
def test_leading_and_empty_dimensions(device, shape):
    x = gaussian(0, *shape)
    w = nvfp4.quantize(on(device, x))
    assert w.shape == w.dequantize().shape == shape
    flat = nvfp4.quantize(x.reshape(int(np.prod(shape[:-1])), shape[-1]))
    assert host(w.codes).tobytes() == flat.codes.tobytes()
    assert_same_bytes(w.global_scale, flat.global_scale)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.zeros((2, 24), F32), {}, ValueError, r"x has shape \(2, 24\).*multiple of 16"),
        (np.zeros(16, np.uint16), {}, TypeError, "uint16.*view"),
        (np.zeros(16), {}, TypeError, "float64"),
        ([0.0] * 16, {}, TypeError, "x is a list"),
        (np.zeros(16, F32), {"recipe": "best"}, ValueError, "'best'.*'search'"),
        (np.zeros(16, F32), {"amax": -1}, ValueError, "amax is -1"),
        (np.zeros(16, F32), {"amax": np.nan}, ValueError, "amax is nan"),
        (np.zeros(16, F32), {"amax": 1e300}, ValueError, "finite"),
        (np.zeros(16, F32), {"amax": "2"}, TypeError, "amax is a str"),
        (np.zeros(16, F32), {"amax": np.ones(2)}, ValueError, "one number"),
        (np.zeros(16, F32), {"global_scale": 0}, ValueError, "positive"),
        (np.zeros(16, F32), {"amax": 1, "global_scale": 1}, ValueError, "at most one"),
        (np.zeros(16, F32), {"recipe": "single-level", "amax": 1}, ValueError, "no global scale"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        nvfp4.quantize(x, **options)


@every_recipe
@given(seed=st.integers(0, 999), rows=st.integers(1, 9), blocks=st.integers(1, 5))
def test_negating_the_input_negates_the_values(recipe, seed, rows, blocks):
    x = wild(seed, rows, 16 * blocks)
    values, negated = (nvfp4.quantize(v, recipe=recipe).dequantize() for v in (x, -x))
    np.testing.assert_array_equal(values, -negated)


@given(seed=st.integers(0, 999))
def test_search_beats_the_plain_scale_in_every_block(seed):
    x = gaussian(seed, 8, 64, dtype=F32)
    searched = nvfp4.quantize(x)
    plain = nvfp4.quantize(x, recipe="modelopt", global_scale=searched.global_scale)
    ours, theirs = (((w.dequantize() - x) ** 2).reshape(-1, 16).sum(1) for w in (searched, plain))
    assert np.all(ours <= theirs * 1.0001)


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 13).map(lambda blocks: 16 * blocks)),
    lowest=st.integers(-150, 100),
    spread=st.sampled_from([1, 8, 24]),
    amax=st.sampled_from([None, None, 0, 1e-40, 1e-20, 1, 3e38]),
)
def test_kernel_equals_twin(recipe, dtype, seed, shape, lowest, spread, amax):
    lowest = lowest % 14 - 26 if dtype == F16 else lowest
    x = wild(seed, *shape, dtype=dtype, exponents=(lowest, lowest + spread))
    options = {"recipe": recipe, "amax": None if recipe == "single-level" else amax}
    w, twin = nvfp4.quantize(on("cuda", x), **options), nvfp4.quantize(x, **options)
    assert_same_bytes(w, twin)
    assert_same_bytes(w.dequantize(dtype=dtype), twin.dequantize(dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_bad_amax_on_the_device_gives_nan(cp, bad):
    w = nvfp4.quantize(on("cuda", gaussian(0, 2, 32)), amax=cp.asarray(bad, F32))
    assert np.isnan(w.dequantize().get()).all()


@pytest.mark.parametrize(
    ("source", "target", "amax"),
    [
        (F16, F16, 60000),
        (F16, F16, 65504),
        (F32, F16, 65504),
        (BF16, BF16, 255 * 2.0**120),
        (F32, F32, float(np.finfo(F32).max)),
    ],
)
def test_values_at_the_end_of_a_type_decode_into_it(device, source, target, amax):
    x = np.random.default_rng(0).uniform(-1, 1, (512, 64))
    x[:, ::16] = 1
    x = (x * amax).astype(source)
    w = nvfp4.quantize(on(device, x))
    assert relative_error(w.dequantize(dtype=target), x) < 0.1
    assert_same_bytes(w, nvfp4.quantize(x))


def test_a_number_too_large_for_any_float_is_refused():
    with pytest.raises(ValueError, match="amax is inf"):
        nvfp4.quantize(gaussian(0, 1, 16), amax=10**400)


@pytest.mark.parametrize("recipe", nvfp4.RECIPES)
def test_with_a_static_scale_a_row_does_not_depend_on_the_batch(device, recipe):
    def quantized(_, x):
        w = host(nvfp4.quantize(x, recipe=recipe, amax=None if recipe == "single-level" else 9))
        return w.codes, w.scales

    assert_batch_invariant(device, quantized, rows_of(0, 48, BF16))
