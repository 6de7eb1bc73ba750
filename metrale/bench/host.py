"""Cases that time the host: eager calls, the first compile, and the twins."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from .. import gemm, nvfp4, runtime
from ..reference.floats import BF16, F32
from .kernels import Result, gaussian, options, weight
from .timing import host_microseconds

_ROUND_CALLS, _EAGER_ROUNDS = 100, 9
EAGER_CALLS = _ROUND_CALLS * _EAGER_ROUNDS
_TWIN_ROUNDS = 3


def _linear_call(kind: str, m: int, n: int, k: int) -> Callable[[], object]:
    return partial(gemm.linear, gaussian(0, m, k), weight(kind, gaussian(1, n, k)), **options(kind))


def eager_linear(kind: str, m: int, n: int, k: int) -> Result:
    return eager(_linear_call(kind, m, n, k))


def eager(call: Callable[[], object]) -> Result:
    """The host's time for a warm call that allocates its result."""
    times = []
    for _ in range(_EAGER_ROUNDS):
        times.append(host_microseconds(call, _ROUND_CALLS))
        runtime.cupy().cuda.Device().synchronize()
    return {"us": statistics.median(times)}


def first_linear(kind: str, m: int, n: int, k: int) -> Result:
    """The first call of a new process with an empty kernel cache, and NVRTC's turned off."""
    script = (
        f"from {__name__} import _linear_call, host_microseconds;"
        f"print(host_microseconds(_linear_call{kind, m, n, k}))"
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"METRALE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    return {"us": float(printed)}


def twin_linear(kind: str, m: int, n: int, k: int) -> Result:
    x, w = host_gaussian(0, m, k), weight(kind, host_gaussian(1, n, k))
    result = twin(partial(gemm.linear, x, w, **options(kind)))
    return result | {"ns_per_product": result["us"] * 1e3 / (m * n * k)}


def twin_quantize(recipe: str, n: int, k: int) -> Result:
    return twin(partial(nvfp4.quantize, host_gaussian(0, n, k), recipe=recipe))


def host_gaussian(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, F32).astype(BF16)


def twin(call: Callable[[], object]) -> Result:
    us = statistics.median(host_microseconds(call) for _ in range(_TWIN_ROUNDS))
    tracemalloc.start()
    try:
        call()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return {"us": us, "peak_mb": peak / 1e6}
