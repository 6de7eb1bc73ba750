"""Holds an operation to giving each row the same bytes, whatever the batch."""

import numpy as np

from helpers import A100, assert_same_bytes, host, on, planned_for, wild
from metrale.reference import H100, Gpu
from metrale.reference.floats import F16

ROWS = 8193
SIZES = 1, 2, 17, 133, 1000, ROWS
# Rounding to FP16 shows another order of sums in about one value of 10,000, so one row is too few.
_LEAST_COMPARED = 256


def rows_of(seed, width, dtype=F16):
    """Some of them have a NaN or an infinity, which must not reach the others."""
    rows = wild(seed, ROWS, width, dtype=dtype, exponents=(-3, 3))
    rows[5::50, 0], rows[6::50, -1], rows[7::50] = np.nan, np.inf, 0
    return rows


def assert_batch_invariant(device, function, *inputs):
    """function(device, *rows) returns arrays with a row for each. The twin gives the standard."""
    expected = function("cpu", *inputs)
    # These twins take no GPU.
    for gpu in [H100] if device == "cpu" else [A100, Gpu(80, 3), H100, Gpu(90, 2)]:
        with planned_for(gpu, device):
            for chosen in _batches():
                results = function(device, *(on(device, each[chosen]) for each in inputs))
                for result, whole in zip(results, expected, strict=True):
                    assert_same_bytes(host(result), whole[chosen])


def _batches():
    random = np.random.RandomState(0)
    for size in SIZES:
        for _ in range(0, _LEAST_COMPARED, size):
            chosen = random.permutation(ROWS)[:size]
            if size > 2:
                chosen[[0, size // 2, -1]] = 0  # one row, at several places
            yield chosen
