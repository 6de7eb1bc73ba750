"""Compiling, the cache, and the errors of an incomplete installation. No GPU is needed."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import decode_helpers
import fp8kv_helpers
import pytest
import turboquant_helpers
from helpers import A100, few_rows_variants

from metrale import nvfp4, reference, runtime
from metrale.gemm import few_rows, many_rows
from metrale.gemm.product import Product
from metrale.moe import kernels
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16
from metrale.reference.gemm import ManyRows, plan
from metrale.reference.moe.plans import Sizes
from metrale.runtime import compiler, setup

TARGETS = {
    "sm_80": A100,
    "sm_89": Gpu(89, 128),
    "sm_90a": H100,
    "sm_100a": Gpu(100, 148),
    "sm_120a": Gpu(120, 170),
}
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
    yield from turboquant_helpers.variants(gpu)
    yield from fp8kv_helpers.variants(gpu)
    yield from decode_helpers.variants(gpu)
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


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(nvrtc, target):
    for source, defines in variants(TARGETS[target]):
        assert compiler.cubin(source, defines, target).startswith(b"\x7fELF")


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
        runtime=SimpleNamespace(getDeviceCount=lambda: 1),
    )
    modules = {
        "cupy": SimpleNamespace(__version__="14.2.0", cuda=cuda),
        "cuda.bindings": SimpleNamespace(__version__="13.0.3"),
        "cuda.bindings.driver": SimpleNamespace(cuDriverGetVersion=lambda: (0, 13000)),
        "cuda.bindings.nvrtc": SimpleNamespace(nvrtcVersion=lambda: (0, 13, 0)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert setup.usable_cupy() is modules["cupy"]
    return modules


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
