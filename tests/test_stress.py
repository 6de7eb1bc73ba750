"""Random hard cases of every operation, kernel against twin. --stress-seeds sets how many."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import A100, planned_for

from metrale import nvfp4
from metrale.reference import Gpu
from metrale.testing import OPERATIONS, Case

# With two SMs, a small case takes the paths that a large one takes on a whole GPU.
GPUS = [("own", None), ("two-sms", Gpu(90, 2)), ("own", None), ("portable", A100)]


def pytest_generate_tests(metafunc):
    if "seed" not in metafunc.fixturenames:
        return
    limits = metafunc.config.getoption("--stress-seeds") or str(len(GPUS))
    seeds = range(*map(int, limits.split(":")))
    chosen = {seed: GPUS[seed % len(GPUS)] for seed in seeds}
    metafunc.parametrize(
        ("seed", "gpu"),
        [pytest.param(seed, gpu, id=f"{seed}-{name}") for seed, (name, gpu) in chosen.items()],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("operation", OPERATIONS)
def test_kernel_against_twin(operation, seed, gpu):
    with planned_for(gpu, "cuda") if gpu else nullcontext():
        Case(operation, seed).check(device="cuda")


def full_case(operation):
    """A hard case that is empty, or all NaN, tests no arithmetic. This one is neither."""
    return Case(operation, 1, plain=True, values="gaussian")


@pytest.mark.gpu
@pytest.mark.parametrize("plans", dict(GPUS))
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_gpus_plans_meet_real_numbers(operation, plans):
    gpu = dict(GPUS)[plans]
    with planned_for(gpu, "cuda") if gpu else nullcontext():
        full_case(operation).check(device="cuda")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_those_cases_have_real_numbers(operation):
    result = full_case(operation).expected()
    result = result[-1] if operation == "moe.grouped_up" else result  # it may have no gate
    result = result[0] if isinstance(result, tuple) else result
    if result is not None:  # as for a writer, whose arguments are compared
        values = result.dequantize() if isinstance(result, nvfp4.Tensor) else result
        with np.errstate(invalid="ignore"):
            assert (np.isfinite(values) & (values != 0)).any()
