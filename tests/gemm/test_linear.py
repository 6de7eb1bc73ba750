"""`linear` against float64, on the twin and on the kernels."""

import numpy as np
import pytest
from helpers import (
    any_tensor,
    assert_is_product,
    assert_same_bytes,
    both_architectures,
    gaussian,
    host,
    on,
    planned_for,
    relative_error,
)
from hypothesis import given
from hypothesis import strategies as st

from metrale import gemm, nvfp4, reference
from metrale.gemm import on_gpu
from metrale.reference.floats import BF16, E4M3_VALUES, F16, F32

both_dtypes = pytest.mark.parametrize("dtype", [BF16, F16])
both_loops = pytest.mark.parametrize("m", [3, 70])


def weights(kind, n, k):
    values = gaussian(1, n, k, sigma=0.05)
    return nvfp4.quantize(values, recipe="modelopt") if kind == "nvfp4" else values


@both_architectures
@pytest.mark.parametrize("kind", ["nvfp4", "bf16"])
@pytest.mark.parametrize("k", [16, 48, 576, 2880, 5472])
def test_awkward_sizes(device, gpu, kind, k):
    for n in (1, 130, 464):
        w = weights(kind, n, k)
        for m in (0, 1, 17, 129):
            x = gaussian(0, m, k)
            with planned_for(gpu, device):
                assert_is_product(gemm.linear(on(device, x), on(device, w)), x, w)


@both_architectures
@both_dtypes
@pytest.mark.parametrize("m", [1, 16, 64])
def test_each_scale_comes_out_exactly(device, gpu, dtype, m):
    scales = np.arange(0x80, dtype=np.uint8)[:, None].repeat(4, axis=1)
    w = nvfp4.Tensor(np.full((0x80, 32), 0x22, np.uint8), scales)
    with planned_for(gpu, device):
        y = gemm.linear(on(device, np.eye(m, 64, dtype=F32).astype(dtype)), on(device, w))
    np.testing.assert_array_equal(host(y).astype(F32), np.tile(E4M3_VALUES[:0x80], (m, 1)))


@both_loops
@both_dtypes
@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("wide_bias", [False, True])
def test_bias_and_a_global_scale_for_each_row(device, m, dtype, divides, wide_bias):
    w = any_tensor(0, 75, 208)
    if divides:
        w = nvfp4.Tensor(w.codes, w.scales, 1 / w.global_scale, divides=True)
    x, bias = gaussian(1, m, 208, dtype=dtype), gaussian(2, 75, dtype=F32 if wide_bias else dtype)
    y = gemm.linear(on(device, x), on(device, w), bias=on(device, bias))
    assert y.dtype == dtype
    assert_is_product(y, x, w, bias)


@both_loops
def test_fused_parts_multiply_as_the_parts_do(device, m):
    amaxes = [5.25, 4.97, 0.66]
    parts = [nvfp4.quantize(gaussian(i, 40, 64, sigma=a / 4), amax=a) for i, a in enumerate(amaxes)]
    x = gaussian(9, m, 64)
    y = gemm.linear(on(device, x), nvfp4.concatenate([part.to(device) for part in parts]))
    assert_is_product(y, x, np.concatenate([part.dequantize() for part in parts]))


@both_loops
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_activations_of_extreme_size(device, m, size):
    x, w = gaussian(0, m, 128, sigma=size), weights("nvfp4", 40, 128)
    y = gemm.linear(on(device, x), on(device, w))
    assert relative_error(y, x.astype(float) @ w.dequantize().T) < 2.0**-8


@both_architectures
@both_loops
@pytest.mark.parametrize("kind", ["nvfp4", "bf16"])
def test_nan_stays_in_its_token(device, gpu, m, kind):
    # K ends within a chunk, so a read past the end of token 0 would meet the NaN.
    x, w = gaussian(0, m, 80), weights(kind, 40, 80)
    x[1, 0] = np.nan
    with planned_for(gpu, device):
        is_nan = np.isnan(host(gemm.linear(on(device, x), on(device, w))).astype(F32))
    assert is_nan[1].all()
    assert is_nan.sum() == 40


@both_loops
@pytest.mark.parametrize("k", [0, 1, 24, 77])
@pytest.mark.parametrize(("dtype", "stored"), [(BF16, BF16), (F16, F16), (F16, BF16)])
def test_plain_weights_of_any_width(device, m, k, dtype, stored):
    x, w = gaussian(0, m, k, dtype=dtype), gaussian(1, 37, k, dtype=stored)
    bias = gaussian(2, 37, dtype=dtype)
    y = gemm.linear(on(device, x), on(device, w), bias=on(device, bias))
    assert_is_product(y, x, w.astype(F32).astype(dtype), bias)


@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (2, 0, 32), (4, 0)])
@pytest.mark.parametrize("n", [0, 5])
@pytest.mark.parametrize("recipe", [None, "modelopt"])
def test_leading_and_empty_dimensions(device, shape, n, recipe):
    x, w = gaussian(0, *shape), weights("nvfp4", n, shape[-1])
    y = gemm.linear(on(device, x), on(device, w), x_recipe=recipe)
    assert_is_product(y, x if recipe is None else nvfp4.quantize(x, recipe=recipe), w)


@both_loops
@both_dtypes
@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "modelopt"},
        {"recipe": "modelopt", "global_scale": 0.0013},
        {"recipe": "compressed-tensors", "global_scale": 700},
        {"recipe": "search", "amax": 3},
        {"recipe": "torchao"},
        {"recipe": "single-level"},
    ],
    ids=str,
)
def test_w4a4_is_the_product_of_the_quantised_activations(device, m, dtype, options):
    x, w = on(device, gaussian(0, m, 208, dtype=dtype)), on(device, weights("nvfp4", 75, 208))
    quantized = nvfp4.quantize(x, **options)
    y = gemm.linear(x, w, **{f"x_{name}": value for name, value in options.items()})
    assert_is_product(y, quantized, w)
    assert_same_bytes(gemm.linear(quantized, w, dtype=dtype), y)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [20, 333])
def test_slabs_change_no_byte(monkeypatch, m):
    monkeypatch.setattr(on_gpu, "ROUNDED_X_BYTES", (m // 3 + 1) * 1024 * 2)
    monkeypatch.setattr(on_gpu, "MOST_TOKENS", m // 2 - 1)
    x, w = gaussian(0, m, 1024), weights("nvfp4", 75, 1024)
    for operand, recipe in [(x, None), (x, "modelopt"), (nvfp4.quantize(x), None)]:
        y = gemm.linear(on("cuda", operand), on("cuda", w), x_recipe=recipe)
        assert_same_bytes(y, gemm.linear(operand, w, x_recipe=recipe))


@given(rows=st.lists(st.integers(0, 39), max_size=4), columns=st.slices(130))
@pytest.mark.parametrize("recipe", [None, "modelopt"])
def test_the_twin_computes_a_part_alone(recipe, rows, columns):
    x, w, bias = gaussian(0, 2, 20, 1040), any_tensor(1, 130, 1040), gaussian(2, 130)
    whole = reference.gemm.linear(x, w, bias=bias, x_recipe=recipe).reshape(40, 130)
    part = reference.gemm.linear(x, w, bias=bias, x_recipe=recipe, rows=rows, columns=columns)
    assert_same_bytes(part, whole[rows][:, columns])


@pytest.mark.parametrize("kind", ["nvfp4", "bf16"])
def test_the_twin_with_blas_sums(kind):
    x, w = gaussian(0, 5, 576), weights(kind, 130, 576)
    with reference.arithmetic("blas"):
        assert_is_product(gemm.linear(x, w), x, w)


X, W = gaussian(0, 2, 32), weights("nvfp4", 5, 32)


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "message"),
    [
        (X.astype(F32), W, {}, TypeError, "x has dtype float32; it must be bfloat16 or float16"),
        (X.view(np.uint16), W, {}, TypeError, "uint16"),
        (X[:, :24], W, {}, ValueError, r"w has shape \(5, 32\).*\(N, 24\)"),
        (X, W[0], {}, ValueError, r"w has shape \(32,\)"),
        (X, gaussian(0, 5, 32, dtype=F16), {}, TypeError, "w has dtype float16"),
        (X, W, {"bias": np.zeros(4, F32)}, ValueError, r"bias has shape \(4,\)"),
        (X, W, {"bias": np.zeros(5, F16)}, TypeError, "bias has dtype float16"),
        (X, W, {"out": np.zeros((2, 4), BF16)}, ValueError, "out has shape"),
        (X, W, {"out": np.broadcast_to(np.zeros(5, BF16), (2, 5))}, ValueError, "broadcast"),
        (X, W, {"dtype": F16}, TypeError, "dtype is float16; it must be bfloat16"),
        (X, W, {"x_amax": 1}, ValueError, "x_recipe is missing"),
        (X, W, {"x_recipe": "fp4"}, ValueError, "x_recipe is 'fp4'"),
        (X[:, :24], gaussian(0, 5, 24), {"x_recipe": "search"}, ValueError, "multiple of 16"),
        (W, W, {"x_recipe": "search"}, TypeError, "NVFP4 already"),
        (any_tensor(0, 2, 32), W, {}, ValueError, "for each row"),
        (np.broadcast_to(X[0], (1 << 29, 32)), W, {}, ValueError, "limit"),
    ],
)
def test_bad_arguments_are_named(x, w, options, error, message):
    with pytest.raises(error, match=message):
        gemm.linear(x, w, **options)
