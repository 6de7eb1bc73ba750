"""The notebooks run in any folder, with no Jupyter, and give the figures in their prose."""

import json

import numpy as np
import pytest
from helpers import ROOT

pyplot = pytest.importorskip("matplotlib.pyplot")

FOLDER = ROOT / "notebooks"
every_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem
)


def code_cells(path):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Gives a notebook's variables, and the axes of each figure that it drew."""
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    pyplot.close("all")

    def run(name):
        variables, drawn = {}, []
        for cell in code_cells(FOLDER / f"{name}.ipynb"):
            exec(compile("".join(cell["source"]), f"{name}, {cell['id']}", "exec"), variables)
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                figure.draw_without_rendering()
                drawn.append(figure.axes[0])
                pyplot.close(figure)
        return variables, drawn

    return run


@every_notebook
def test_a_notebook_has_a_test_and_no_outputs(path):
    assert f"test_{path.stem}" in globals()
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells(path))


@every_notebook
def test_jupyter_can_open_it(path):
    nbformat = pytest.importorskip("nbformat")
    assert nbformat.validator.isvalid(json.loads(path.read_bytes()))


def test_nvfp4(run):
    found, (error, codes, _, swizzle) = run("nvfp4")
    usual, searched = found["usual"], found["searched"]
    assert (np.abs(usual.errors).argmax(), f"{usual.scaled[2]:.2f}") == (2, "5.36")
    assert "error = 0.081" in repr(usual)
    assert "error = 0.074" in repr(searched)
    assert searched.scale < searched.raw_scale
    assert [line.get_label()[-5:] for line in error.lines] == ["0.095", "0.081"]
    peaks = [line.get_ydata().max() for line in error.lines]
    assert peaks[1] / peaks[0] == pytest.approx(0.5, abs=0.05)
    assert codes.containers[1][-1].get_height() < codes.containers[0][-1].get_height()
    assert found["errors"] == {"modelopt": 0.095, "single-level": 0.26}
    assert found["shrunk"]["single-level"].scales.max() < 8
    assert sum(text.get_text() == "-" for text in swizzle.child_axes[1].texts) > 256


def test_kv_cache(run):
    found, (_, errors, _) = run("kv_cache")
    costs = found["costs"]
    assert round(costs[4][0]) == 6
    assert set(costs["qjl"]) == {3}
    assert found["lengths"][np.less(costs[2], 3)][0] == 1536
    curves = {line.get_label(): line.get_ydata() for line in errors.lines}
    assert curves["layer 5"][[0, 2]] == pytest.approx([0.03, 0.36], abs=0.005)
    assert curves["layer 20"][[0, 2]] == pytest.approx([0.02, 0.09], abs=0.005)
    assert found["compressed"] == pytest.approx({5: 54, 20: 27}, abs=0.5)


def test_find_a_bug(run):
    found, _ = run("find_a_bug")
    assert list(found["first"].causes) == ["swapped nibbles", "another tie rule"]
    assert list(found["second"].causes) == ["another tie rule"]
    assert found["second"].differences[0].count == 80
    assert found["block"].scaled[found["place"][1] % 16] == -1.25
    assert found["third"].equal
    assert set(found["candidates"].recipes) == {"modelopt", "torchao", "compressed-tensors"}
    assert list(found["failures"][0].causes) == ["signed zeros"]
    assert [verdict.within for verdict in found["verdicts"].values()] == [True, False]
