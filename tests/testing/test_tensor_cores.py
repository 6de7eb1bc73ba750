"""`metrale doctor`'s check of the tensor-core rule."""

import json
import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from helpers import A100, assert_same_bytes
from typer.testing import CliRunner

from metrale import runtime
from metrale.cli import app
from metrale.reference import H100, Gpu
from metrale.reference.floats import F32, round_to
from metrale.reference.rules import RULES
from metrale.testing import tensor_cores
from metrale.testing.tensor_cores import KINDS, differences, seeded_operands, twin_sums

doctor = import_module("metrale.cli.doctor")
OPERANDS = seeded_operands()


def test_each_kind_tells_the_rules_apart_in_each_type():
    ampere, hopper = (round_to(twin_sums(OPERANDS, gpu), F32).view("u4") for gpu in (A100, H100))
    assert np.count_nonzero(ampere != hopper, axis=(2, 3, 4)).min() >= 5


@pytest.mark.parametrize("arch", RULES)
@pytest.mark.parametrize(
    ("field", "change"), [("products", -4), ("kept_bits", -1), ("kept_bits", 1), ("lowest_top", 6)]
)
def test_a_rule_with_one_other_number_is_noticed(monkeypatch, arch, field, change):
    rule, gpu = RULES[arch], Gpu(arch, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Gpu, "rule", rule._replace(**{field: getattr(rule, field) + change}))
        sums = twin_sums(OPERANDS, gpu)
    assert differences(sums, OPERANDS, gpu)


def test_the_operands_reach_the_edges():
    (a, b, c), (sums, _) = OPERANDS[0], twin_sums(OPERANDS, H100)
    for dtype_a, least in zip((a, OPERANDS[1].a), (2.0**-126, 2.0**-14), strict=True):
        assert ((dtype_a != 0) & (np.abs(dtype_a.astype(F32)) < least)).any()
    assert ((sums != 0) & (np.abs(sums) < 2.0**-126)).any()
    assert np.isnan(sums).any()
    rows, columns = (np.isfinite(side.astype(F32)).all(axis=-1) for side in (a, b))
    assert np.isinf(sums[rows[..., None] & columns[..., None, :] & np.isfinite(c)]).any()


@pytest.fixture
def examine(monkeypatch):
    """Runs the command on a card that is sound, but for giving these sums."""

    def run(gpu, sums):
        for name in doctor._PROBES.keys() - {"rule"}:
            monkeypatch.setitem(doctor._PROBES, name, lambda: "sound")
        monkeypatch.setattr(doctor.probe, "driver_library", object)
        monkeypatch.setattr(doctor, "_device", lambda: 0)
        monkeypatch.setattr(runtime, "real_gpu", lambda device: gpu)
        monkeypatch.setattr(tensor_cores, "card_sums", lambda operands, device: sums)
        text, as_json = (CliRunner().invoke(app, ["doctor", *flag]) for flag in ([], ["--json"]))
        finding = json.loads(as_json.stdout)["rule"]
        assert text.exit_code == as_json.exit_code == (not finding["ok"])
        assert finding["detail"] in text.stdout
        assert ("Kernels and twins work." in text.stdout) == finding["ok"]
        return finding["ok"], finding["detail"]

    return run


@pytest.mark.parametrize(("gpu", "name"), [(Gpu(89, 142), "Ampere"), (Gpu(120, 170), "Hopper")])
def test_a_rule_that_holds_is_named(examine, gpu, name):
    sums = twin_sums(OPERANDS, gpu)
    sums.view("u4")[np.isnan(sums)] = 0xFFC00123
    ok, detail = examine(gpu, sums)
    assert ok
    assert detail.startswith(f"{name}'s")
    assert f"all {sums.size:,}" in detail


def test_another_rule_that_fits_is_offered(examine):
    sums = twin_sums(OPERANDS, A100)
    ok, detail = examine(Gpu(120, 170), sums)
    assert not ok
    assert "differ from Hopper's rule" in detail
    assert "Ampere's rule gives them all" in detail
    with eval(detail.rpartition("under ")[2], {"runtime": runtime, "Gpu": Gpu}):
        assert runtime.current_gpu()[:2] == (120, 170)
        assert not differences(sums, OPERANDS, runtime.current_gpu())


def test_a_card_that_no_rule_fits(examine):
    sums = twin_sums(OPERANDS, A100)
    sums[0, KINDS.index("subnormals"), 1, 0, :3] = 1
    sums[1, KINDS.index("special values"), 0, 0, 0] = -0.0
    ok, detail = examine(A100, sums)
    assert not ok
    assert detail.startswith(f"4 of {sums.size:,} sums differ from Ampere's rule")
    assert "(subnormals: 3, special values: 1)" in detail
    assert "No known rule" in detail


@pytest.mark.gpu
def test_this_card_follows_its_rule():
    sums = tensor_cores.card_sums(OPERANDS, 0)
    assert_same_bytes(round_to(sums, F32), round_to(twin_sums(OPERANDS, runtime.real_gpu(0)), F32))


TIMED = """
import time
from metrale import runtime
from metrale.cli.doctor import _rule
runtime.cupy().empty(1)  # CuPy and its context are needed by the other findings too
start = time.perf_counter()
_rule()
print(time.perf_counter() - start)
"""


@pytest.mark.gpu
def test_the_check_takes_under_a_second_with_its_compile(tmp_path):
    environment = os.environ | {"METRALE_CACHE_DIR": str(tmp_path)}
    seconds = subprocess.check_output([sys.executable, "-c", TIMED], env=environment)
    assert len(list(tmp_path.glob("*.cubin"))) == 1
    assert float(seconds) < 1
