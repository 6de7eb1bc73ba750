"""Compiling, the cache, and the errors of an incomplete installation. No GPU is needed."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import helpers.decode
import helpers.fp8kv
import helpers.turboquant
import pytest
from helpers import A100, few_rows_variants
from typer.testing import CliRunner

from metrale import nvfp4, reference, runtime
from metrale.cli import app
from metrale.gemm import few_rows, many_rows
from metrale.gemm.product import Product
from metrale.moe import kernels
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16
from metrale.reference.gemm import ManyRows, plan
from metrale.reference.moe.plans import Sizes
from metrale.runtime import compiler, devices, probe, setup

GPUS = [A100, Gpu(86, 82), Gpu(89, 128), H100, Gpu(100, 148), Gpu(120, 170)]
SMALL = ("nvfp4/rearrange.cu", {}, "sm_80")


@pytest.fixture
def nvrtc():
    try:
        return setup.nvrtc()
    except runtime.Unavailable as error:
        pytest.skip(str(error))


def variants(gpu):
    hopper = {"HOPPER": int(gpu.is_hopper)}
    yield "nvfp4/rearrange.cu", {}
    yield from helpers.turboquant.variants(gpu)
    yield from helpers.fp8kv.variants(gpu)
    yield from helpers.decode.variants(gpu)
    for element in ("BF16", "F16", "float"):
        yield "nvfp4/convert.cu", {"ELEMENT": element}
    for index, recipe in enumerate(nvfp4.RECIPES):
        name, element = (
            reference.nvfp4.RECIPES[recipe].__name__,
            ("BF16", "F16", "float")[index % 3],
        )
        yield "nvfp4/quantize.cu", {"ELEMENT": element, "RECIPE": name} | hopper
    for dtype, stored in [(BF16, None), (F16, None), (F16, BF16)]:
        for m, n in [(1, 4096), (1, 28672), (24, 1024), (4096, 4096)]:
            product = Product(m, n, 4096, dtype, stored, 0, gpu)
            cut = plan(m, n, 4096, nvfp4=stored is None, gpu=gpu)
            if isinstance(cut, ManyRows):
                yield many_rows.SOURCE, many_rows.defines(product, cut)
                yield many_rows.ADD_SOURCE, product.defines
            else:
                yield from few_rows_variants(product, cut)
    yield "moe/route.cu", {"ELEMENT": "float"} | hopper
    yield "moe/sort.cu", {"ELEMENT": "BF16"} | hopper
    for stored, tokens in [(None, 1), (None, 64), (None, 4096), (BF16, 1), (BF16, 4096)]:
        cuts = reference.moe.plan(tokens, 8, Sizes(128, 2048, 768, True, stored is None), gpu=gpu)
        product, room = Product(8, 8, 2048, BF16, stored, 0, gpu), few_rows.shared_bytes(gpu)
        shape = product, cuts.up, "SILU", True
        if isinstance(cuts.up, ManyRows):
            yield "moe/many_rows.cu", kernels.many_rows_defines(*shape, gathers=not stored)
        else:
            yield "moe/few_rows.cu", kernels.few_rows_defines(*shape, cuts.sorts, room)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: compiler.target_of(gpu.arch))
def test_every_kernel_compiles(nvrtc, gpu):
    try:
        setup.require_nvrtc_for(gpu.arch)
    except runtime.Unavailable as error:
        pytest.skip(str(error))
    for source, defines in variants(gpu):
        assert compiler.cubin(source, defines, compiler.target_of(gpu.arch)).startswith(b"\x7fELF")


def test_no_source_is_left_out():
    sources = {
        path.relative_to(compiler.SOURCES).as_posix() for path in compiler.SOURCES.rglob("*.cu")
    }
    assert {source for source, _ in variants(H100)} == sources


@pytest.fixture
def compiles(nvrtc, tmp_path, monkeypatch):
    """The sources compiled so far, with a cache and a copy of the sources of the test's own."""
    monkeypatch.setenv("METRALE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "kernels")
    )
    seen, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: seen.append(given[0]) or real(*given))
    return seen


def test_a_second_process_does_not_compile(compiles):
    script = f"from metrale.runtime import compiler; compiler.cubin{SMALL}"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert compiler.cubin(*SMALL).startswith(b"\x7fELF")
    assert not compiles


def test_whatever_shapes_the_code_recompiles_it(compiles):
    compiler.cubin(*SMALL)
    compiler.cubin(SMALL[0], {"UNUSED": 1}, "sm_80")
    compiler.cubin(SMALL[0], {}, "sm_89")
    with open(compiler.SOURCES / "common/types.cuh", "a") as header:
        header.write("// edited\n")
    compiler.cubin(*SMALL)
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_cache_is_mended(compiles, damage):
    code = compiler.cubin(*SMALL)
    (file,) = compiler.cache_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compiler.cubin(*SMALL) == compiler.cubin(*SMALL) == code
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_is_no_error(compiles):
    compiler.cache_folder().write_text("a file, where even root cannot make the folder")
    assert compiler.cubin(*SMALL).startswith(b"\x7fELF")


def test_a_compile_error_shows_the_compilers_words(compiles):
    (compiler.SOURCES / "bad.cu").write_text("int broken = missing_name;")
    with pytest.raises(RuntimeError, match="missing_name"):
        compiler.cubin("bad.cu", {}, "sm_80")


@pytest.mark.gpu
def test_a_new_number_of_tokens_needs_no_compile(cp, monkeypatch):
    from metrale import gemm

    w, x = nvfp4.quantize(cp.zeros((300, 2048), BF16)), cp.zeros((16, 2048), BF16)
    gemm.linear(x[:1], w)
    monkeypatch.setattr(compiler, "cubin", lambda *_: pytest.fail("compiled again"))
    for m in range(2, 17):
        assert gemm.linear(x[:m], w).shape == (m, 300)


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
