"""The twin of the hardware's exponential, against float64 and against the instruction."""

import json
from importlib import import_module

import numpy as np
import pytest
from helpers import DATA, assert_same_bytes
from typer.testing import CliRunner

from metrale import reference
from metrale.cli import app
from metrale.reference.ex2 import ex2
from metrale.reference.floats import F32
from metrale.testing import exponential

doctor = import_module("metrale.cli.doctor")
INPUTS = exponential.seeded_inputs()


def fractions(step=1):
    return np.arange(0, 1 << 23, step).astype(F32) * F32.type(2.0**-23)


def test_it_gives_an_h100_s_recorded_results():
    with np.load(DATA / "h100_ex2.npz") as recorded:
        assert exponential.differences(recorded["y"], recorded["x"]).tolist() == []


def test_it_is_within_two_units_in_the_last_place():
    """As the PTX manual says of the instruction."""
    x = np.concatenate([fractions(7), -fractions(7), INPUTS[(INPUTS >= -126) & (INPUTS < 128)]])
    rounded = np.exp2(x.astype(float)).astype(F32)
    assert np.abs(ex2(x).view(np.int32) - rounded.view(np.int32)).max() <= 2


def test_whole_numbers_are_exact():
    whole = np.arange(-126, 128, dtype=np.int32)
    assert_same_bytes(ex2(whole.astype(F32)), np.ldexp(F32.type(1), whole))


def test_the_edges():
    x = np.array([-0.0, 1e-45, -1e-45, -126.00001, -1e30, -np.inf, 128, 1e30, np.inf, np.nan], F32)
    np.testing.assert_array_equal(ex2(x), [1, 1, 1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan])


def test_no_weight_of_a_softmax_is_above_one():
    assert ex2(-np.abs(INPUTS[~np.isnan(INPUTS)])).max() == 1


def test_blas_arithmetic_takes_numpy_s():
    with reference.arithmetic("blas"):
        assert_same_bytes(ex2(fractions(999)), np.exp2(fractions(999)))


@pytest.mark.gpu
def test_this_card_gives_the_same_for_every_fraction():
    x = np.concatenate([fractions(), -fractions(5), INPUTS])
    assert exponential.differences(exponential.card_powers(x, 0), x).tolist() == []


@pytest.mark.parametrize("wrong", [0, 3])
def test_doctor_reports_a_card_that_differs(monkeypatch, wrong):
    powers = ex2(INPUTS)
    powers.view("u4")[np.isnan(powers)] = 0xFFC00123
    powers.view("u4")[:wrong] += 1
    for name in doctor._PROBES.keys() - {"ex2"}:
        monkeypatch.setitem(doctor._PROBES, name, lambda: "sound")
    monkeypatch.setattr(doctor.probe, "driver_library", object)
    monkeypatch.setattr(doctor, "_device", lambda: 0)
    monkeypatch.setattr(exponential, "card_powers", lambda inputs, device: powers)

    text, as_json = (CliRunner().invoke(app, ["doctor", *flag]) for flag in ([], ["--json"]))
    finding = json.loads(as_json.stdout)["ex2"]
    assert text.exit_code == as_json.exit_code == (not finding["ok"]) == (wrong > 0)
    assert f"{'3 of' if wrong else 'all'} {len(INPUTS):,}" in finding["detail"]
    assert ("may not give their bytes" in text.stdout) == (wrong > 0)
