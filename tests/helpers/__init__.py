import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from metrale import gemm, nvfp4, runtime
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F32

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
A100 = Gpu(80, 108)
"""Its plans. Under `assume` the sums are those of the card here, if there is one."""
PORTABLE_ON_H100 = A100._replace(tensor_cores=90)
"""As the digests were recorded."""


def on(device, value):
    if isinstance(value, nvfp4.Tensor):
        return value.to(device)
    return value if device == "cpu" or value is None else runtime.cupy().asarray(value)


def with_peak(call):
    """Its result, and the most host memory that it held."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def host(value):
    if isinstance(value, nvfp4.Tensor):
        return value.to("cpu")
    return value if isinstance(value, np.ndarray) else value.get()


def planned_for(gpu, device):
    """Plans for `gpu`. Hopper's kernels run on nothing else, while the twins run anywhere."""
    if device != "cpu" and gpu.is_hopper and not runtime.real_gpu(0).is_hopper:
        pytest.skip("needs a Hopper GPU")
    if device != "cpu" and gpu.tensor_cores and gpu.rule != runtime.real_gpu(0).rule:
        pytest.skip(f"needs tensor cores with {gpu.rule.name}'s rule")
    return runtime.assume(gpu)


def gaussian(seed, *shape, dtype=BF16, sigma=1.0):
    # RandomState's stream is frozen, which the recorded digests need.
    return (np.random.RandomState(seed).standard_normal(shape) * sigma).astype(F32).astype(dtype)


def wild(seed, *shape, dtype=BF16, exponents=(-12, 6)):
    """Blocks of very different sizes, with zeros of both signs."""
    random = np.random.RandomState(seed)
    sizes = 2.0 ** random.randint(*exponents, (*shape[:-1], -(-shape[-1] // 16)))
    values = random.standard_normal(shape) * sizes.repeat(16, axis=-1)[..., : shape[-1]]
    return (values * (random.random_sample(shape) > 0.1)).astype(F32).astype(dtype)


def any_tensor(seed, n, k, **options):
    """Every code and every finite scale, with a global scale for each row."""
    random = np.random.RandomState(seed)
    codes = random.randint(0, 256, (n, k // 2)).astype(np.uint8)
    scales = random.randint(0, 0x7F, (n, k // 16)).astype(np.uint8)
    return nvfp4.Tensor(codes, scales, random.uniform(1e-3, 2e-3, n).astype(F32), **options)


def assert_same_bytes(actual, expected):
    actual, expected = host(actual), host(expected)
    if isinstance(expected, nvfp4.Tensor):
        assert actual.divides == expected.divides
        for part in ("codes", "scales", "global_scale"):
            assert_same_bytes(getattr(actual, part), getattr(expected, part))
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bytes(*pair)


def revealing_bias(x, w, **options):
    """A bias that cancels one sum in each column, so that its last float32 bits reach the result.

    Without it, rounding to 16 bits hides nearly every difference in the order of summation.
    """
    columns = np.arange(len(w))
    bias, device = np.zeros(len(w), F32), "cpu" if isinstance(x, np.ndarray) else "cuda"
    for _ in range(2):
        y = host(gemm.linear(x, w, bias=on(device, bias), **options))
        bias -= np.nan_to_num(y[columns % len(y), columns].astype(F32), posinf=0, neginf=0)
    return bias


def as_float64(value):
    value = host(value)
    return (value.dequantize() if isinstance(value, nvfp4.Tensor) else value).astype(np.float64)


def assert_is_product(y, x, w, bias=None):
    """Each element is within its own rounding, and that of float32 sums, of float64's."""
    y, x, w = host(y), as_float64(x), as_float64(w)
    exact = x @ w.T + (0 if bias is None else as_float64(bias))
    half_ulp = 2.0**-8 if y.dtype == BF16 else 2.0**-11
    sums = (x.shape[-1] / 16 + 8) * 2.0**-22 * (np.abs(x) @ np.abs(w).T)
    assert y.shape == exact.shape
    assert np.all(
        np.abs(y.astype(np.float64) - exact) <= half_ulp * np.abs(exact) + sums + 2.0**-25
    )


def relative_error(actual, expected):
    expected = as_float64(expected)
    return np.linalg.norm(as_float64(actual) - expected) / np.linalg.norm(expected)


def only_on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("device", ["cuda"])(test))


both_architectures = pytest.mark.parametrize("gpu", [H100, A100], ids=["hopper", "portable"])
