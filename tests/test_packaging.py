"""What a wheel needs. A checkout works without any of it, so no other test would notice."""

import subprocess
import sys
import tomllib

from helpers import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]


def test_every_package_is_listed():
    found = set(SETUPTOOLS["package-dir"])
    for package, folder in ({"metrale": "metrale"} | SETUPTOOLS["package-dir"]).items():
        modules = (path.relative_to(ROOT / folder) for path in (ROOT / folder).rglob("*.py"))
        found |= {".".join([package, *module.parent.parts]) for module in modules}
    assert sorted(found) == SETUPTOOLS["packages"]


def test_every_kernel_source_is_shipped():
    kernels, patterns = ROOT / "kernels", SETUPTOOLS["package-data"]["metrale.kernels"]
    shipped = {path for pattern in patterns for path in kernels.glob(pattern)}
    assert shipped == {path for path in kernels.rglob("[!.]*") if path.is_file()}


def test_every_data_file_is_shipped():
    package, patterns = ROOT / "metrale", SETUPTOOLS["package-data"]["metrale"]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    assert shipped == {package / "py.typed", *package.rglob("*.npz")}


def test_ci_pins_every_dependency_to_its_lowest_version():
    command = [sys.executable, ROOT / ".ci" / "lowest.py", "cuda12", "plots"]
    pins = subprocess.check_output(command, text=True).split()
    assert all("==" in pin for pin in pins)
    assert {"typer==0.17.5", "tokenizers==0.22.1,<1", "cupy-cuda12x==14"} <= set(pins)


def test_loading_a_model_imports_no_testing_or_plotting():
    script = """import sys, metrale
metrale.models.load("tests/data/checkpoints/modelopt")
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "metrale.models" in loaded
    assert not {"metrale.testing", "metrale.plots", "metrale.bench"} & set(loaded)
