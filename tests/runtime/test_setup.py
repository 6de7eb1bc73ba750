"""The errors of an incomplete installation. No GPU is needed."""

import ctypes
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import A100
from typer.testing import CliRunner

from metrale import runtime
from metrale.cli import app
from metrale.reference import H100, Gpu
from metrale.runtime import devices, probe, setup


def fails(*_):
    raise RuntimeError("Failed to dlopen")


@pytest.fixture
def machine(monkeypatch):
    """Stand-ins for a working CUDA 13 installation, to be broken one at a time."""
    cuda = SimpleNamespace(
        driver=SimpleNamespace(get_build_version=lambda: 13000),
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0),
        Device=lambda index: SimpleNamespace(
            compute_capability="120", attributes={"MultiProcessorCount": 170}
        ),
    )
    modules = {
        "cupy": SimpleNamespace(__version__="14.2.0", cuda=cuda),
        "cuda.bindings": SimpleNamespace(__version__="13.0.3"),
        "cuda.bindings.driver": SimpleNamespace(cuDriverGetVersion=lambda: (0, 13000)),
        "cuda.bindings.nvrtc": SimpleNamespace(
            nvrtcVersion=lambda: (0, 13, 0), nvrtcGetSupportedArchs=lambda: (0, [80, 90, 120])
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert setup.usable_cupy() is modules["cupy"]
    forget_the_machine()
    assert runtime.is_available()
    forget_the_machine()
    yield modules
    forget_the_machine()


def forget_the_machine():
    for remembered in devices.cupy, devices.why_unavailable, devices.real_gpu:
        remembered.cache_clear()


def test_no_cupy(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        runtime.Unavailable, match=r'CuPy is not installed.*pip install "cupy-cuda13x'
    ):
        setup.usable_cupy()


def test_no_driver(machine):
    machine["cuda.bindings.driver"].cuDriverGetVersion = fails
    with pytest.raises(runtime.Unavailable, match=r"No NVIDIA driver.*ubuntu-drivers install"):
        setup.usable_cupy()


def test_no_nvrtc(machine):
    machine["cuda.bindings.nvrtc"].nvrtcVersion = fails
    with pytest.raises(runtime.Unavailable, match=r'NVRTC.*pip install "cupy-cuda13x\[ctk\]'):
        setup.nvrtc()


def test_the_wrong_cupy_wheel(machine):
    machine["cuda.bindings.driver"].cuDriverGetVersion = lambda: (0, 12080)
    with pytest.raises(runtime.Unavailable, match=r"uninstall -y cupy-cuda13x.*cupy-cuda12x"):
        setup.usable_cupy()


def test_an_nvrtc_newer_than_the_driver(machine):
    machine["cuda.bindings.nvrtc"].nvrtcVersion = lambda: (0, 14, 0)
    with pytest.raises(runtime.Unavailable, match="NVRTC is that of CUDA 14"):
        setup.usable_cupy()


def test_no_gpu(machine):
    machine["cupy"].cuda.runtime.getDeviceCount = fails
    with pytest.raises(runtime.Unavailable, match="CUDA_VISIBLE_DEVICES"):
        setup.usable_cupy()


@pytest.mark.parametrize(
    ("version", "archs", "words"),
    [
        ((12, 3), [80, 90, 120], ["12.3 is too old for the kernels", "cuda-toolkit[nvrtc]==12.*"]),
        ((12, 4), [80, 90], ["12.4 is too old for this GPU, which is sm_120", "[nvrtc]==12.*"]),
        ((12, 9), [80, 90], ["sm_120", "uninstall -y cupy-cuda12x", "cupy-cuda13x"]),
        ((13, 0), [80, 90], ["sm_120", '--upgrade "cuda-toolkit[nvrtc]==13.*"']),
    ],
)
def test_an_nvrtc_that_is_too_old(machine, version, archs, words):
    machine["cuda.bindings.nvrtc"].nvrtcVersion = lambda: (0, *version)
    machine["cuda.bindings.nvrtc"].nvrtcGetSupportedArchs = lambda: (0, archs)
    assert not runtime.is_available()
    for text in runtime.why_unavailable(), CliRunner().invoke(app, ["doctor"]).stdout:
        assert all(word in text for word in words)


def test_the_real_nvrtc_names_its_targets(nvrtc):
    setup.require_nvrtc_for(80)
    with pytest.raises(runtime.Unavailable, match="sm_9990"):
        setup.require_nvrtc_for(9990)


class Driver:
    """Stands in for libcuda. Each card is a compute capability's two parts, and its SMs."""

    def __init__(self, *cards):
        self.cards, self.is_initialised, self.current = cards, False, None

    def cuInit(self, flags):
        self.is_initialised = bool(self.cards)

    def cuCtxGetDevice(self, device):
        device[0] = -1 if self.current is None else self.current
        return self.current is None

    def cuDeviceGetAttribute(self, value, attribute, device):
        if self.is_initialised:
            value[0] = self.cards[device][probe._ATTRIBUTES.index(attribute)]
        return not self.is_initialised


@pytest.fixture
def driver(monkeypatch, capsys):
    """Installs a `Driver`. The other process runs in this one, with a `Driver` of its own."""

    def install(*cards):
        class Library(Driver):
            def __init__(self, name):
                super().__init__(*cards)

        def run(command, **options):
            monkeypatch.setattr(ctypes, "CDLL", Library)
            runpy.run_path(command[-1], run_name="__main__")
            return SimpleNamespace(stdout=capsys.readouterr().out.encode())

        ours = Driver(*cards)
        monkeypatch.setattr(probe, "driver_library", lambda: ours)
        monkeypatch.setattr(subprocess, "run", run)
        return ours

    probe._ask_in_another_process.cache_clear()
    yield install
    probe._ask_in_another_process.cache_clear()


def test_the_twins_mirror_one_gpu_before_and_after_cuda_is_initialised(driver):
    cuda = driver((8, 0, 108), (9, 0, 114))
    assert runtime.current_gpu() == A100
    assert not cuda.is_initialised
    cuda.cuInit(0)
    assert runtime.current_gpu() == A100
    cuda.current = 1
    assert runtime.current_gpu() == Gpu(90, 114)


@pytest.mark.parametrize("cards", [[], [(7, 5, 40)]])
def test_without_a_usable_gpu_the_twins_mirror_an_h100(driver, cards):
    driver(*cards)
    assert runtime.current_gpu() == H100


@pytest.mark.parametrize(
    ("cards", "assumed", "rule"),
    [
        ([], A100, "Ampere"),
        ([(7, 5, 40)], Gpu(100, 148), "Hopper"),
        ([(9, 0, 132)], A100, "Hopper"),  # the portable kernels run on the card's tensor cores
        ([(8, 9, 142)], Gpu(100, 148), "Ampere"),
        ([(8, 0, 108)], H100, "Hopper"),  # Hopper's cannot run here
        ([(9, 0, 132)], Gpu(80, 108, tensor_cores=80), "Ampere"),
    ],
)
def test_an_assumed_gpu_keeps_the_rule_of_a_card_that_can_run_it(driver, cards, assumed, rule):
    cuda = driver(*cards)
    with runtime.assume(assumed):
        mirrored = runtime.current_gpu()
    assert (mirrored.arch, mirrored.sms, mirrored.rule.name) == (assumed.arch, assumed.sms, rule)
    assert not cuda.is_initialised


def test_older_tensor_cores_cannot_be_assumed():
    with pytest.raises(ValueError, match="sm_80 or newer"), runtime.assume(Gpu(80, 108, 75)):
        pass


def test_the_probe_asks_for_the_right_attributes():
    names = pytest.importorskip("cuda.bindings.driver").CUdevice_attribute
    wanted = ["COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"]
    assert tuple(getattr(names, f"CU_DEVICE_ATTRIBUTE_{n}") for n in wanted) == probe._ATTRIBUTES


EVERY_TWIN = """
import multiprocessing, sys
from metrale import runtime, testing
for operation in testing.OPERATIONS:
    testing.Case(operation, 0, plain=True).check()
assert not {"cupy", "cuda.bindings.driver"} & sys.modules.keys()
"""
FORKED_WORKER = """
mirrored = runtime.current_gpu()
def work():
    testing.Case("gemm.linear", 0, plain=True).check(device="cuda")
    assert mirrored == runtime.current_gpu() == runtime.real_gpu(0)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize(
    "then", ["", pytest.param(FORKED_WORKER, marks=pytest.mark.gpu)], ids=["alone", "then-a-fork"]
)
def test_numpy_calls_leave_cuda_alone(then):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", EVERY_TWIN + then], env=environment, check=True)
