"""Random hard cases of every operation, kernel against twin. --stress-seeds sets how many."""

from contextlib import nullcontext

import pytest
from helpers import A100, planned_for

from metrale.reference import Gpu
from metrale.testing import OPERATIONS, Case

# With two SMs, a small case takes the paths that a large one takes on a whole GPU.
GPUS = [("own", None), ("two-sms", Gpu(90, 2)), ("own", None), ("portable", A100)]


def pytest_generate_tests(metafunc):
    seeds = range(*map(int, metafunc.config.getoption("--stress-seeds").split(":")))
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
