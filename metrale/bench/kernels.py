"""Cases that time kernels in a graph. Each checks its result against the twin first."""

from functools import partial
from typing import Any

import numpy as np

from .. import gemm, nvfp4, reference, runtime
from ..common.arrays import Array
from ..formats.weights import format_of
from ..reference.floats import BF16
from .timing import graph_microseconds, input_sets

Result = dict[str, Any]

# What an H100 80GB HBM3 was measured to deliver.
_READ_BYTES_PER_US, _COPY_BYTES_PER_US, _FLOP_PER_US = 3.18e6, 3.0e6, 800e6
_LAUNCH_US = 0.7

NVFP4_BYTES = 9 / 16
_AMAX = 6.0
_SAMPLE = 24


def gaussian(seed: int, *shape: int) -> Array:
    cp = runtime.cupy()
    return cp.random.default_rng(seed).standard_normal(shape, dtype=cp.float32).astype(BF16)


def weight(kind: str, values: Array) -> Array | nvfp4.Tensor:
    return values if kind == "bf16" else nvfp4.quantize(values, recipe="modelopt")


def options(kind: str) -> dict[str, Any]:
    return {"x_recipe": "modelopt", "x_global_scale": _AMAX / 2688} if kind == "w4a4" else {}


def linear(kind: str, m: int, n: int, k: int) -> Result:
    weight_bytes = n * k * (2 if kind == "bf16" else NVFP4_BYTES)
    weights = [weight(kind, gaussian(1 + i, n, k)) for i in range(input_sets(weight_bytes))]
    x = gaussian(0, m, k)
    y = gemm.linear(x, weights[0], **options(kind))

    rows, columns = _sample(m), _sample(n)
    w = format_of(weights[0]).moved(weights[0], None)
    gpu = runtime.current_gpu()
    twin = reference.gemm.linear(x.get(), w, gpu=gpu, rows=rows, columns=columns, **options(kind))
    require_same(y.get()[np.ix_(rows, columns)], twin)

    us = graph_microseconds([partial(gemm.linear, x, w, out=y, **options(kind)) for w in weights])
    return product_result(us, weight_bytes + x.nbytes + y.nbytes, m * n * k)


def quantize(recipe: str, n: int, k: int) -> Result:
    call = partial(nvfp4.quantize, recipe=recipe, amax=None if recipe == "single-level" else _AMAX)
    inputs = [gaussian(seed, n, k) for seed in range(input_sets(2 * n * k))]
    outputs = [call(x) for x in inputs]

    rows = _sample(n)
    twin = call(inputs[0].get()[rows])
    require_same(outputs[0].codes.get()[rows], twin.codes)
    require_same(outputs[0].scales.get()[rows], twin.scales)

    us = graph_microseconds([partial(call, x, out=w) for x, w in zip(inputs, outputs, strict=True)])
    return copy_result(us, n * k * (2 + NVFP4_BYTES))


def _sample(size: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, _SAMPLE).astype(int))


def require_same(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.tobytes() != expected.tobytes():
        raise RuntimeError("the GPU's bytes differ from the twin's, so the case was not timed")


def product_result(us: float, moved_bytes: float, products: int) -> Result:
    floor_us = max(moved_bytes / _READ_BYTES_PER_US, 2 * products / _FLOP_PER_US)
    return _result(us, moved_bytes, floor_us)


def copy_result(us: float, moved_bytes: float) -> Result:
    return _result(us, moved_bytes, moved_bytes / _COPY_BYTES_PER_US)


def _result(us: float, moved_bytes: float, floor_us: float) -> Result:
    return {"us": us, "floor_us": max(floor_us, _LAUNCH_US), "gb_per_s": moved_bytes / us / 1e3}
