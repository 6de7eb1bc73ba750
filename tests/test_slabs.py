"""The twins' slabs change no byte, and keep their memory near the size of the result."""

import pytest
from helpers import with_peak

from metrale.bench.operations import CALLS
from metrale.reference import slabs
from metrale.testing import OPERATIONS, Case, assert_same


def arrays_of(result):
    return [
        each for each in (result if isinstance(result, tuple) else [result]) if each is not None
    ]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_small_slabs_change_no_byte(monkeypatch, operation):
    cases = [Case(operation, seed) for seed in range(4)]
    wholes = [case.run() for case in cases]
    monkeypatch.setattr(slabs, "VALUES", 700)
    for case, whole in zip(cases, wholes, strict=True):
        for pair in zip(arrays_of(case.run()), arrays_of(whole), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("name", ["rms_norm", "add", "gate", "embed", "route", "write_entries"])
def test_a_large_input_needs_little_more_than_its_result(name):
    function, given = CALLS[name](8192, 512)
    _, peak = with_peak(lambda: function(*given))
    assert peak < 2 * 8192 * 512 * 2  # twice a BF16 matrix
