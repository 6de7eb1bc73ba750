"""The twins' slabs change no byte, and keep their memory near the size of the result."""

import sys

import numpy as np
import pytest
from helpers import with_peak

from metrale import nvfp4
from metrale.bench.operations import CALLS
from metrale.reference import slabs
from metrale.testing import OPERATIONS, Case, assert_same
from metrale.testing.cases import _Run

# Their twins work on the whole input at once.
UNCUT = {
    "nvfp4.swizzle_scales",
    "nvfp4.unswizzle_scales",
    "nvfp4.transpose",
    "moe.sort",
    "decode.sample",
}


def twin_modules():
    return [module for name, module in sys.modules.items() if name.startswith("metrale.reference")]


@pytest.fixture
def cuts(monkeypatch):
    """Each slab that a twin takes."""
    taken, real = [], slabs.slabs

    def recording(*args, **options):
        for slab in real(*args, **options):
            taken.append(slab)
            yield slab

    for module in twin_modules():
        if vars(module).get("slabs") is real:
            monkeypatch.setattr(module, "slabs", recording)
    return taken


def shrink_every_slab(monkeypatch):
    monkeypatch.setattr(slabs, "VALUES", 200)
    for module in twin_modules():
        for name, size in list(vars(module).items()):
            if name.endswith("_AT_ONCE"):
                monkeypatch.setattr(module, name, max(size >> 5, 7))


def outcome(case):
    """The results, and the arguments afterwards, since some operations only write into those."""
    run = _Run(case._call)
    results = run.call(case._call.function)
    return flat(run.on_host((results, *run.bound.arguments.values())))


def flat(value):
    if isinstance(value, tuple):
        return [leaf for each in value for leaf in flat(each)]
    return [value] if isinstance(value, np.ndarray | nvfp4.Tensor) else []


@pytest.mark.parametrize("operation", sorted(UNCUT))
def test_no_twin_with_slabs_is_left_out(monkeypatch, cuts, operation):
    shrink_every_slab(monkeypatch)
    for seed in range(4):
        case = Case(operation, seed)
        cuts.clear()
        case.expected()
        assert not cuts


@pytest.mark.parametrize("operation", [each for each in OPERATIONS if each not in UNCUT])
def test_small_slabs_change_no_byte(monkeypatch, cuts, operation):
    sizes = {"length": 400} if operation == "attention.attend" else {}
    cases = [Case(operation, seed, **sizes) for seed in range(4)]
    cuts.clear()
    wholes = [outcome(case) for case in cases]
    usual = cuts.copy()
    cuts.clear()
    shrink_every_slab(monkeypatch)
    for case, whole in zip(cases, wholes, strict=True):
        for pair in zip(outcome(case), whole, strict=True):
            assert_same(*pair)
    assert len(cuts) > len(usual)


@pytest.mark.parametrize("name", ["rms_norm", "add", "gate", "embed", "route", "write_entries"])
def test_a_large_input_needs_little_more_than_its_result(name):
    function, given = CALLS[name](8192, 512)
    _, peak = with_peak(lambda: function(*given))
    assert peak < 2 * 8192 * 512 * 2  # twice a BF16 matrix
