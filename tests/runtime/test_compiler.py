"""Every kernel compiles, with the parameters that the host packs. No GPU is needed."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import A100, decode, fp8kv, moe, products, tensor_cores, turboquant

from metrale import runtime
from metrale.attention.merging import MERGE, MergeParams
from metrale.attention.output import Output
from metrale.reference import H100, Gpu
from metrale.reference.floats import BF16, F16
from metrale.runtime import Kernel, compiler, setup
from metrale.runtime.structs import I32, I64, Float, Pointer, Struct

GPUS = [A100, Gpu(86, 82), Gpu(89, 128), H100, Gpu(100, 148), Gpu(120, 170)]
FAMILIES = [decode, fp8kv, moe, products, tensor_cores, turboquant]
SMALL = MERGE.variant(A100, Element=BF16), "sm_80"


def sources(pattern):
    paths = sorted(compiler.SOURCES.rglob(pattern))
    return {path.relative_to(compiler.SOURCES).as_posix(): path.read_text() for path in paths}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__.split(".")[-1])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: compiler.target_of(gpu.arch))
def test_every_kernel_compiles(nvrtc, gpu, family):
    try:
        setup.require_nvrtc_for(gpu.arch)
    except runtime.Unavailable as error:
        pytest.skip(str(error))
    for variant in family.variants(gpu):
        assert compiler.cubin(variant, compiler.target_of(gpu.arch)).code.startswith(b"\x7fELF")


def test_every_kernel_has_a_name_of_its_own_and_a_variant_to_compile():
    entry = r"__global__ void\s+(?:__\w+__\(.*\)\s+)?(\w+)\(const"
    found = [
        (path, name) for path, text in sources("*.cu*").items() for name in re.findall(entry, text)
    ]
    assert len(found) == sum(text.count("__global__") for text in sources("*.cu*").values())
    assert len({name for _, name in found}) == len(found)
    kernels = {MERGE, *(variant.kernel for family in FAMILIES for variant in family.variants(H100))}
    assert {(kernel.source, kernel.name.rpartition(":")[2]) for kernel in kernels} == set(found)


@pytest.mark.parametrize("gpu", [A100, H100], ids=["portable", "hopper"])
def test_all_sources_compile_together(nvrtc, gpu):
    variant = MERGE.variant(gpu, Element=BF16)
    includes = "".join(f'\n#include "{path}"' for path in sources("*.cu*"))
    target = compiler.target_of(gpu.arch)
    assert compiler.compiled(variant.source() + includes, variant.name, target).code


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"lses": Pointer, "outputs": Pointer, "queries": I64, "parts": I32}, "packs lses as 8"),
        ({"outputs": Pointer, "lses": Pointer, "queries": I32, "parts": I32}, "another size"),
        ({"outputs": Pointer, "lses": Pointer, "queries": I64, "parts": Float}, "packs parts"),
        ({"outputs": Pointer, "lses": I64, "queries": I64, "parts": I32}, "packs lses"),
        (
            {"outputs": Pointer, "lses": Pointer, "queries": I64, "splits": I32},
            'no member "splits"',
        ),
    ],
)
def test_parameters_that_are_not_the_kernel_s_do_not_compile(nvrtc, fields, words):
    params = type("Params", (Struct,), {"__annotations__": fields | {"output": Output}})
    with pytest.raises(RuntimeError, match=words):
        compiler.cubin(Kernel(MERGE.source, MERGE.name, params).variant(A100, Element=F16), "sm_80")


def test_a_struct_is_packed_with_c_s_padding():
    packed = MergeParams(1, 2, -1, parts=3, output=Output(4, 5, columns=6, type=7))
    words = [1, 0, 2, 0, -1, -1, 3, 0, 4, 0, 5, 0, 6, 7]
    assert memoryview(packed).cast("i").tolist() == words


@pytest.fixture
def compiles(nvrtc, tmp_path, monkeypatch):
    """The kernels compiled so far, with a cache and a copy of the sources of the test's own."""
    monkeypatch.setenv("METRALE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "kernels")
    )
    seen, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: seen.append(real(*given)) or seen[-1])
    return seen


def test_a_second_process_does_not_compile(compiles):
    given = SMALL[0].source(), SMALL[0].name, SMALL[1]
    script = f"from metrale.runtime import compiler; compiler.compiled{given}"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert compiler.cubin(*SMALL).code.startswith(b"\x7fELF")
    assert not compiles


def test_whatever_shapes_the_code_recompiles_it(compiles):
    compiler.cubin(*SMALL)
    compiler.cubin(MERGE.variant(A100, Element=F16), "sm_80")
    compiler.cubin(SMALL[0], "sm_89")
    with open(compiler.SOURCES / "common/types.cuh", "a") as header:
        header.write("// edited\n")
    compiler.cubin(*SMALL)
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_cache_is_mended(compiles, damage):
    compiler.cubin(*SMALL)
    (file,) = compiler.cache_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    # NVRTC puts the time into internal names, so two compiles need not give the same bytes.
    assert compiler.cubin(*SMALL) == compiler.cubin(*SMALL) == compiles[-1]
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_is_no_error(compiles):
    compiler.cache_folder().write_text("a file, where even root cannot make the folder")
    assert compiler.cubin(*SMALL).code.startswith(b"\x7fELF")
